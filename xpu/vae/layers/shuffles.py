"""Layers that trade channels for frames and pixels."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import conv
from ..geometry import Block, Shape, Span
from .base import Context, Cost, Layer


def layout(channels: Tensor, order: str, time: int, space: int) -> Tensor:
    """Reads a list of channels as the axes t, h, w and c in `order`, slowest first, and gives it as (t, h, w, c)."""
    sizes = {"t": time, "h": space, "w": space, "c": -1}
    return channels.reshape([sizes[axis] for axis in order]).permute([order.index(axis) for axis in "thwc"])


@dataclass(frozen=True, eq=False)
class Unpack(Layer):
    """Spreads each pixel over (t, h, w): `index` is (t, h, w, c), and names the input channel of each output.

    With `first`, the clip's first frame stays one frame, and that is its index.
    """

    index: Tensor
    first: Tensor | None = None

    @classmethod
    def of(cls, channels: Tensor, order: str, time: int, space: int) -> Unpack:
        """Of the frames that the first would become, only the last is kept."""
        index = layout(channels, order, time, space)
        return cls(index, index[-1:] if time > 1 else None)

    @property
    def rescales(self) -> bool:
        return self.index.shape[1] > 1

    def shape(self, x: Shape) -> Shape:
        time, space, _, channels = self.index.shape
        frames = x.frames * time - (0 if self.first is None else time - 1)
        return Shape(x.batch, frames, x.rows * space, x.columns * space, channels)

    def rows(self, wanted: Span) -> Span:
        return Span(wanted.start // self.index.shape[1], math.ceil(wanted.stop / self.index.shape[1]))

    def made(self, wanted: Span) -> Span:
        return Span(*(row * self.index.shape[1] for row in self.rows(wanted)))

    def frames(self, given: int) -> int:
        return given * self.index.shape[0]

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        size = x.pixels * self.index.numel()
        return Cost(x.size + size + 8 * self.index.numel(), max(x.size, size), traffic=4 * size, launches=2)

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        if self.rescales:
            block.crop(self.rows(wanted).fit(block.height))
        x = block.data
        time, space, _, channels = self.index.shape
        batch, frames, rows, columns, _ = x.shape
        lone = int(self.first is not None and frames > 0 and self not in context.state)
        y = x.new_empty(batch, lone + (frames - lone) * time, rows * space, columns * space, channels)
        if self.first is not None and lone:
            context.state[self] = x.new_empty(0)
            _spread(x[:, :1], self.first, y[:, :1], context)
        if frames > lone:
            _spread(x[:, lone:], self.index, y[:, lone:], context)
        block.data, block.top, block.height = y, block.top * space, block.height * space
        block.step *= time


def _spread(x: Tensor, index: Tensor, out: Tensor, context: Context) -> None:
    batch, frames, rows, columns, _ = x.shape
    time, space, _, channels = index.shape
    axes = (batch, frames, time, rows, space, columns, space)
    if (steps := _steps(index)) and x.stride(-1) == 1:
        item, frame, row, column, _ = x.stride()
        source = x.as_strided((*axes, channels), (item, frame, steps[0], row, steps[1], column, steps[2], 1))
        conv.copy_pixels(out.view(*axes, channels), source)
        return
    source, index = x[:, :, None, :, None, :, None].expand(*axes, -1), context.weights.index(index)
    torch.gather(source, -1, index[:, None, :, None].expand(*axes, -1), out=out.view(*axes, channels))


@functools.lru_cache(maxsize=64)
def _steps(index: Tensor) -> list[int] | None:
    """The strides of t, h and w, where the index takes runs of neighbouring channels that a plain copy can move."""
    steps = [int(index.select(axis, min(1, index.shape[axis] - 1)).flatten()[0]) for axis in range(3)]
    channels = torch.arange(sum(step * size for step, size in zip([*steps, 1], index.shape, strict=True)))
    return steps if torch.equal(index, channels.as_strided(index.shape, (*steps, 1))) else None


@dataclass(frozen=True, eq=False)
class Pack(Layer):
    """Moves each (t, h, w) patch into the channels, in `order`, and averages neighbours down to `outputs`.

    Zero frames before the clip make its first frame a patch of its own.
    """

    order: str
    time: int
    space: int
    outputs: int

    @property
    def rescales(self) -> bool:
        return self.space > 1

    def shape(self, x: Shape) -> Shape:
        return Shape(x.batch, self.frames(x.frames), x.rows // self.space, x.columns // self.space, self.outputs)

    def rows(self, wanted: Span) -> Span:
        return Span(wanted.start * self.space, wanted.stop * self.space)

    def frames(self, given: int) -> int:
        return math.ceil(given / self.time)

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        history = x.size // max(x.frames, 1) * (self.time - 1)
        joined = x.size + history
        return Cost(2 * joined + y.size, joined, ((self, history),) if history else (), traffic=5 * joined, launches=4)

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        if self.rescales:
            block.crop(self.rows(wanted).fit(block.height))
        batch, _, rows, columns, channels = block.data.shape
        if self.time > 1:
            history = context.state.pop(self, None)
            if history is None:
                history = block.data.new_zeros(batch, self.time - 1, rows, columns, channels)
            block.data = torch.cat([history, block.data], 1)
            context.remember(self, block.data[:, block.data.shape[1] // self.time * self.time :])
        frames, rows, columns = block.data.shape[1] // self.time, rows // self.space, columns // self.space
        x = block.data[:, : frames * self.time].unflatten(3, (columns, self.space)).unflatten(2, (rows, self.space))
        x = x.unflatten(1, (frames, self.time)).permute(
            0, 1, 3, 5, *({"t": 2, "h": 4, "w": 6, "c": 7}[a] for a in self.order)
        )
        x = x.flatten(4).unflatten(4, (self.outputs, -1))
        block.data = (x.mean(-1) if x.shape[-1] > 1 else x[..., 0]).contiguous()
        block.top, block.height = block.top // self.space, block.height // self.space
        block.step = self.frames(block.step)
