"""Keeps what torch reserves on the device within a job's room.

torch's allocator asks the driver for a new segment whenever no cached one is large enough, and gives segments back
only when the driver refuses. Some Arc drivers lose the device instead. So a stage's memory is laid out beforehand:
each resting tensor has a segment of its own, and all the rest is one cached segment, the arena, which the allocator
splits for the blocks and joins again. What outlasts a block takes its slot in the arena first.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..device import accelerator
from ..device.limits import Limits

Key = TypeVar("Key")

MiB = 2**20
# The allocator rounds large segments up to this.
SEGMENT = 2 * MiB
# For tensors of up to 1 MiB, which have segments of their own.
SMALL_TENSORS = 8 * MiB
# Room to spare goes to the arena, up to this many times the plan's peak.
AMPLE = 1.3
# While there is room for this many times the peak beside what is cached, the allocator is left alone.
ROOMY = 3


class Memory:
    def __init__(self, device: torch.device, peak: int, room: int, limits: Limits) -> None:
        self.device, self.backend, self.peak = device, accelerator.backend(device), peak
        self.size = max(peak, min(room - SMALL_TENSORS, int(AMPLE * peak)))
        self.largest = limits.tensor_bytes // SEGMENT * SEGMENT
        self.ceiling = room + (accelerator.held(device).allocated if self.backend else 0)
        self.resting: list[weakref.ref[Tensor]] = []
        self.layout: list[int] | None = None  # the resting tensors' segments when the arena was made

    def arrange(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype, *, lasting: bool = False) -> list[Tensor]:
        """New resting tensors, and an arena beside them. `lasting`: no stage starts yet, so none is needed."""
        alive = [tensor for ref in self.resting if (tensor := ref()) is not None]
        sizes = [tensor.nbytes for tensor in alive] + [math.prod(shape) * dtype.itemsize for shape in shapes]
        layout = sorted(math.ceil(size / SEGMENT) * SEGMENT for size in sizes)
        anew = layout != self.layout and self._is_tight()
        if anew:
            self.backend.empty_cache()
        tensors = [torch.empty(shape, dtype=dtype, device=self.device) for shape in shapes]
        self.resting = [weakref.ref(tensor) for tensor in alive + tensors]
        if anew and not lasting:
            self.layout = layout
            whole, rest = divmod(max(0, self.size - sum(layout)), self.largest)
            self.slots(dict(enumerate([self.largest] * whole + [rest])))  # freed at once, and so cached
        return tensors

    def slots(self, sizes: dict[Key, int]) -> dict[Key, Tensor]:
        """Raw memory of so many bytes each."""
        return {
            key: torch.empty(slot_words(size), dtype=torch.int32, device=self.device) for key, size in sizes.items()
        }

    def _is_tight(self) -> bool:
        if self.backend is None or self.layout is not None:
            return self.backend is not None
        return accelerator.held(self.device).reserved + ROOMY * self.peak > self.ceiling


def slot_words(size: int) -> int:
    """The int32s of a slot for `size` bytes, so that the next is aligned for vectorised kernels."""
    return math.ceil(size / 64) * 16
