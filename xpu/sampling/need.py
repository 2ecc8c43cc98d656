"""What one call takes of the card, beyond its inputs and the weights that rest there."""

from __future__ import annotations

from collections.abc import Sequence

from . import allocator

# Past this a step is long, and laying out torch's cache for each call costs nothing beside it.
LARGE = 2 * 2**30
SCRATCH_SHARES = (8, 11, 16, 22, 32, 45, 64)


class Need:
    """In bytes. `reserved` counts fragmentation, and may be twice `allocated`.

    A small tensor that finds no small block splits a large one, and the next large tensor then takes a new segment.
    So a large call starts with a `scratch` segment in the cache, of the size that a replay finds best.
    """

    def __init__(self, trace: Sequence[int], allocated: int) -> None:
        self.trace, self.allocated, self.largest = tuple(trace), allocated, max(trace, default=0)
        self.scratch, self.reserved = 0, allocator.reserved(self.trace)
        if self.reserved > LARGE:
            peaks = {allocated // share: allocator.reserved(self.trace, allocated // share) for share in SCRATCH_SHARES}
            self.scratch, self.reserved = next(pair for pair in peaks.items() if pair[1] <= 1.01 * min(peaks.values()))

    def fits_under_cap(self, cap: float) -> bool:
        """At its cap, torch gives back the segments that are wholly free, and so may manage with less."""
        return allocator.reserved(self.trace, self.scratch, cap) <= cap
