"""Convolutions: local with a halo in space, and causal or looking ahead in time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import conv
from ..geometry import Block, Shape, Span, spans
from ..weights import Part, Recipe, Weights
from .base import Context, Cost, Layer, Layers

# oneDNN pads a convolution's outputs to this many channels.
TILE = 16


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

    def taps_apart(self) -> Layers:
        """Where all taps in time fit one tile of outputs: a 2-D convolution that makes them, and one that adds them.

        That is a third of the arithmetic, and the history is of the narrow side.
        """
        taps, outputs, weight = self.kernel[0], self.outputs, self.weight
        if taps == 1 or taps * outputs > TILE or self.kernel[1] == 1 or self.stride != (1, 1, 1):
            return (self,)

        def stacked(weights: Weights) -> Tensor:
            return F.pad(weight(weights).movedim(2, 0).flatten(0, 1), (0,) * 7 + (TILE - taps * outputs,))

        def ones(weights: Weights) -> Tensor:
            return torch.eye(taps * outputs, TILE, device=weights.device).view(taps, outputs, TILE, 1, 1).movedim(0, 2)

        return (
            replace(self, weight=stacked, bias=None, outputs=TILE, kernel=(1, *self.kernel[1:]), time_margin=(0, 0)),
            replace(self, weight=ones, kernel=(taps, 1, 1), margin=(0, 0), silu=False),
        )

    @property
    def rescales(self) -> bool:
        return self.stride[1] > 1

    @property
    def _pads_itself(self) -> bool:
        """torch's convolution only adds zeros, and as many on every side."""
        return (
            self.stride[1] == 1 and self.margin[0] == self.margin[1] and (self.padding == "zeros" or not self.margin[0])
        )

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
        taps, border = self._taps(still=whole.frames == 1), 0 if self._pads_itself else sum(self.margin)
        frame = x.batch * (x.rows + border) * (x.columns + border) * x.channels
        padded = frame * (x.frames + taps - 1 + self.time_margin[1])
        kernel, made = self._kernel_size(x.channels) * taps, self._made(x, y)
        # oneDNN lays the kernel out anew in each call. A clip's last block grows where the layer looks ahead.
        convolving = made.size + 2 * kernel + y.size * (self.time_margin[1] > 0)
        copied = taps > 1 or border > 0 or x.frames > 1  # else the activation overwrites the norm's result
        counts = {x.frames, 1} if x.frames < whole.frames else {x.frames}
        kind = (x.rows, x.columns, x.channels, made.channels, self.kernel, self.bias is None)
        return Cost(
            peak=max(padded + max(x.size * copied, convolving), (made is not y) * (made.size + y.size + kernel)),
            largest=max(padded, made.size),
            histories=((self, frame * (taps - 1)),) if taps > 1 else (),
            kernels=((self, kernel),),
            flops=2 * made.pixels * kernel,
            traffic=2 * x.size
            + padded
            + made.size
            + 2 * y.size * (made is not y)
            + 4 * frame * (taps - 1)
            + 2 * kernel,
            launches=4 + 4 * (taps > 1) + 6 * (border > 0),
            builds=tuple((count, *kind) for count in counts) if taps * self.kernel[1] > 1 else (),
        )

    def _kernel_size(self, inputs: int) -> int:
        return self.outputs * inputs * self.kernel[1] * self.kernel[2]

    def _made(self, x: Shape, y: Shape) -> Shape:
        """What torch's convolution gives."""
        return y

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        height, taps = self._extent(block.height), self._taps(still=context.still)
        made, edges = self._crop(block, wanted, height)
        batch, _, _, columns, _ = block.data.shape
        size = (made.length, self._extent(columns), self.outputs)
        count, step = self._pad(block, edges, taps, context), math.ceil(block.step / self.stride[0])
        if count == 0:
            block.data = block.data.new_empty(batch, 0, *size)
        else:
            bias = None if self.bias is None else context.weights.vector(self.bias, block.data.dtype)
            kernel = context.kernel(self, lambda: self._prepare(context, block.data.dtype))
            if count == 1 or step in (0, count) or taps * self.kernel[1] == 1:
                self._convolve(block, made, kernel, bias)
            else:  # at the clip's ends: in regular blocks and single frames, so that there are only two shapes
                x, y, regular = block.data, block.data.new_empty(batch, count, *size), count - count % step
                for start, stop in (*spans(regular, step), *spans(count, 1)[regular:]):
                    piece = replace(block, data=x[:, start * self.stride[0] : (stop - 1) * self.stride[0] + taps])
                    self._convolve(piece, made, kernel, bias)
                    y[:, start:stop] = piece.data
                    del piece
                block.data = y
        block.top, block.height, block.step, block.normed = made.start, height, step, False

    def _crop(self, block: Block, wanted: Span, height: int) -> tuple[Span, conv.Pair]:
        """Returns the output's window, and the rows of padding before and after the block."""
        if not self.rescales:
            return block.rows, self.margin
        needed = self.rows(made := wanted.fit(height))
        block.crop(needed.within(block.height))
        return made, (block.top - needed.start, needed.stop - block.rows.stop)

    def _convolve(self, block: Block, made: Span, kernel: Tensor, bias: Tensor | None) -> None:
        block.data = conv.convolve(block.data, kernel, bias, self.stride, self.margin[0] * self._pads_itself)

    def _prepare(self, context: Context, dtype: torch.dtype) -> Tensor:
        return conv.channels_last(self._weight(context), dtype)

    def _weight(self, context: Context) -> Tensor:
        weight = self.weight(context.weights)
        return weight[:, :, -1] if weight.ndim == 5 and self._taps(still=context.still) == 1 else weight

    def _pad(self, block: Block, edges: conv.Pair, taps: int, context: Context) -> int:
        """Activates the block and joins it to its history and borders, in one pass. Returns the frames it will make."""
        x = block.data
        history = context.state.pop(self, None)
        if history is None and x.shape[1] == 0:
            return 0
        if taps == 1 and self._pads_itself:
            block.data = F.silu(x, inplace=block.normed) if self.silu else x
            return x.shape[1]

        (top, bottom), (left, right) = ((0, 0), (0, 0)) if self._pads_itself else (edges, self.margin)
        lead, trail = self.time_margin if taps > 1 else (0, 0)
        lead, trail = lead if history is None else history.shape[1], trail * block.last
        batch, frames, rows, columns, channels = x.shape
        padded = x.new_empty(batch, lead + frames + trail, top + rows + bottom, left + columns + right, channels)
        fresh = padded[:, lead : lead + frames]
        for item in range(batch):
            conv.place(x[item], fresh[item], top, left, silu=self.silu)
        conv.fill_borders(fresh, 3, left, right, self.padding)
        conv.fill_borders(fresh, 2, top, bottom, self.padding)
        if history is not None:
            padded[:, :lead] = history
        conv.fill_borders(padded, 1, lead if history is None else 0, trail, self.time_padding)

        block.data = padded
        done = max(0, (padded.shape[1] - taps) // self.stride[0] + 1)
        if taps > 1 and not block.last:
            context.remember(self, padded[:, done * self.stride[0] :])
        return done


@dataclass(frozen=True, eq=False)
class Upsample(Conv):
    """Nearest upsampling by 2 in space and then a 3x3 convolution, as one convolution of the small picture."""

    @property
    def rescales(self) -> bool:
        return True

    def _extent(self, given: int) -> int:
        return 2 * given

    def rows(self, wanted: Span) -> Span:
        return Span((wanted.start - 1) // 2, wanted.stop // 2 + 1)

    def made(self, wanted: Span) -> Span:
        return Span(wanted.start - wanted.start % 2, wanted.stop + wanted.stop % 2)

    def _kernel_size(self, inputs: int) -> int:
        return self.outputs * inputs * 16

    def _made(self, x: Shape, y: Shape) -> Shape:
        return Shape(y.batch, y.frames, x.rows + 1, x.columns + 1, 4 * y.channels)

    def _crop(self, block: Block, wanted: Span, height: int) -> tuple[Span, conv.Pair]:
        block.crop(self.rows(wanted).fit(block.height))
        return self.made(wanted).fit(height), self.margin

    def _prepare(self, context: Context, dtype: torch.dtype) -> Tensor:
        return conv.fold_upsampling(self._weight(context), dtype)

    def _convolve(self, block: Block, made: Span, kernel: Tensor, bias: Tensor | None) -> None:
        super()._convolve(block, made, kernel, None if bias is None else bias.repeat(4))
        block.data = conv.interleave(block.data.narrow(2, made.start // 2 - block.top, made.length // 2 + 1))
