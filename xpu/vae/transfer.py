"""Moves tensors between RAM and the device while the device keeps working, and keeps its queue short."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device import accelerator

# Transfers pass through pinned memory in pieces, so that at most PIECE * IN_FLIGHT bytes are pinned each way.
PIECE = 16 * 2**20
IN_FLIGHT = 16
# How many layers the CPU may run ahead of the device. Cancel waits for these.
AHEAD = 4


class _Download(NamedTuple):
    arrival: Any
    pinned: Tensor
    target: Tensor


class Transfer:
    """Downloads reach their targets while the CPU would otherwise wait for the device, or at `settle`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.backend = device, accelerator.backend(device)
        # An integrated GPU reads RAM as it is, so staging would only add a copy.
        self.staged = self.backend is not None and not accelerator.shares_ram(device)
        self.stream = self.backend and self.backend.current_stream(device)
        self.queued: deque[Any] = deque()
        self.uploads: deque[Any] = deque()
        self.downloads: deque[_Download] = deque()
        self.landed = 0

    def pace(self) -> None:
        if self.backend is not None:
            self._enqueue(self.queued, AHEAD)

    def copy(self, target: Tensor, source: Tensor) -> int:
        """Returns a ticket for `settle`."""
        down, up = target.is_cpu and not source.is_cpu, source.is_cpu and not target.is_cpu
        if not self.staged or not (down or up) or target.numel() == 0:
            target.copy_(source)
            return 0
        for into, piece in _pieces(target, source):
            pinned = torch.empty(piece.shape, dtype=(piece if down else into).dtype, pin_memory=True)
            if up:
                into.copy_(pinned.copy_(piece), non_blocking=True)
                self._enqueue(self.uploads, IN_FLIGHT)
            else:
                pinned.copy_(piece, non_blocking=True)
                self.downloads.append(_Download(self._mark(), pinned, into))
                self.settle(self.landed + len(self.downloads) - IN_FLIGHT)
        return self.landed + len(self.downloads)

    def settle(self, ticket: int | None = None) -> None:
        """Completes the copies up to that ticket's, or all."""
        ticket = self.landed + len(self.downloads) if ticket is None else ticket
        if ticket > self.landed:
            for download in list(self.downloads)[: ticket - self.landed]:
                if not self.downloads[0].arrival.query():
                    download.target.zero_()  # the wait is the time to fault its pages in
        while self.landed < ticket:
            self._land()

    def _land(self) -> None:
        arrival, pinned, target = self.downloads.popleft()
        arrival.synchronize()
        target.copy_(pinned)
        self.landed += 1

    def _mark(self) -> Any:
        event = self.backend.Event()
        event.record(self.stream)
        return event

    def _enqueue(self, events: deque[Any], most: int) -> None:
        events.append(self._mark())
        if len(events) > most:
            oldest = events.popleft()
            while self.downloads and not oldest.query() and self.downloads[0].arrival.query():
                self._land()
            oldest.synchronize()


def _pieces(target: Tensor, source: Tensor, axis: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    size = target.numel() * max(target.element_size(), source.element_size())
    if size <= PIECE:
        yield target, source
        return
    step = max(1, target.shape[axis] * PIECE // size)
    for into, piece in zip(target.split(step, axis), source.split(step, axis), strict=True):
        yield from _pieces(into, piece, axis + 1)
