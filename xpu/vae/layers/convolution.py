"""Convolutions: local with a halo in space, and causal or looking ahead in time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import conv
from ..geometry import Block, Shape, Span
from ..weights import Part, Recipe
from .base import Context, Cost, Layer


@dataclass(frozen=True, eq=False)
class Conv(Layer):
    weight: Recipe
    bias: Recipe | None
    outputs: int
    kernel: conv.Triple
    stride: conv.Triple
    margin: conv.Pair  # rows and columns of padding, before and after
    time_margin: conv.Pair  # frames of padding: (2, 0) is causal, (1, 1) looks ahead
    padding: str = "zeros"  # or "replicate", "reflect"
    time_padding: str = "zeros"  # or "replicate"
    silu: bool = False  # applied to the input, on its way into the padded buffer

    @classmethod
    def of(cls, part: Part, **settings: Any) -> Any:
        """Unless `settings` say otherwise it keeps the picture's size, and is causal."""
        outputs, _, *sizes = part.module.weight.shape
        kernel, stride = (cast(conv.Triple, (1, *axes)[-3:]) for axes in (sizes, part.module.stride))
        bias = part.tensor("bias") if "bias" in part else None
        layer = cls(part.tensor("weight"), bias, outputs, kernel, stride, (kernel[1] // 2,) * 2, (kernel[0] - 1, 0))
        return replace(layer, **settings)

    def first_outputs(self, count: int) -> Conv:
        weight, bias = self.weight, self.bias
        shortened = None if bias is None else lambda weights: bias(weights)[:count]
        return replace(self, weight=lambda weights: weight(weights)[:count], bias=shortened, outputs=count)

    def shape(self, x: Shape) -> Shape:
        frames = max(0, (x.frames + sum(self.time_margin) - self.kernel[0]) // self.stride[0] + 1)
        return Shape(x.batch, frames, self._extent(x.rows), self._extent(x.columns), self.outputs)

    def _taps(self, *, still: bool) -> int:
        """Before a lone frame, the earlier taps would see only zeros."""
        return 1 if still and self.time_padding == "zeros" else self.kernel[0]

    def _extent(self, given: int) -> int:
        return (given + sum(self.margin) - self.kernel[1]) // self.stride[1] + 1

    def rows(self, wanted: Span) -> Span:
        start = wanted.start * self.stride[1] - self.margin[0]
        return Span(start, start + (wanted.length - 1) * self.stride[1] + self.kernel[1])

    def frames(self, given: int) -> int:
        return math.ceil((given + self.time_margin[1]) / self.stride[0])

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        taps = self._taps(still=whole.frames == 1)
        frame = x.batch * (x.rows + sum(self.margin)) * (x.columns + sum(self.margin)) * x.channels
        padded = frame * (x.frames + taps - 1 + self.time_margin[1])
        kernel = self._kernel_size(x.channels) * taps
        # The other forms hold a second output, or a few copies of their narrow side; a batch copies its windows.
        if not conv.alternatives(self.outputs, taps, x.channels, self.stride[0]):
            spare = 0
        elif min(x.channels, self.outputs) > conv.NARROW:
            spare = y.size + (padded if x.batch > 1 else 0)
        else:
            spare = 8 * (padded // x.channels) * min(x.channels, self.outputs)
        return Cost(
            peak=padded + max(x.size, y.size + spare + kernel * (1 + (spare > 0 or taps < self.kernel[0]))),
            largest=max(padded, y.size),
            history=frame * (taps - 1),
            kernels=kernel,
            flops=2 * y.pixels * kernel // self._phases,
            traffic=x.size + 2 * padded + 3 * y.size + 4 * frame * (taps - 1),
            launches=4 if taps == 1 else 8,
        )

    _phases = 1

    def _kernel_size(self, inputs: int) -> int:
        return self.outputs * inputs * self.kernel[1] * self.kernel[2]

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        height = self._extent(block.height)
        wanted = wanted.within(height)
        needed = self.rows(wanted)
        edges = (block.top - needed.start, needed.stop - block.top - block.data.shape[2])
        batch, _, _, columns, _ = block.data.shape
        zeros = self._pad(block, edges, context)
        if zeros is None:
            block.data = block.data.new_empty(batch, 0, wanted.length, self._extent(columns), self.outputs)
        else:
            bias = None if self.bias is None else context.weights.vector(self.bias, block.data.dtype)
            kernel = context.kernel(self, lambda: self._prepare(context, block.data.dtype))
            block.data = self._convolve(block.data, kernel, bias, zeros, wanted, context)
        block.top, block.height, block.normed = wanted.start, height, False

    def _convolve(
        self, x: Tensor, kernel: Tensor, bias: Tensor | None, zeros: conv.Pair, wanted: Span, context: Context
    ) -> Tensor:
        return conv.convolve(x, kernel, bias, self.stride, zeros, context.choose)

    def _prepare(self, context: Context, dtype: torch.dtype) -> Tensor:
        return conv.channels_last(self._weight(context), dtype)

    def _weight(self, context: Context) -> Tensor:
        weight = self.weight(context.weights)
        return weight[:, :, -1] if weight.ndim == 5 and self._taps(still=context.still) == 1 else weight

    def _pad(self, block: Block, edges: conv.Pair, context: Context) -> conv.Pair | None:
        """Activates the block and joins it to its history and borders, in one pass over it.

        Returns the zero padding that is left to the convolution, or None while there are too few frames for one.
        """
        x = block.data
        (top, rows), (left, columns) = self._borders(edges), self._borders(self.margin)
        zeros = (edges[0] - top, self.margin[0] - left)
        taps = self._taps(still=context.still)
        history = context.state.pop(self, None)
        if history is None and x.shape[1] == 0:
            return None
        if taps == 1 and not rows and not columns:
            block.data = F.silu(x, inplace=block.normed) if self.silu else x
            return zeros

        lead, trail = self.time_margin if taps > 1 else (0, 0)
        lead, trail = lead if history is None else history.shape[1], trail * block.last
        batch, frames, height, width, channels = x.shape
        padded = x.new_empty(batch, lead + frames + trail, height + rows, width + columns, channels)
        fresh = padded[:, lead : lead + frames]
        inside = fresh[:, :, top : top + height, left : left + width]
        if self.silu:
            torch.ops.aten.silu.out(x, out=inside)
        else:
            inside.copy_(x)
        _fill_borders(fresh, 3, left, columns - left, self.padding)
        _fill_borders(fresh, 2, top, rows - top, self.padding)
        if history is not None:
            padded[:, :lead] = history
        _fill_borders(padded, 1, lead if history is None else 0, trail, self.time_padding)

        block.data = padded
        del x, history
        done = max(0, (padded.shape[1] - taps) // self.stride[0] + 1)
        if taps > 1 and not block.last:
            context.state[self] = padded[:, done * self.stride[0] :].clone()
        return zeros if done else None

    def _borders(self, needed: conv.Pair) -> conv.Pair:
        """(before, in all) to write out: a convolution only adds zeros, and as many on both sides."""
        return (0, 0) if self.padding == "zeros" and needed[0] == needed[1] else (needed[0], sum(needed))


def _fill_borders(x: Tensor, axis: int, before: int, after: int, mode: str) -> None:
    size = x.shape[axis]
    for start, count, edge, inward in ((0, before, before, 1), (size - after, after, size - after - 1, -1)):
        if count and mode == "zeros":
            x.narrow(axis, start, count).zero_()
        elif count:  # reflected borders are one pixel wide
            x.narrow(axis, start, count).copy_(x.narrow(axis, edge + inward * (mode == "reflect"), 1))


@dataclass(frozen=True, eq=False)
class Upsample(Conv):
    """Nearest upsampling by 2 in space and then a 3x3 convolution, as one transposed convolution."""

    _phases = 4

    def _extent(self, given: int) -> int:
        return 2 * given

    def rows(self, wanted: Span) -> Span:
        return Span((wanted.start - 1) // 2, wanted.stop // 2 + 1)

    def _kernel_size(self, inputs: int) -> int:
        return self.outputs * inputs * 16

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        cost = super().cost(x, y._replace(rows=y.rows + 1), whole)
        return cost._replace(peak=cost.peak + 4 * cost.kernels)  # while it is folded

    def _prepare(self, context: Context, dtype: torch.dtype) -> Tensor:
        return conv.fold_upsampling(self._weight(context), dtype)

    def _convolve(
        self, x: Tensor, kernel: Tensor, bias: Tensor | None, zeros: conv.Pair, wanted: Span, context: Context
    ) -> Tensor:
        needed = self.rows(wanted)
        first, stop = 2 * (needed.start + zeros[0]) - 1, 2 * (needed.stop - zeros[0]) + 1  # with nothing cropped
        crop = min(wanted.start - first, stop - wanted.stop)
        y = conv.upsample(x, kernel, bias, (crop, 3 - 2 * zeros[1]), context.choose)
        return y.narrow(2, wanted.start - first - crop, wanted.length)
