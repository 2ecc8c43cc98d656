"""The safe kernel keeps the contract of torch's `scaled_dot_product_attention`."""

import itertools
import math

import comfy.sd
import comfy.utils
import demo_picture
import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
import workbench
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention
from hypothesis import given, settings
from hypothesis import strategies as st

from support.arc import SimulatedArc
from xpu_safe.xpu.kernels.attention import attention, unchecked_attention

MiB = 2**20
LENGTHS = st.sampled_from([1, 2, 7, 64, 67, 131])
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "interleaved": lambda x: x.movedim(-2, 0).contiguous().movedim(0, -2),
    "gapped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def exact(q, k, v, attn_mask=None, **options):
    mask = attn_mask.double() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **options)


def error(result, reference):
    return ((result - reference).norm() / reference.norm()).item()


def times_the_fused_error(kernel, q, k, v, dtype, **options):
    q, k, v = (x.to(dtype) for x in (q, k, v))
    reference = exact(q, k, v, **options)
    ours, fused = (function(q, k, v, **options) for function in (kernel, F.scaled_dot_product_attention))
    return error(ours, reference) / error(fused, reference)


MASKINGS = {
    "none": {},
    "causal": {"is_causal": True},
    "bool": {"attn_mask": (randn(192, 192) > 0) & (randn(192, 1) > -1)},
    "padding": {"attn_mask": (randn(1, 192) > 0) * -6e4},
    "row of biases": {"attn_mask": randn(1, 192) + 40},
    "biases": {"attn_mask": randn(192, 192) * 10},
}


@st.composite
def calls(draw):
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    queries, keys, head, value_head = draw(LENGTHS), draw(LENGTHS), draw(st.integers(1, 9)), draw(st.integers(1, 9))
    options = {
        "scale": draw(st.sampled_from([None, 1.0, -0.3, 0.0])),
        "enable_gqa": bool(batch) and draw(st.booleans()),
    }

    def broadcastable(shape):
        return [draw(st.sampled_from([size, size, 1])) for size in shape]

    shared = broadcastable(batch)
    batches = [batch, shared, shared]
    if options["enable_gqa"]:
        batches = [[*shape[:-1], heads] for shape, heads in zip(batches, (6, *draw(KEY_HEADS)), strict=True)]
    sizes = ((queries, head), (keys, head), (keys, value_head))
    tensors = [
        LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))](randn(*shape, *size, dtype=torch.float64, seed=seed))
        for seed, (shape, size) in enumerate(zip(batches, sizes, strict=True))
    ]
    kind = draw(st.sampled_from(["none", "causal", "bool", "float"]))
    if kind in ("bool", "float"):
        shape = broadcastable([*batches[0], queries, keys])[draw(st.integers(0, len(batch))) :]
        bias, visible = randn(*shape, dtype=torch.float64, seed=3), randn(*shape, seed=4) > 0
        visible[..., 0, :] &= draw(st.booleans())
        options["attn_mask"] = visible if kind == "bool" else bias.masked_fill(~visible, -math.inf)
    return tensors, {**options, "is_causal": kind == "causal"}


KEY_HEADS = st.sampled_from([(1, 1), (2, 2), (3, 3), (6, 6), (2, 3)])


@settings(max_examples=300)
@given(calls(), st.sampled_from([6_000, 100_000, MiB, 256 * MiB]))
def test_any_call_matches_torch(call, workspace):
    tensors, options = call
    torch.testing.assert_close(attention(*tensors, **options, workspace=workspace), exact(*tensors, **options))


@settings(max_examples=40)
@given(calls(), st.sampled_from([200_000, 256 * MiB]))
def test_gradients_match_torch(call, workspace):
    tensors, options = call
    mask = options.get("attn_mask")
    leaves = [x.requires_grad_() for x in (*tensors, mask) if x is not None and x.is_floating_point()]
    ours, theirs = attention(*tensors, **options, workspace=workspace), exact(*tensors, **options)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), leaves) for result in (ours, theirs)))


@pytest.mark.parametrize("workspace", [40_000, 200_000, 256 * MiB])
@pytest.mark.parametrize("layout", ["dense", "gapped"])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": randn(1033, 1) > 0}])
def test_long_prime_lengths_are_padded_unseen(workspace, layout, options):
    q, k, v = (LAYOUTS[layout](randn(2, length, 8, seed=seed)) for seed, length in enumerate((1033, 1031, 1031)))
    assert error(attention(q, k, v, **options, workspace=workspace), exact(q, k, v, **options)) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gain", [1, 40, 3000])
