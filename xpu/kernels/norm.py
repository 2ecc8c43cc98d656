"""Norms over channels-last tensors. GroupNorm comes in halves: statistics gathered piece by piece, then one pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Pixels are first reduced in runs of at most this many: a wide, shallow reduction reads at full speed and needs no
# scratch memory.
RUN = 256


class Moments(NamedTuple):
    """Mean and variance as (batch, groups), in fp32, over `count` pixels."""

    mean: Tensor
    variance: Tensor
    count: int


def moments(x: Tensor, groups: int, offset: Tensor | None, *, contiguous: bool) -> Iterator[Moments]:
    """Of `x + offset`, in parts for `merge`. With `contiguous`, only trailing dense axes are reduced."""
    pixels = x.flatten(1, -2)
    total = pixels.shape[1]
    run = next((size for size in range(RUN, RUN // 4, -1) if total % size == 0), min(RUN, total))
    whole = total - total % run
    for part in (pixels[:, :whole].unflatten(1, (run, -1)), pixels[:, whole:].unsqueeze(2)):
        if part.shape[1] == 0:
            continue
        # The deviation fits fp16 where the variance would not.
        spread, mean = _std_mean(part, contiguous)
        mean = mean.float() if offset is None else mean + offset
        between, centre = torch.var_mean(_by_group(mean, groups), -1, correction=0)
        within = _by_group(spread, groups).float().square_().mean(-1)
        yield Moments(centre, between.add_(within), part.shape[1] * part.shape[2])


def _std_mean(part: Tensor, contiguous: bool) -> tuple[Tensor, Tensor]:
    if contiguous:
        return torch.std_mean(part.movedim(1, -1).contiguous(), -1, correction=0)
    return torch.std_mean(part, 1, correction=0)


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(-1, (groups, -1)).transpose(1, 2).flatten(2).contiguous()


def merge(parts: Sequence[Moments]) -> Moments:
    total = parts[0]
    for part in parts[1:]:
        count = total.count + part.count
        share, gap = part.count / count, part.mean - total.mean
        variance = torch.lerp(total.variance, part.variance, share).addcmul_(gap, gap, value=share * (1 - share))
        total = Moments(total.mean.add(gap, alpha=share), variance, count)
    return total


def affine(x: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, bias: Tensor, eps: float, out: Tensor) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * gain + bias, rounded once. The statistics are (batch, channels), in fp32."""
    if x.shape[0] == 1 and x.is_contiguous() and out.is_contiguous():
        pixels = (math.prod(x.shape[:-1]), x.shape[-1])
        results = (out.view(pixels), mean.new_empty(0), mean.new_empty(0))
        torch.native_batch_norm(x.view(pixels), gain, bias, mean[0], variance[0], False, 0.0, eps, out=results)
        return out
    scale = (variance + eps).rsqrt_().mul_(gain)
    shift = torch.addcmul(bias, mean, scale, value=-1)
    return torch.addcmul(shift[:, None, None, None], x, scale[:, None, None, None], out=out)


def shift_(x: Tensor, bias: Tensor) -> Tensor:
    """`x += bias` through the per-channel kernel, which streams faster than a broadcast."""
    bias = bias.float()
    one = torch.ones_like(bias)
    flat = x.view(1, -1, x.shape[-1])
    affine(flat, -bias[None], one[None], one, one * 0, 0.0, flat)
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
