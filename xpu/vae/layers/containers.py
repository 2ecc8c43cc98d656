"""Layers made of layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..geometry import Block, Shape, Span
from . import base
from .base import Context, Cost, Layer, Layers
from .convolution import Conv


@dataclass(frozen=True, eq=False)
class Residual(Layer):
    """body(x) + shortcut(x). The body must end in a layer that makes a new tensor, which takes the sum."""

    body: Layers
    shortcut: Layers = ()

    is_long = True

    @property
    def rescales(self) -> bool:
        return any(layer.rescales for layer in self.body)

    def shape(self, x: Shape) -> Shape:
        return base.shapes(self.body, x)[-1]

    def rows(self, wanted: Span) -> Span:
        return base.needs(self.body, wanted)[0].union(base.needs(self.shortcut, wanted)[0])

    def frames(self, given: int) -> int:
        return base.frames(self.body, given)

    def leaves(self, x: Shape) -> Iterator[tuple[Layer, Shape]]:
        yield from base.leaves(self.body, x)
        yield from base.leaves(self.shortcut, x)

    def window(self, x: Shape, rows: int, wanted: Span) -> int:
        return base.window(self.body, x, rows, wanted) if self.rescales else rows

    def measure(self, x: Shape, rows: int, wanted: Span, frames: int) -> Cost:
        given, y, height = x.part(frames, rows).size, self.shape(x), self.window(x, rows, wanted)
        result = y.part(self.frames(frames), height).size
        delayed = y.part(self.frames(frames) - base.frames(self.shortcut, frames), height).size
        head, inner = self.body[0], base.needs(self.body, wanted)[1]
        first = head.measure(x, rows, inner, frames)
        rest = base.measure(self.body[1:], head.shape(x), head.window(x, rows, inner), wanted, head.frames(frames))
        shortcut = base.measure(self.shortcut, x, rows, wanted, frames)
        held = given * isinstance(head, Conv | Residual)  # these count on freeing their input
        peak = max(held + first.peak, given + rest.peak, result + given + shortcut.peak + delayed)
        joining = Cost(peak, 0, ((self, delayed),) if delayed else (), traffic=3 * result, launches=2)
        return first.then(rest).then(shortcut).then(joining)

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        skip = replace(block)
        base.run(self.body, block, wanted, context)
        self.join(block, skip, wanted, context)

    def join(self, block: Block, skip: Block, wanted: Span, context: Context) -> None:
        """A body that looks ahead in time lags behind the shortcut, whose frames then wait their turn."""
        base.run(self.shortcut, skip, wanted, context)
        waiting = context.state.pop(self, None)
        if waiting is None and skip.data.shape[1] == block.data.shape[1]:
            block.data.add_(skip.data)
            return
        target, left = block.data, []
        for frames in (skip.data,) if waiting is None else (waiting, skip.data):
            count = min(target.shape[1], frames.shape[1])
            target[:, :count].add_(frames[:, :count])
            target = target[:, count:]
            if count < frames.shape[1]:
                left.append(frames[:, count:])
        if left:
            context.remember(self, torch.cat(left, 1) if left[1:] else left[0])


@dataclass(frozen=True, eq=False)
class AfterFirstFrame(Layer):
    """Resamples in time all frames but the clip's first, which passes as it is. The body keeps rows and channels."""

    body: Layers
    sees_first: bool = False  # the first frame is history to the body

    def shape(self, x: Shape) -> Shape:
        return x._replace(frames=1 + base.shapes(self.body, self._inner(x))[-1].frames) if x.frames > 1 else x

    def _inner(self, x: Shape) -> Shape:
        return x._replace(frames=x.frames - (not self.sees_first))

    def frames(self, given: int) -> int:
        return base.frames(self.body, given) + self.sees_first

    def leaves(self, x: Shape) -> Iterator[tuple[Layer, Shape]]:
        if x.frames > 1:
            yield from base.leaves(self.body, self._inner(x))

    def measure(self, x: Shape, rows: int, wanted: Span, frames: int) -> Cost:
        if x.frames == 1:
            return Cost()
        cost = base.measure(self.body, x, rows, wanted, frames)
        first, result = x.part(1, rows).size, self.shape(x).part(self.frames(frames), rows).size
        return cost._replace(peak=first + max(cost.peak, 2 * result))

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        if context.still:
            return
        first: Tensor | None = None
        if self not in context.state and block.data.shape[1]:
            context.state[self], first = block.data.new_empty(0), block.data[:, :1].clone()
            block.data = block.data[:, int(not self.sees_first) :]
        base.run(self.body, block, wanted, context)
        if first is not None:
            block.data = torch.cat([first, block.data], 1)


@dataclass(frozen=True, eq=False)
class InFloat32(Layer):
    """A decoder's first layers. With so few channels, rounding does not average out, and fp32 costs nothing."""

    body: Layers

    def shape(self, x: Shape) -> Shape:
        return base.shapes(self.body, x)[-1]

    @property
    def rescales(self) -> bool:
        return any(layer.rescales for layer in self.body)

    def rows(self, wanted: Span) -> Span:
        return base.needs(self.body, wanted)[0]

    def window(self, x: Shape, rows: int, wanted: Span) -> int:
        return base.window(self.body, x, rows, wanted)

    def measure(self, x: Shape, rows: int, wanted: Span, frames: int) -> Cost:
        cost = base.measure(self.body, x, rows, wanted, frames)
        peak = 2 * cost.peak + cost.largest
        histories = tuple((layer, 2 * size) for layer, size in cost.histories)
        return cost._replace(peak=peak, largest=2 * cost.largest, histories=histories, kernels=())

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        block.data = block.data.float()
        base.run(self.body, block, wanted, context)
        block.data = block.data.to(context.weights.dtype)
