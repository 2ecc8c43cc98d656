"""Norms over channels-last tensors. GroupNorm comes in halves: statistics gathered piece by piece, then one pass."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Pixels are first reduced in runs of at most this many: a wide, shallow reduction reads at full speed and needs no
# scratch memory.
RUN = 256
# A run's figures are rounded to the input's dtype. Over this many runs the rounding averages out.
LEAST_RUNS = 64
# Elements in an item of a batch from which the faster kernel is worth a launch for each item.
LARGE = 2**22


class Moments(NamedTuple):
    """Mean and variance as (batch, groups), in fp32, over so many pixels."""

    mean: Tensor
    variance: Tensor
    pixels: int


def moments(x: Tensor, groups: int, offset: Tensor | None) -> Iterator[Moments]:
    """Of `x + offset`, in parts for `merge`."""
    batch, channels = x.shape[0], x.shape[-1]
    pixels = x.reshape(batch, -1, channels)
    total = pixels.shape[1]
    longest = max(1, min(RUN, total // LEAST_RUNS))
    run = next((size for size in range(longest, longest // 4, -1) if total % size == 0), longest)
    rest = total % run
    for part, length in ((pixels[:, :-rest], run), (pixels[:, -rest:], 1)) if rest else ((pixels, run),):
        runs = part.view(batch, length, -1, groups, channels // groups)
        spread, mean = torch.std_mean(runs, 1, correction=0)  # the variance might not fit fp16
        mean = mean.float() if offset is None else mean + offset.view(groups, -1)
        between, centre = torch.var_mean(mean, (1, 3), correction=0)
        within = torch.linalg.vector_norm(spread, dim=(1, 3), dtype=torch.float32)
        yield Moments(centre, between.addcmul_(within, within, value=batch * groups / spread.numel()), part.shape[1])


def merge(parts: Sequence[Moments]) -> Moments:
    total = parts[0]
    for part in parts[1:]:
        count = total.pixels + part.pixels
        share, gap = part.pixels / count, part.mean - total.mean
        variance = torch.lerp(total.variance, part.variance, share).addcmul_(gap, gap, value=share * (1 - share))
        total = Moments(total.mean.add(gap, alpha=share), variance, count)
    return total


def affine(x: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, bias: Tensor, eps: float, out: Tensor) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * gain + bias, rounded once. The statistics are (batch, channels), in fp32."""
    batch, channels = x.shape[0], x.shape[-1]
    if x.is_contiguous() and x.numel() >= (batch * LARGE if batch > 1 else 1):
        items, results = x.view(batch, -1, channels), out.view(batch, -1, channels)
        for at in range(batch):
            into = (results[at], mean.new_empty(0), mean.new_empty(0))
            torch.native_batch_norm(items[at], gain, bias, mean[at], variance[at], False, 0.0, eps, out=into)
        return out
    scale = (variance + eps).rsqrt_().mul_(gain)
    shift = torch.addcmul(bias, mean, scale, value=-1)
    return torch.addcmul(shift[:, None, None, None], x, scale[:, None, None, None], out=out)


def shift_(x: Tensor, bias: Tensor) -> Tensor:
    """`x += bias` through the per-channel kernel, which streams faster than a broadcast."""
    zero, flat = bias.new_zeros(1, len(bias), dtype=torch.float32), x.view(1, 1, 1, x.shape[:-1].numel(), x.shape[-1])
    affine(flat, zero, zero, zero[0] + 1, bias.float(), 1.0, flat)
    return x


def root_mean_square(x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """RMS norm of each pixel's channels. The result and one tensor of its size are all that it allocates."""
    if x.numel() and _rms_norm_is_fused(x.device.type):
        y = F.rms_norm(x, x.shape[-1:], gain, eps)
    else:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        y = torch.mul(x, length.float().square_().div_(x.shape[-1]).add_(eps).rsqrt_(), out=torch.empty_like(x))
        y = y if gain is None else y.mul_(gain)
    return y if bias is None else shift_(y, bias)


@functools.cache
def _rms_norm_is_fused(device_type: str) -> bool:
    """Without a kernel for the device, F.rms_norm makes several fp32 copies of its input."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    is_known = hasattr(torch.ops.aten, "_fused_rms_norm")
    return device_type in ("cuda", "xpu") and is_known and has_kernel("aten::_fused_rms_norm", device_type.upper())
