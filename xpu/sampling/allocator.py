"""A model of torch's caching allocator, which tells what a series of tensors reserves from the card."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

MiB = 2**20


class Block(NamedTuple):
    size: int
    address: int
    large: bool


class CachingAllocator:
    """As in c10/xpu/XPUCachingAllocator.cpp: best fit in two pools, with blocks split and joined again."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit  # a cap, at which cached segments are given back
        self.free: dict[bool, list[Block]] = {False: [], True: []}
        self.segments: dict[int, int] = {}  # address: size
        self.allocated = self.reserved = self.peak = self.end = 0

    def allocate(self, size: int) -> Block:
        size = math.ceil(max(size, 1) / 512) * 512
        large = size > MiB
        pool = self.free[large]
        if (at := bisect.bisect_left(pool, (size,))) < len(pool):
            found, address, _ = pool.pop(at)
        else:
            found = 20 * MiB if large and size < 10 * MiB else math.ceil(size / (2 * MiB)) * 2 * MiB
            address = self.reserve(found)
        if found - size > (MiB if large else 0):
            bisect.insort(pool, Block(found - size, address + size, large))
            found = size
        self.allocated += found
        return Block(found, address, large)

    def reserve(self, size: int) -> int:
        """A new segment from the driver."""
        if self.reserved + size > self.limit:
            self.empty_cache()
        address, self.end = self.end, self.end + size + 512  # with a gap, as segments never join
        self.segments[address] = size
        self.reserved += size
        self.peak = max(self.peak, self.reserved)
        return address

    def release(self, block: Block) -> None:
        size, address, large = block
        self.allocated -= size
        pool, ends = self.free[large], (address, address + size)
        for other in [x for x in pool if x.address in ends or x.address + x.size in ends]:
            pool.remove(other)
            size, address = size + other.size, min(address, other.address)
        bisect.insort(pool, Block(size, address, large))

    def empty_cache(self) -> None:
        for pool in self.free.values():
            for block in [block for block in pool if self.segments.get(block.address) == block.size]:
                pool.remove(block)
                self.reserved -= self.segments.pop(block.address)


def reserved(trace: Sequence[int], scratch: int = 0, limit: float = math.inf) -> int:
    """The peak, from a cache that holds one segment of `scratch` bytes.

    An entry of the trace is a new tensor's size, or the complement of the place of the entry whose tensor is freed.
    """
    allocator, blocks = CachingAllocator(limit), {}
    if scratch:
        allocator.release(allocator.allocate(scratch))
    for place, entry in enumerate(trace):
        if entry >= 0:
            blocks[place] = allocator.allocate(entry)
        else:
            allocator.release(blocks.pop(~entry))
    return allocator.peak
