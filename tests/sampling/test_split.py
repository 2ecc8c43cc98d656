"""A model that nobody has seen: its token-wise layers are found, and all that only look so stay whole."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from support.arc import SimulatedArc
from support.seeded import fill
from xpu_safe.xpu.sampling import pieces
from xpu_safe.xpu.sampling.plan import FINEST, WHOLE, NetworkCall, size_of
from xpu_safe.xpu.sampling.split import Splitter

CPU, ROWS, WIDTH = torch.device("cpu"), 600, 8


class Layer(nn.Module):
    """A wide feed-forward layer with `middle` between its halves."""

    def __init__(self, middle=F.gelu):
        super().__init__()
        self.up, self.down, self.middle, self.rows = nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH), middle, []

    def forward(self, x, gate=1.0):
        self.rows.append(x.shape[-2])
        return self.down(self.middle(self.up(x))) * gate


def second_expert(h):
    h[:, 256:] = h[:, 256:] * 2
    return h


NOT_BY_ROWS = {
    "attention": lambda h: F.scaled_dot_product_attention(h, h, h),
    "a faint mean over the rows": lambda h: h + 1e-4 * h.mean(1, keepdim=True),
    "a running sum": lambda h: h.cumsum(1),
    "a shift": lambda h: h + h.roll(-1, 1),
    "positions": lambda h: h + torch.arange(h.shape[1], device=h.device)[:, None],
    "a scale for the whole tensor": lambda h: (h / h.abs().max() * 127).round(),
    "a scale by the length": lambda h: h * h.shape[1] ** -0.5,
    "another treatment of late rows": second_expert,
    "two parts": lambda h: torch.cat([h[:, :256], -h[:, 256:]], 1),
    "a grid of fixed size": lambda h: F.avg_pool2d(h.view(-1, 20, 30, 128).movedim(-1, 1), 3, 1, 1).flatten(2).mT,
    "noise": lambda h: h + torch.randn_like(h),
}


@torch.inference_mode()
def both(network, *inputs, piece=40_000):
    """The result and the peak memory, whole and then split."""
    outcomes = []
    for split in (torch.no_grad(), Splitter(network, CPU, piece, {}).applied()):
        with SimulatedArc() as arc, split:
            outcomes.append((network(*inputs), arc.peak))
    return outcomes


@given(st.integers(1, 3), st.integers(250, 700), st.sampled_from([None, 1, "rows"]), st.integers(20_000, 60_000))
def test_a_token_wise_layer_runs_in_pieces_with_what_belongs_to_its_rows(batch, rows, gate, piece):
    x = torch.randn(batch, rows, WIDTH)
    gates = [] if gate is None else [torch.randn(batch, rows if gate == "rows" else 1, WIDTH)]
    layer = fill(Layer())
    (expected, _), (got, _) = both(layer, x, *gates, piece=piece)
    torch.testing.assert_close(got, expected)
    assert layer.rows[-1] < rows / 3 and got.is_contiguous()


@pytest.mark.parametrize("kind", NOT_BY_ROWS)
def test_a_layer_whose_rows_are_not_alike_and_apart_stays_whole(kind):
    layer = fill(Layer(NOT_BY_ROWS[kind]))
    (expected, _), (got, _) = both(layer, torch.randn(1, ROWS, WIDTH))
    assert layer.rows[-1] == ROWS and (kind == "noise" or got.equal(expected))


def test_a_hook_inside_a_layer_sees_all_rows_once():
    layer, seen = fill(Layer()), []
    layer.up.register_forward_hook(lambda *args: seen.append(args[2].shape[1]))
    both(layer, torch.randn(1, ROWS, WIDTH))
    assert seen == [ROWS, ROWS]


def test_a_layer_that_keeps_its_rows_or_that_another_pack_has_replaced_stays_whole():
    class Keeping(Layer):
        def forward(self, x):
            self.last = x
            return super().forward(x)

    keeping, replaced = fill(Keeping()), fill(Layer())
    replaced.forward = lambda x: Layer.forward(replaced, x)
    for layer in (keeping, replaced):
        both(layer, torch.randn(1, ROWS, WIDTH))
        assert layer.rows == [ROWS, ROWS]


class Attention(nn.Module):
    def forward(self, q, k, v, mask, options):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, **options).transpose(1, 2).flatten(2)


@given(st.sampled_from([6, 3, 2]), st.sampled_from([None, (40,), (50, 40), (6, 50, 40), (2, 1, 50, 40), (2, 6, 1, 40)]))
def test_attention_by_heads_takes_its_mask_and_groups_along(shared_heads, mask):
    q, (k, v) = torch.randn(2, 6, 50, 8), torch.randn(2, 2, shared_heads, 40, 8)
    mask = mask and torch.randn(mask).expand(*mask[:-2], 50, 40)
    options = {"enable_gqa": shared_heads < 6, "scale": 0.2}
    with mock.patch.object(pieces, "run", wraps=pieces.run) as run:
        (expected, _), (got, _) = both(Attention(), q, k, v, mask, options, piece=1)
    torch.testing.assert_close(got, expected)
    assert len(run.call_args.args[3]) == shared_heads


class Forgetful(nn.Module):
    """It keeps what it makes wherever models do, reads values, and draws random numbers."""

    tables = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Layer() for _ in range(6))
        self.register_buffer("calls", torch.zeros(3))
        self.state = type("State", (), {})()
        self.state.kept = {}

    def forward(self, x, t, keep):
        self.calls += 1
        table = self.tables.setdefault(x.shape[1], torch.arange(x.shape[1], device=x.device)[:, None] / ROWS)
        x = (x + table + torch.rand(WIDTH) * float(t))[:, keep > 0]
        for block in self.blocks:
            x = x + block(x)
        self.last = self.state.kept["x"] = x
        return x


def call_of(network, x, *rest):
    return NetworkCall(network, lambda network, *given: network(*given), (network, x, *rest), x, x.shape)


@torch.inference_mode()
def test_a_dry_run_finds_the_real_peak_and_leaves_no_mark():
    network, inputs = fill(Forgetful()), (torch.randn(1, ROWS, WIDTH), torch.tensor(0.5), torch.arange(ROWS) % 2)
    before, random = network.calls.clone(), torch.get_rng_state()
    call = call_of(network, *inputs)
    needs = {level: call.need(level) for level in (WHOLE, FINEST)}
    assert network.calls.equal(before) and torch.get_rng_state().equal(random)
    assert not network.state.kept and not hasattr(network, "last") and network.tables[ROWS][-1] == (ROWS - 1) / ROWS
    for level, need in needs.items():
        with SimulatedArc() as arc:
            call.run(level, lambda: network(*inputs))
        assert arc.peak <= need.allocated < 1.2 * arc.peak  # it counts each weight as if it had to be fetched
    assert needs[FINEST].allocated < needs[WHOLE].allocated / 3


@torch.inference_mode()
def test_a_model_that_needs_its_values_has_no_dry_run_and_can_still_be_split():
    class Sparse(nn.Sequential):
        def forward(self, x):
            return super().forward(x[:, x[0, :, 0] > 0])

    network, x = fill(Sparse(Layer())), torch.randn(1, 2 * ROWS, WIDTH)
    assert call_of(network, x).need(WHOLE) is None
    (expected, whole), (got, split) = both(network, x)
    torch.testing.assert_close(got, expected)
    assert split < whole / 2


def test_prompts_of_similar_length_are_one_size():
    def size(tokens, reference=16):
        prompt = torch.empty(1, tokens, 32)
        return size_of((prompt, {"mask": torch.empty(1, tokens), "refs": [torch.empty(1, 4, reference)]}), prompt)

    assert size(20) == size(300) != size(900) and size(20) != size(20, reference=64)
