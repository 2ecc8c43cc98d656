"""Sizes, row ranges and the blocks of activations that flow through the layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Shape(NamedTuple):
    """Every tensor in the engine has these axes, in this order in memory. A picture is one frame."""

    batch: int
    frames: int
    rows: int
    columns: int
    channels: int

    @property
    def pixels(self) -> int:
        return self.batch * self.frames * self.rows * self.columns

    @property
    def size(self) -> int:
        return self.pixels * self.channels

    def part(self, frames: int, rows: int) -> Shape:
        return Shape(self.batch, min(frames, self.frames), min(rows, self.rows), self.columns, self.channels)


class Span(NamedTuple):
    """Rows or frames from `start` up to `stop`. A halo may reach past the picture's edges."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def within(self, total: int) -> Span:
        return Span(max(self.start, 0), min(self.stop, total))

    def fit(self, total: int) -> Span:
        """Shifted into the picture, and cut only if it is larger: so every strip's window has the same height."""
        start = max(0, min(self.start, total - self.length))
        return Span(start, min(start + self.length, total))

    def union(self, other: Span) -> Span:
        return Span(min(self.start, other.start), max(self.stop, other.stop))


def spans(total: int, step: int) -> list[Span]:
    return [Span(start, min(start + step, total)) for start in range(0, total, step)]


@dataclass
class Block:
    """Some frames of a window of rows. Layers replace `data`, so that nothing else keeps the old tensor alive.

    A window is convolved as if it were a picture. So rows near a cut hold garbage, and its halo is there to take it.
    """

    data: Tensor
    top: int  # the picture's row that data starts at
    height: int  # the picture's rows in all
    last: bool  # no frames follow
    step: int = 0  # frames in the clip's regular blocks at this layer; 0 where there are no others
    normed: bool = False  # data is a norm's own result, which the convolution behind it may overwrite

    @property
    def rows(self) -> Span:
        return Span(self.top, self.top + self.data.shape[2])

    def crop(self, rows: Span) -> None:
        if rows != self.rows:
            self.data, self.top = self.data.narrow(2, rows.start - self.top, rows.length), rows.start


def channels_last(x: Tensor) -> Tensor:
    """A view of (batch, channels, rows, columns), or of the same with frames, that has `Shape`'s axes."""
    return (x.unsqueeze(2) if x.ndim == 4 else x).movedim(1, -1)
