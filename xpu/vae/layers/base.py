"""What every layer tells the planner, and how a sequence of layers runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...kernels import forms
from ..geometry import Block, Shape, Span
from ..weights import Weights


class Cost(NamedTuple):
    """Of one block going through layers. Memory is in elements."""

    peak: int = 0  # alive at once, with the input and the output
    largest: int = 0  # one tensor
    history: int = 0  # frames kept for the next block
    kernels: int = 0  # weights in the layout that the operations want
    flops: int = 0
    traffic: int = 0  # elements read and written
    launches: int = 0

    def then(self, other: Cost) -> Cost:
        return Cost(
            max(self.peak, other.peak),
            max(self.largest, other.largest),
            self.history + other.history,
            self.kernels + other.kernels,
            self.flops + other.flops,
            self.traffic + other.traffic,
            self.launches + other.launches,
        )


@dataclass
class Context:
    """What layers share while they run."""

    weights: Weights
    still: bool  # the whole clip is one frame
    workspace: int  # bytes for attention's scores
    choose: forms.Chooser = forms.fastest
    state: dict[Layer, Tensor] = field(default_factory=dict)  # the strip's history in time
    known: dict[Layer, Any] = field(default_factory=dict)  # what depends on the whole picture: statistics, noise
    kernels: dict[Layer, Tensor | None] = field(default_factory=dict)  # other layers' are made anew for each use

    pause: Callable[[], None] = lambda: None  # called inside long layers, to pace the device and notice Cancel

    def kernel(self, layer: Layer, make: Callable[[], Tensor]) -> Tensor:
        if (kernel := self.kernels.get(layer)) is None:
            kernel = make()
            if layer in self.kernels:
                self.kernels[layer] = kernel
        return kernel


class Layer:
    """The defaults describe a layer that maps each pixel by itself. Others may hold the input, so it is not changed."""

    is_long = False

    def shape(self, x: Shape) -> Shape:
        """The whole output for the whole input."""
        return x

    def rows(self, wanted: Span) -> Span:
        """The input rows that these output rows depend on."""
        return wanted

    def frames(self, given: int) -> int:
        """The most frames that a block of so many can become."""
        return given

    def leaves(self, x: Shape) -> Iterator[tuple[Layer, Shape]]:
        yield self, x

    def measure(self, x: Shape, wanted: Span, frames: int) -> Cost:
        """For the `wanted` rows of a block of `frames`, where `x` is the whole input."""
        block = x.part(frames, self.rows(wanted).length)
        return self.cost(block, self.shape(x).part(self.frames(frames), wanted.length), x)

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        return Cost(x.size + y.size, max(x.size, y.size), traffic=x.size + y.size, launches=1)

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        """`block` holds just `self.rows(wanted)`, and leaves with at least `wanted`. It may have no frames."""
        raise NotImplementedError


Layers = tuple[Layer, ...]


def shapes(layers: Sequence[Layer], x: Shape) -> list[Shape]:
    """The input of each layer, then the output."""
    found = [x]
    for layer in layers:
        found.append(layer.shape(found[-1]))
    return found


def needs(layers: Sequence[Layer], wanted: Span) -> list[Span]:
    """The rows that each layer needs, then `wanted`: the halo shrinks along the way."""
    found = [wanted]
    for layer in reversed(layers):
        found.append(layer.rows(found[-1]))
    return found[::-1]


def leaves(layers: Sequence[Layer], x: Shape) -> Iterator[tuple[Layer, Shape]]:
    for layer, given in zip(layers, shapes(layers, x), strict=False):
        yield from layer.leaves(given)


def frames(layers: Sequence[Layer], given: int) -> int:
    for layer in layers:
        given = layer.frames(given)
    return given


def measure(layers: Sequence[Layer], x: Shape, wanted: Span, given: int) -> Cost:
    total = Cost()
    for layer, rows in zip(layers, needs(layers, wanted)[1:], strict=True):
        total = total.then(layer.measure(x, rows, given))
        x, given = layer.shape(x), layer.frames(given)
    return total


def run(layers: Sequence[Layer], block: Block, wanted: Span, context: Context) -> None:
    rows = needs(layers, wanted)
    block.crop(rows[0])
    for layer, result in zip(layers, rows[1:], strict=True):
        layer.run(block, result, context)
        block.crop(result)
        if layer.is_long:
            context.pause()
