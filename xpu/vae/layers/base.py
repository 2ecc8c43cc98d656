"""What every layer tells the planner, and how a sequence of layers runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..geometry import Block, Shape, Span
from ..weights import Weights

Sizes = tuple[tuple["Layer", int], ...]


class Cost(NamedTuple):
    """Of one block going through layers. Memory is in elements."""

    peak: int = 0  # alive at once, with the input and the output
    largest: int = 0  # one tensor
    histories: Sizes = ()  # frames kept for the next block
    kernels: Sizes = ()  # weights in the layout that the operations want
    flops: int = 0
    traffic: int = 0  # elements read and written
    launches: int = 0
    builds: tuple[Hashable, ...] = ()  # the convolutions' shapes: oneDNN compiles code for each

    def then(self, other: Cost) -> Cost:
        return Cost(
            max(self.peak, other.peak),
            max(self.largest, other.largest),
            self.histories + other.histories,
            self.kernels + other.kernels,
            self.flops + other.flops,
            self.traffic + other.traffic,
            self.launches + other.launches,
            self.builds + other.builds,
        )


def total(sizes: Sizes) -> int:
    return sum(size for _, size in sizes)


@dataclass
class Context:
    """What layers share while they run."""

    weights: Weights
    still: bool  # the whole clip is one frame
    workspace: int  # bytes for attention's scores
    state: dict[Layer, Tensor] = field(default_factory=dict)  # the strip's history in time
    known: dict[Layer, Any] = field(default_factory=dict)  # what depends on the whole picture: statistics, noise
    kernels: dict[Layer, Tensor] = field(default_factory=dict)  # other layers' are made anew for each use
    # What outlasts a block goes into memory set aside for it, where it cannot fragment the rest.
    history_slots: dict[Layer, Tensor] = field(default_factory=dict)
    kernel_slots: dict[Layer, Tensor] = field(default_factory=dict)

    pause: Callable[[], None] = lambda: None  # called inside long layers, to pace the device and notice Cancel

    def kernel(self, layer: Layer, make: Callable[[], Tensor]) -> Tensor:
        if (kernel := self.kernels.get(layer)) is None:
            kernel = make()
            if layer in self.kernel_slots:
                kernel = self.kernels[layer] = (
                    in_slot(self.kernel_slots[layer], kernel.movedim(1, -1)).movedim(-1, 1).copy_(kernel)
                )
        return kernel

    def remember(self, layer: Layer, frames: Tensor) -> None:
        self.state[layer] = in_slot(self.history_slots.get(layer), frames).copy_(frames)


def in_slot(slot: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(like.shape) if slot is None else slot.view(like.dtype)[: like.numel()].view(like.shape)


class Layer:
    """The defaults describe a layer that maps each pixel by itself. Others may hold the input, so it is not changed."""

    is_long = False

    @property
    def rescales(self) -> bool:
        """Only such layers crop a window. Between them it keeps its height, so convolutions share their shapes."""
        return False

    def shape(self, x: Shape) -> Shape:
        """The whole output for the whole input."""
        return x

    def rows(self, wanted: Span) -> Span:
        """The input rows that these output rows depend on."""
        return wanted

    def made(self, wanted: Span) -> Span:
        """The window that a layer which rescales gives for these rows."""
        return wanted

    def frames(self, given: int) -> int:
        """The most frames that a block of so many can become."""
        return given

    def leaves(self, x: Shape) -> Iterator[tuple[Layer, Shape]]:
        yield self, x

    def window(self, x: Shape, rows: int, wanted: Span) -> int:
        """The height of the output's window, for one of `rows` into the whole input `x`."""
        return min(self.made(wanted).length, self.shape(x).rows) if self.rescales else rows

    def measure(self, x: Shape, rows: int, wanted: Span, frames: int) -> Cost:
        """For a block of `frames` and `rows`, where `x` is the whole input."""
        block, y = x.part(frames, rows), self.shape(x).part(self.frames(frames), self.window(x, rows, wanted))
        if not self.rescales:
            return self.cost(block, y, x)
        cost = self.cost(cropped := block.part(frames, self.rows(wanted).length), y, x)
        return cost._replace(peak=cost.peak + block.size - cropped.size)

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        return Cost(x.size + y.size, max(x.size, y.size), traffic=x.size + y.size, launches=1)

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        """`block` is right in `self.rows(wanted)`, and leaves right in `wanted`. It may have no frames."""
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


def window(layers: Sequence[Layer], x: Shape, rows: int, wanted: Span) -> int:
    for layer, result in zip(layers, needs(layers, wanted)[1:], strict=True):
        x, rows = layer.shape(x), layer.window(x, rows, result)
    return rows


def measure(layers: Sequence[Layer], x: Shape, rows: int, wanted: Span, given: int) -> Cost:
    cost = Cost()
    for layer, result in zip(layers, needs(layers, wanted)[1:], strict=True):
        cost = cost.then(layer.measure(x, rows, result, given))
        x, rows, given = layer.shape(x), layer.window(x, rows, result), layer.frames(given)
    return cost


def run(layers: Sequence[Layer], block: Block, wanted: Span, context: Context) -> None:
    for layer, result in zip(layers, needs(layers, wanted)[1:], strict=True):
        layer.run(block, result, context)
        if layer.is_long:
            context.pause()
