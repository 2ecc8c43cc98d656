"""Convolutions over (batch, frames, rows, columns, channels). Kernels have torch's axes, 2-D or 3-D, channels-last.

XPU vectorises an elementwise operation only where the output is contiguous and every input's last axis is. So each
rearrangement here reads through strides, and writes in order.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

Triple = tuple[int, int, int]
Pair = tuple[int, int]


def channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype, memory_format=torch.channels_last if weight.ndim == 4 else torch.channels_last_3d)


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, stride: Triple, padding: int) -> Tensor:
    """`padding` is zeros on every side of a frame; time is not padded."""
    if kernel.ndim == 5 and x.is_cpu and x.itemsize == 2:  # most CPUs take 100 times as long in half precision
        return convolve(x.float(), kernel.float(), None if bias is None else bias.float(), stride, padding).to(x.dtype)
    if kernel.ndim == 5:
        return F.conv3d(x.movedim(-1, 1), kernel, bias, stride, (0, padding, padding)).movedim(1, -1).contiguous()
    if kernel.shape[2:] == (1, 1) and stride == (1, 1, 1):
        return F.linear(x.contiguous(), kernel.flatten(1), bias)
    y = F.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), kernel, bias, stride[1:], padding).permute(0, 2, 3, 1)
    return y.contiguous().view(x.shape[:2] + y.shape[1:])


def fold_upsampling(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Nearest upsampling by 2 and then this 3x3 kernel, as a 2x2 kernel with four times the outputs: 4/9 of the work.

    oneDNN would do 8/9 for the equal transposed convolution, and takes five times as long to build it.
    """
    outputs, inputs, *time = weight.shape[:-2]
    sums = F.avg_pool2d(weight.to(dtype).reshape(outputs, -1, 3, 3), 2, 1, 1, divisor_override=1)
    phases = sums.reshape(outputs, inputs, -1, 2, 2, 2, 2).permute(4, 6, 0, 2, 3, 5, 1)
    return phases.reshape(4 * outputs, *time, 2, 2, inputs).movedim(-1, 1)


def interleave(phases: Tensor) -> Tensor:
    """The upsampled picture, from the result of `fold_upsampling`'s kernel, which has one more row and column."""
    batch, frames, rows, columns, channels = phases.shape
    rows, columns, channels = rows - 1, columns - 1, channels // 4
    item, frame, row, column, _ = phases.stride()
    y = phases.new_empty(batch, frames, 2 * rows, 2 * columns, channels)
    axes = (batch, frames, rows, 2, columns, 2, channels)
    strides = (item, frame, row, row + 2 * channels, column, column + channels, 1)
    copy_pixels(y.view(axes), phases.as_strided(axes, strides))
    return y


def copy_pixels(target: Tensor, source: Tensor) -> None:
    """Eight bytes at a time where the channels allow it, which takes fewer address computations."""
    wide = 8 // source.itemsize
    if all(step % wide == 0 for x in (source, target) for step in (*x.stride()[:-1], x.shape[-1], x.storage_offset())):
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)


def place(x: Tensor, padded: Tensor, top: int, left: int, *, silu: bool) -> None:
    """Writes one item's frames, activated or not, inside the borders of `padded`, and leaves garbage in those.

    Each row is read with as many pixels too many as the borders take, so that the output has no gaps.
    """

    def write(source: Tensor, target: Tensor) -> None:
        _ = torch.ops.aten.silu.out(source, out=target) if silu else target.copy_(source)

    (frames, rows, columns, channels), (_, height, width, _) = x.shape, padded.shape
    if x.shape == padded.shape or min(rows, columns) < 4 or frames == 0 or not x[0].is_contiguous():
        write(x, padded[:, top : top + rows, left : left + columns])
        return
    start = padded.storage_offset() + (top * width + left) * channels
    for first, count, tall in ((0, frames - 1, height), (frames - 1, 1, rows - 1)):  # no read passes the end of x
        size = (count, tall, width, channels)
        target = padded.as_strided(size, padded.stride(), start + first * padded.stride(0))
        write(x[first:].as_strided(size, x.stride()), target)
    write(x[-1, -1], padded[-1, top + rows - 1, left : left + columns])


def fill_borders(x: Tensor, axis: int, before: int, after: int, mode: str) -> None:
    size = x.shape[axis]
    for start, count, edge, inward in ((0, before, before, 1), (size - after, after, size - after - 1, -1)):
        if count and mode == "zeros":
            x.narrow(axis, start, count).zero_()
        elif count:  # reflected borders are one pixel wide
            x.narrow(axis, start, count).copy_(x.narrow(axis, edge + inward * (mode == "reflect"), 1))
