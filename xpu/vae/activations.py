"""Where a whole tensor rests between stages, and a strip's history between chunks."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from .geometry import Block, Shape, Span
from .layers.base import Layer, in_slot
from .memory import slot_words
from .transfer import Transfer


class Store:
    """Bands of rows, so that no tensor is too large for the device. They may have room for more frames than come."""

    def __init__(self, transfer: Transfer, bands: list[Tensor], tail: Tensor | None = None) -> None:
        """With a `tail`, the bands still hold the stage's input. So many rows of a strip wait there for the next."""
        self.transfer, self.bands, self.tail = transfer, bands, tail
        self.shape = Shape(*bands[0].shape)._replace(frames=0, rows=sum(band.shape[2] for band in bands))
        self.written: dict[int, int] = defaultdict(int)  # frames, by a strip's first row
        self.waiting: Block | None = None
        self.ticket = 0  # of the last download

    @classmethod
    def of(cls, transfer: Transfer, data: Tensor) -> Store:
        store = cls(transfer, [data])
        store.shape = Shape(*data.shape)
        return store

    def write(self, block: Block) -> None:
        """Appends the block's frames to those of its rows."""
        if self.waiting:
            self._append(self.waiting)
        if self.tail is not None and self.tail.numel() and block.rows.stop < block.height:
            cut = block.rows.stop - self.tail.shape[2]
            held = self.tail[:, : block.data.shape[1]].copy_(block.data[:, :, cut - block.top :])
            self.waiting = Block(held, cut, block.height, block.last)
            block.crop(Span(block.top, cut))
        else:
            self.tail = self.waiting = None
        self._append(block)

    def _append(self, block: Block) -> None:
        frames = Span(self.written[block.top], self.written[block.top] + block.data.shape[1])
        self.written[block.top] = frames.stop
        self.shape = self.shape._replace(frames=max(self.shape.frames, frames.stop))
        for row, part in self._parts(frames, block.rows):
            self._copy(part, block.data.narrow(2, row, part.shape[2]))

    def read(self, frames: Span, rows: Span, *, last: bool) -> Block:
        self.transfer.settle(self.ticket)
        parts = self._parts(frames, rows)
        data = parts[0][1]
        if len(parts) > 1 or data.device != self.transfer.device or not data.is_contiguous():
            data = data.new_empty(self.shape.part(frames.length, rows.length), device=self.transfer.device)
            for row, part in parts:
                self._copy(data.narrow(2, row, part.shape[2]), part)
        return Block(data, rows.start, self.shape.rows, last)

    def _parts(self, frames: Span, rows: Span) -> list[tuple[int, Tensor]]:
        """Views of the bands, each with its first row among `rows`."""
        parts, top = [], 0
        for band in self.bands:
            start, stop = max(rows.start, top), min(rows.stop, top + band.shape[2])
            if start < stop:
                parts.append((start - rows.start, band[:, frames.start : frames.stop, start - top : stop - top]))
            top += band.shape[2]
        return parts

    def _copy(self, target: Tensor, source: Tensor) -> None:
        """On the device a frame at a time, where the whole would be a strided write."""
        apart = not (target.is_cpu or source.is_cpu or target.is_contiguous())
        for into, piece in zip(target.unbind(1), source.unbind(1), strict=True) if apart else [(target, source)]:
            if (ticket := self.transfer.copy(into, piece)) and into.is_cpu:
                self.ticket = ticket


class Histories:
    """What each strip of a stage remembers from one chunk of frames to the next: in `on_device`, or else in RAM."""

    def __init__(self, transfer: Transfer, sizes: dict[Layer, int], on_device: dict[Span, Tensor]) -> None:
        self.transfer, self.sizes, self.on_device = transfer, sizes, on_device
        self.strips: dict[Span, dict[Layer, Tensor]] = {}
        self.tickets: dict[Span, int] = defaultdict(int)

    def slots(self, strip: Span) -> dict[Layer, Tensor]:
        if strip not in self.on_device:
            return {}
        return dict(
            zip(self.sizes, self.on_device[strip].split(list(map(slot_words, self.sizes.values()))), strict=False)
        )

    def recall(self, strip: Span, scratch: dict[Layer, Tensor]) -> dict[Layer, Tensor]:
        """What is in RAM is uploaded to `scratch`."""
        if self.on_device:
            return dict(self.strips.get(strip, {}))
        self.transfer.settle(self.tickets[strip])
        state = {}
        for layer, parked in self.strips.get(strip, {}).items():
            state[layer] = in_slot(scratch[layer], parked) if parked.numel() else parked
            self.transfer.copy(state[layer], parked)
        return state

    def remember(self, strip: Span, state: dict[Layer, Tensor]) -> None:
        if self.on_device:
            self.strips[strip] = state
            return
        parked = self.strips.setdefault(strip, {})
        for layer, history in state.items():
            if layer not in parked:  # later chunks reuse the memory
                parked[layer] = torch.empty_like(history, device="cpu")
            self.tickets[strip] = max(self.transfer.copy(parked[layer], history), self.tickets[strip])
