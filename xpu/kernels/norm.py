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
# A run's figures are rounded to the input's dtype. Over this many runs the rounding averages out.
LEAST_RUNS = 64
# Up to this many elements, or under this many pixels, one reduction of an fp32 copy takes fewer launches.
FEW, LEAST_PIXELS = 2**21, 16 * LEAST_RUNS
# Elements in an item of a batch from which the faster kernel is worth a launch for each item.
LARGE = 2**19
# Elements that XPU loads at once, at most.
LANES = 8


class Moments(NamedTuple):
    """Mean and variance as (batch, 1, groups, 1 or a group's channels), in fp32, over so many pixels."""

    mean: Tensor
    variance: Tensor
    pixels: int


def moments(x: Tensor, groups: int, offset: Tensor | None) -> Iterator[Moments]:
    """Of `x + offset`, in parts for `merge`. The offset is (groups, channels in a group)."""

    def of_pixels(pixels: Tensor) -> tuple[Tensor, Tensor]:
        pixels = pixels.float() if offset is None else pixels + offset
        return torch.var_mean(pixels, (1, 3), correction=0, keepdim=True)

    rest = x.reshape(x.shape[0], -1, groups, x.shape[-1] // groups)
    if (total := rest.shape[1]) >= LEAST_PIXELS and (x.numel() > FEW or x.is_cpu):
        run = _run_length(total)
        runs, rest = rest.tensor_split([total - total % run], 1)
        spread, mean = _std_mean(runs.unflatten(1, (run, -1)))
        between, centre = of_pixels(mean)
        within = torch.linalg.vector_norm(spread, dim=(1, 3), keepdim=True, dtype=torch.float32)
        share = 1 / (spread.shape[1] * spread.shape[3])
        by_channel = between.expand(-1, -1, -1, spread.shape[3])  # as `group_norm` wants it, which spares a launch
        yield Moments(centre, torch.addcmul(by_channel, within, within, value=share), runs.shape[1])
    if rest.shape[1]:
        variance, mean = of_pixels(rest)
        yield Moments(mean, variance, rest.shape[1])


def _std_mean(runs: Tensor) -> tuple[Tensor, Tensor]:
    """Over axis 1. The deviation fits fp16 where the variance might not."""
    if not (runs.is_cpu and runs.dtype == torch.float32):
        return torch.std_mean(runs, 1, correction=0)
    # The CPU's std_mean is not vectorised, and takes five times as long.
    items = [torch.batch_norm_update_stats(item.flatten(1), None, None, 0.0) for item in runs]
    mean, variance = (torch.stack(figure).view_as(runs[:, 0]) for figure in zip(*items, strict=True))
    return variance.sqrt_(), mean


@functools.lru_cache(maxsize=256)
def _run_length(pixels: int) -> int:
    longest = min(RUN, pixels // LEAST_RUNS)
    return next((size for size in range(longest, longest // 2, -1) if pixels % size == 0), longest)


def merge(parts: Sequence[Moments]) -> Moments:
    total = parts[0]
    for part in parts[1:]:
        count = total.pixels + part.pixels
        share, gap = part.pixels / count, part.mean - total.mean
        variance = torch.lerp(total.variance, part.variance, share).addcmul_(gap, gap, value=share * (1 - share))
        total = Moments(total.mean.add(gap, alpha=share), variance, count)
    return total


def group_norm(x: Tensor, total: Moments, offset: Tensor | None, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Of `x + offset`, rounded once. `gain` and `bias` are fp32."""
    batch, channels = x.shape[0], x.shape[-1]
    spread_out = (*total.mean.shape[:3], channels // total.mean.shape[2])
    mean = (total.mean.expand(spread_out) if offset is None else total.mean - offset).flatten()
    variance = total.variance.expand(spread_out).flatten()
    if batch == 1:
        return torch.native_batch_norm(x.reshape(-1, channels), gain, bias, mean, variance, False, 0.0, eps)[0].view_as(
            x
        )
    mean, variance, y = mean.view(batch, channels), variance.view(batch, channels), x.new_empty(x.shape)
    if x.numel() >= batch * LARGE:
        for item in range(batch):
            _affine(x[item], mean[item], variance[item], gain, bias, eps, y[item])
        return y
    scale = (variance + eps).rsqrt_().mul_(gain)
    shift = torch.addcmul(bias, mean, scale, value=-1)
    return torch.addcmul(shift[:, None, None, None], x, scale[:, None, None, None], out=y)


def _affine(x: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, bias: Tensor, eps: float, out: Tensor) -> None:
    into = (out.view(-1, len(gain)), mean.new_empty(0), mean.new_empty(0))
    torch.native_batch_norm(x.reshape(-1, len(gain)), gain, bias, mean, variance, False, 0.0, eps, out=into)


def root_mean_square(x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, *, fp32: bool = False) -> Tensor:
    """RMS norm of each pixel's channels. The result is the only tensor of its size that it allocates.

    Without a fused kernel, `fp32` spares one rounding but divides in mixed dtypes, which XPU does not vectorise.
    """
    channels = x.shape[-1]
    if x.numel() and rms_norm_is_fused(x.device.type):
        y = F.rms_norm(x, (channels,), gain, eps)
        return y if bias is None else y.add_(bias)
    # XPU does not vectorise a broadcast along the last axis, so each pixel's size is written out a few times.
    lanes = math.gcd(channels, LANES)
    size = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).div_(math.sqrt(channels))
    size = size if fp32 else size.to(x.dtype)
    size = torch.hypot(size, size.new_full((lanes,), max(math.sqrt(eps), torch.finfo(x.dtype).tiny)))
    x = x.unflatten(-1, (channels // lanes, lanes))
    y = torch.div(x, size.unsqueeze(-2), out=x.new_empty(x.shape)).flatten(-2)
    if gain is None:
        return y
    return y.mul_(gain) if bias is None else torch.addcmul(bias, y, gain, out=y)


@functools.cache
def rms_norm_is_fused(device_type: str) -> bool:
    """Without a kernel for the device, F.rms_norm makes several fp32 copies of its input."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    is_known = hasattr(torch.ops.aten, "_fused_rms_norm")
    return device_type in ("cuda", "xpu") and is_known and has_kernel("aten::_fused_rms_norm", device_type.upper())