def test_half_precision_stays_near_the_fused_kernel_at_any_size_of_score(dtype, gain):
    q, k, v = (randn(1, 2, 131, 64, seed=seed).mul(size).to(dtype) for seed, size in enumerate((gain, gain, 1)))
    fused = error(F.scaled_dot_product_attention(q, k, v), exact(q, k, v))
    assert error(attention(q, k, v, workspace=60_000), exact(q, k, v)) <= 2.5 * fused + 1e-4


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("mask", [None, torch.ones(1, 16, dtype=torch.bool)])
def test_fp16_overflow_in_a_single_row_is_caught(sign, mask):
    q, k, v = torch.zeros(999, 64).half(), randn(16, 64).abs().half() + 9, randn(16, 64).half()
    q[5] = sign * 2000
    torch.testing.assert_close(attention(q, k, v, mask), exact(q, k, v, mask).half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_large_channel_that_queries_and_keys_share(dtype, masking):
    options = {name: x if x is True or x.dtype == torch.bool else x.to(dtype) for name, x in MASKINGS[masking].items()}
    for shared, spread in itertools.product([0, 4, 10, 30, 60, -60, 100, 300], [0, 1]):
        q, k, v = randn(3, 1, 1, 192, 64)
        q[..., 0], k[..., 0] = q[..., 0] * spread + shared, k[..., 0] * spread + abs(shared)
        assert times_the_fused_error(attention, q, k, v, dtype, **options) < 2.2, (shared, spread)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("keys", [2**15, 2**17])
def test_weights_spread_over_a_videos_keys(dtype, keys):
    assert times_the_fused_error(attention, randn(1, 1, 16, 32), *randn(2, 1, 1, keys, 32, seed=1), dtype) < 3


def attention_calls(monkeypatch, run):
    calls, fused = [], F.scaled_dot_product_attention

    def note(query, key, value, *args, **options):
        calls.append((query, key, value))
        return fused(query, key, value, *args, **options)

    with monkeypatch.context() as patch, torch.inference_mode():
        patch.setattr(F, "scaled_dot_product_attention", note)
        run()
    return calls


def picture(side):
    return torch.from_numpy(numpy.array(demo_picture.draw((side, side)))).permute(2, 0, 1)[None] / 127.5 - 1


def dinov2():
    transformers.AutoModel.from_pretrained("facebook/dinov2-small")(picture(168))


def sd_vae():
    vae = comfy.sd.VAE(sd=comfy.utils.load_torch_file(str(workbench.sd_vae()))).first_stage_model
    for coder in (vae.encoder, vae.decoder):
        coder.mid.attn_1.optimized_attention = pytorch_attention
    vae.decoder.mid.attn_1(vae.decoder.mid.block_1(vae.decoder.conv_in(vae.post_quant_conv(vae.encode(picture(128))))))


@pytest.mark.parametrize(("model", "layers"), [(dinov2, 12), (sd_vae, 2)])
def test_real_activations(monkeypatch, model, layers):
    calls = attention_calls(monkeypatch, model)
    assert len(calls) == layers
    for dtype in (torch.float16, torch.bfloat16):
        assert max(times_the_fused_error(attention, *call, dtype) for call in calls) < 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shared", [0, 30])
def test_the_vaes_attention_removes_a_shared_offset_without_a_wait(dtype, shared):
    q, pixels = randn(1, 1, 64, 32), randn(1, 1, 5000, 32, seed=1)
    q[..., 0] = pixels[..., 0] = shared

    def kernel(q, k, _):
        with SimulatedArc() as arc:
            result = unchecked_attention(q, k, MiB, lambda: None)
        assert not arc.operations & {"item", "_local_scalar_dense"}
        return result

    assert times_the_fused_error(kernel, q, pixels, pixels, dtype) < 3


@pytest.mark.parametrize("masking", ["none", "causal", "bool", "padding"])
def test_a_shared_offset_needs_no_fp32(masking):
    q, k = randn(2, 192, 16, dtype=torch.bfloat16)
    q[:, 0] = k[:, 0] = 30
    with SimulatedArc() as arc:
        attention(q, k, k, **MASKINGS[masking])
    assert arc.largest == 192 * 192 * 2


@pytest.mark.parametrize("as_bias", [False, True])
def test_a_mask_and_causality_together(as_bias):
    q, visible = randn(2, 131, 8), randn(2, 1, 131) > 0.5
    mask = torch.zeros(visible.shape).masked_fill(~visible, -math.inf) if as_bias else visible
    expected = exact(q, q, q, visible & torch.ones(131, 131, dtype=torch.bool).tril())
    assert error(attention(q, q, q, mask, is_causal=True, workspace=20_000), expected) < 1e-6


def test_a_row_masked_with_the_lowest_fp16_number_does_not_overflow():
    q, k, v = (randn(1, 1, 9, 16, dtype=torch.float16, seed=seed) * 3 for seed in range(3))
    mask = torch.zeros(9, 9, dtype=torch.float16)
    mask[4] = torch.finfo(torch.float16).min
    assert error(attention(q, k, v, mask), exact(q, k, v, mask)) < 2e-3


def test_dropout_drops_its_share_and_the_gradient_sees_the_same_draw():
    q, v = torch.zeros(300, 4), torch.eye(300, requires_grad=True)
    torch.manual_seed(0)
    weights = attention(q, q, v, dropout_p=0.25, workspace=300_000)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert weights.sum(-1).mean().item() == pytest.approx(1, abs=0.01)
    weights.sum().backward()
    torch.testing.assert_close(v.grad[:, 0], weights.sum(0))


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_empty_sequences(lengths):
    q, k = (randn(2, 3, length, 8) for length in lengths)
    assert torch.equal(attention(q, k, k), exact(q, k, k).float())


def test_autocast_decides_the_dtype():
    q = randn(1, 2, 7, 8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            attention(q, q, q.bfloat16()), F.scaled_dot_product_attention(q, q, q), atol=0.03, rtol=0
        )


def test_the_result_has_the_layout_of_the_fused_kernel():
    q = randn(2, 7, 3, 8).transpose(1, 2)
    assert attention(q, q, q).stride() == F.scaled_dot_product_attention(q, q, q).stride()


@pytest.mark.parametrize(
    "change",
    [
        {"key": randn(5, 8).half()},
        {"value": randn(6, 8)},
        {"key": randn(5, 7)},
        {"attn_mask": torch.ones(5, 5, dtype=torch.int64)},
        {"attn_mask": torch.ones(5, 6)},
    ],
)
def test_what_torch_refuses_is_refused(change):
    for kernel in (F.scaled_dot_product_attention, attention):
        with pytest.raises(RuntimeError):
            kernel(**{"query": randn(5, 8), "key": randn(5, 8), "value": randn(5, 8), **change})


@pytest.mark.parametrize(
    ("shape", "workspace", "options"),
    [
        ((2, 10, 4096, 64), 256, {}),
        ((1, 2, 32760, 128), 256, {}),
        ((1, 1, 129_600, 512), 256, {}),
        ((1, 1, 56_169, 512), 256, {}),
        ((1, 1, 15_625, 384), 16, {}),
        ((4096, 8, 25, 64), 64, {}),
        ((1, 8, 9001, 64), 64, {"is_causal": True}),
        ((2, 4, 9001, 64), 64, {"attn_mask": torch.empty(2, 1, 9001, 9001, dtype=torch.bool, device="meta")}),
        ((1, 1, 129_600, 512), 2**16, {}),
    ],
)
def test_full_size_calls_keep_to_the_workspace_and_the_allocation_cap(shape, workspace, options):
    batch, heads, tokens, head = shape
    q = torch.empty(batch, tokens, heads, head, dtype=torch.bfloat16, device="meta").transpose(1, 2)
    with torch.inference_mode(), SimulatedArc(device="meta") as arc:
        result = attention(q, q, q, **options, workspace=workspace * MiB)
    assert arc.peak - result.nbytes <= workspace * MiB
    assert not any("attention" in operation for operation in arc.operations)


def test_the_fp32_detour_and_training_keep_to_the_workspace_too():
    q = randn(1, 1, 2048, 64, dtype=torch.float16) * 100
    for query in (q, q.float().requires_grad_()):
        with SimulatedArc() as arc:
            result = attention(query, query, query, workspace=MiB)
        assert arc.peak - result.nbytes <= MiB
