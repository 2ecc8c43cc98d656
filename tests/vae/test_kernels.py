"""The engine's kernels against torch's plain operations."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from xpu_safe.xpu.kernels import conv, norm
from xpu_safe.xpu.vae import transfer


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(("time", "outputs"), [((), 8), ((3,), 3)])
def test_folded_upsampling_equals_nearest_upsampling_and_the_convolution(time, outputs):
    x, weight, bias = randn(2, 4, 3, 5, 6), randn(outputs, 6, *time, 3, 3), randn(outputs)
    large = F.interpolate(x.movedim(-1, 1), scale_factor=(1, 2, 2))
    expected = F.conv3d(large, weight.view(outputs, 6, -1, 3, 3), bias, padding=(0, 1, 1)).movedim(1, -1)
    phases = conv.convolve(x, conv.fold_upsampling(weight, x.dtype), bias.repeat(4), (1, 1, 1), 1)
    torch.testing.assert_close(conv.interleave(phases), expected)


@settings(max_examples=60)
@given(*[st.integers(2, 6)] * 2, st.integers(1, 3), st.sampled_from([(0, 1), (1, 1)]), st.booleans(), st.data())
def test_padding_without_gaps_equals_torchs(rows, columns, frames, margin, cropped, data):
    mode = data.draw(st.sampled_from(["zeros", "replicate", "reflect"]))
    x = randn(frames, rows + cropped, columns, 2)[:, int(cropped) :]
    expected = F.pad(F.silu(x).movedim(-1, 1), margin * 2, mode.replace("zeros", "constant")).movedim(1, -1)
    padded = torch.full((frames + 2, *expected.shape[1:]), torch.nan)
    conv.place(x, padded[1:-1], margin[0], margin[0], silu=True)
    for axis in (2, 1):
        conv.fill_borders(padded[1:-1], axis, *margin, mode)
    torch.testing.assert_close(padded[1:-1], expected)
    assert padded[0].isnan().all() and padded[-1].isnan().all()


@pytest.mark.parametrize("channels", [3, 12, 96])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-4), (torch.float16, 1000), (torch.float16, 0)])
def test_rms_norm_without_the_fused_kernel(channels, dtype, scale):
    x, gain, bias = (randn(5, channels) * scale).to(dtype), randn(channels).to(dtype), randn(1, channels)[0].to(dtype)
    expected = F.rms_norm(x.double(), (channels,), gain.double(), 1e-8) + bias
    tolerance = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(norm.root_mean_square(x, gain, bias, 1e-8).double(), expected, rtol=0, atol=tolerance)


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
    assert norm.merge(list(norm.moments(x, 1, None))).variance.max().item() == pytest.approx(5000**2, rel=0.02)


def test_a_transfer_is_cut_into_bounded_pieces_that_cover_it(monkeypatch):
    monkeypatch.setattr(transfer, "PIECE", 100)
    for shape in itertools.product((1, 3), (1, 7), (2, 40)):
        source, target = randn(*shape), torch.zeros(shape)
        for into, piece in transfer._pieces(target, source):
            assert piece.nbytes <= 100
            into += piece
        assert torch.equal(target, source)
