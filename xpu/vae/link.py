"""Moves tensors between the host and the device while the device keeps working, and keeps its queue short."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from ..runtime import accelerator

# Transfers pass through pinned memory in pieces, so that at most PIECE * IN_FLIGHT bytes are pinned each way.
PIECE = 16 * 2**20
IN_FLIGHT = 12
# How many layers the host may run ahead of the device. Cancel waits for these.
AHEAD = 4

_landing = ThreadPoolExecutor(1, "xpu-safe-download")


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.backend = accelerator.backend(device)
        # An integrated GPU reads the host's memory as it is, so staging would only add a copy.
        self.staged = self.backend is not None and not accelerator.shares_ram(device)
        self.stream = self.backend and self.backend.current_stream(device)
        self.queued: deque[Any] = deque()
        self.uploads: deque[Any] = deque()
        self.downloads: deque[Future[None]] = deque()

    def __enter__(self) -> Link:
        return self

    def __exit__(self, *_: object) -> None:
        wait([download for download in self.downloads if not download.cancel()])

    def pace(self) -> None:
        if self.backend is not None:
            self._enqueue(self.queued, AHEAD)

    def copy(self, target: Tensor, source: Tensor) -> Future[None] | None:
        """A copy to the host is complete once its future is, or after `settle`."""
        down, up = target.is_cpu and not source.is_cpu, source.is_cpu and not target.is_cpu
        if not self.staged or not (down or up) or target.numel() == 0:
            target.copy_(source)
            return None
        for into, piece in _pieces(target, source):
            pinned = torch.empty(piece.shape, dtype=(piece if down else into).dtype, pin_memory=True)
            if up:
                into.copy_(pinned.copy_(piece), non_blocking=True)
                self._enqueue(self.uploads, IN_FLIGHT)
            else:
                pinned.copy_(piece, non_blocking=True)
                self.downloads.append(_landing.submit(_land, self._mark(), into, pinned))
                self.settle(IN_FLIGHT)
        return self.downloads[-1] if down else None

    def settle(self, leaving: int = 0) -> None:
        while len(self.downloads) > leaving:
            self.downloads.popleft().result()

    def _mark(self) -> Any:
        event = self.backend.Event()
        event.record(self.stream)
        return event

    def _enqueue(self, events: deque[Any], most: int) -> None:
        events.append(self._mark())
        if len(events) > most:
            events.popleft().synchronize()


def _land(arrival: Any, target: Tensor, pinned: Tensor) -> None:
    with torch.inference_mode():
        if not arrival.query():
            target.zero_()  # the wait is the time to fault its pages in
        arrival.synchronize()
        target.copy_(pinned)


def _pieces(target: Tensor, source: Tensor, axis: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    size = target.numel() * max(target.element_size(), source.element_size())
    if size <= PIECE:
        yield target, source
        return
    step = max(1, target.shape[axis] * PIECE // size)
    for into, piece in zip(target.split(step, axis), source.split(step, axis), strict=True):
        yield from _pieces(into, piece, axis + 1)
