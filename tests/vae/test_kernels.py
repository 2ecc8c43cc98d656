"""The engine's kernels against torch's plain operations."""

import itertools
import time

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from xpu_safe.xpu.device import accelerator
from xpu_safe.xpu.kernels import conv, forms, norm
from xpu_safe.xpu.vae import transfer


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 24), (24, 3), (24, 24)])
def test_every_form_of_a_convolution_gives_the_same(inputs, outputs):
    x, weight, bias = randn(2, 5, 4, 6, inputs), randn(outputs, inputs, 3, 3, 3) / 9, randn(outputs)
    expected = F.conv3d(x.movedim(-1, 1), weight, bias, padding=(0, 0, 1)).movedim(1, -1)

    def all_of_them(kind, x, ways):
        assert len(ways) == 4
        return torch.stack([way() for way in ways])

    for result in conv.convolve(x, weight, bias, (1, 1, 1), (0, 1), all_of_them):
        torch.testing.assert_close(result, expected)


@settings(max_examples=40)
@given(st.integers(1, 2), st.integers(2, 150), st.integers(1, 131), st.integers(1, 3), st.sampled_from([1, 2**30]))
def test_group_norm_gathered_in_pieces_equals_the_whole(batch, rows, columns, pieces, large):
    x, offset, gain, bias = randn(batch, 1, rows, columns, 8) + 30, randn(8), randn(1, 8)[0], randn(2, 8)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(norm, "LARGE", large)
        patch.setattr(norm, "FEW", large)
        total = norm.merge([part for piece in x.chunk(pieces, 2) for part in norm.moments(piece, 2, offset.view(2, 4))])
        result = norm.group_norm(x, total, offset.view(2, 4), gain, bias, 1e-6)
    expected = F.group_norm((x + offset).double().movedim(-1, 1), 2, gain.double(), bias.double(), 1e-6)
    torch.testing.assert_close(result.double(), expected.movedim(1, -1), rtol=0, atol=5e-5)


def test_statistics_do_not_overflow_fp16():
    x = (randn(1, 1, 200, 200, 64) * 5000).half()
    assert norm.merge(list(norm.moments(x, 1, None))).variance.item() == pytest.approx(5000**2, rel=0.02)


def test_the_faster_form_is_found_once_and_kept(monkeypatch):
    clock, calls = [0.0], []

    def form(name, seconds):
        def run():
            clock[0] += seconds
            calls.append(name)
            return name

        return run

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(accelerator, "backend", lambda device: torch.cpu)
    monkeypatch.setattr(forms, "_winners", {})
    large = torch.empty(forms.WORTH_TIMING, 1)
    assert forms.fastest("near", large, [form("first", 1), form("other", 0.99)]) == "first"
    assert forms.fastest("clear", large, [form("first", 1), form("other", 0.5)]) == "other"
    calls.clear()
    assert forms.fastest("clear", large, [form("first", 1), form("other", 5)]) == "other" and len(calls) == 1


def test_a_transfer_is_cut_into_bounded_pieces_that_cover_it(monkeypatch):
    monkeypatch.setattr(transfer, "PIECE", 100)
    for shape in itertools.product((1, 3), (1, 7), (2, 40)):
        source, target = randn(*shape), torch.zeros(shape)
        for into, piece in transfer._pieces(target, source):
            assert piece.nbytes <= 100
            into += piece
        assert torch.equal(target, source)
