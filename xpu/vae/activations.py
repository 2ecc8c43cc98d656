"""Where a whole tensor rests between stages: in the pieces that made it, so that none is too large for the device."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .geometry import Block, Shape, Span
from .transfer import Transfer


class _Piece(NamedTuple):
    start: int  # frame
    data: Tensor
    ticket: int  # of its download


class Store:
    def __init__(self, transfer: Transfer, *, in_ram: bool) -> None:
        self.transfer, self.in_ram = transfer, in_ram
        self.bands: dict[Span, list[_Piece]] = {}
        self.shape = Shape(0, 0, 0, 0, 0)

    @classmethod
    def of(cls, transfer: Transfer, data: Tensor) -> Store:
        """Round a tensor that stays where it is."""
        store = cls(transfer, in_ram=True)
        store.shape = Shape(*data.shape)
        store.bands[Span(0, data.shape[2])] = [_Piece(0, data, 0)]
        return store

    def write(self, block: Block) -> None:
        """Appends the block's frames to those of its rows."""
        data, ticket = block.data, 0
        if self.in_ram and not data.is_cpu:
            data = torch.empty(data.shape, dtype=data.dtype)
            ticket = self.transfer.copy(data, block.data)
        elif data.untyped_storage().nbytes() > data.nbytes:
            data = data.clone(memory_format=torch.contiguous_format)
        batch, frames, rows, columns, channels = data.shape
        band = self.bands.setdefault(Span(block.top, block.top + rows), [])
        start = band[-1].start + band[-1].data.shape[1] if band else 0
        band.append(_Piece(start, data, ticket))
        self.shape = Shape(batch, max(self.shape.frames, start + frames), block.height, columns, channels)

    def read(self, frames: Span, rows: Span, *, last: bool) -> Block:
        rows = rows.within(self.shape.rows)
        parts = []
        for band, pieces in self.bands.items():
            shared = Span(max(rows.start, band.start), min(rows.stop, band.stop))
            first = bisect.bisect_right(pieces, frames.start, key=lambda piece: piece.start) - 1
            for start, data, ticket in pieces[first : first + frames.length] if shared.length > 0 else ():
                if start >= frames.stop:
                    break
                self.transfer.settle(ticket)
                part = data[:, max(frames.start - start, 0) : frames.stop - start]
                part = part.narrow(2, shared.start - band.start, shared.length)
                parts.append((max(start - frames.start, 0), shared.start - rows.start, part))
        data = parts[0][2]
        if len(parts) > 1 or data.device != self.transfer.device or not data.is_contiguous():
            data = data.new_empty(self.shape.part(frames.length, rows.length), device=self.transfer.device)
            for frame, row, part in parts:
                self.transfer.copy(data.narrow(1, frame, part.shape[1]).narrow(2, row, part.shape[2]), part)
        return Block(data, rows.start, self.shape.rows, last)

    def release_above(self, row: int) -> None:
        self.bands = {band: pieces for band, pieces in self.bands.items() if band.stop > row}


class Histories:
    """What each strip of a stage remembers from one chunk of frames to the next."""

    def __init__(self, transfer: Transfer, *, in_ram: bool) -> None:
        self.transfer, self.in_ram = transfer, in_ram
        self.strips: dict[Span, dict[Any, Tensor]] = {}
        self.tickets: dict[Span, int] = {}

    def recall(self, strip: Span, *, again: bool = False) -> dict[Any, Tensor]:
        """`again`: this chunk will need it once more. Layers replace their history, and never write to it."""
        if not self.in_ram:
            return dict(self.strips.get(strip, {})) if again else self.strips.pop(strip, {})
        self.transfer.settle(self.tickets.get(strip, 0))
        state = {}
        for layer, parked in self.strips.get(strip, {}).items():
            state[layer] = torch.empty_like(parked, device=self.transfer.device)
            self.transfer.copy(state[layer], parked)
        return state

    def remember(self, strip: Span, state: dict[Any, Tensor]) -> None:
        if not self.in_ram:
            self.strips[strip] = state
            return
        parked = self.strips.setdefault(strip, {})
        for layer, history in state.items():
            if layer not in parked:  # later chunks reuse the memory
                parked[layer] = torch.empty_like(history, device="cpu")
            self.tickets[strip] = max(self.transfer.copy(parked[layer], history), self.tickets.get(strip, 0))
