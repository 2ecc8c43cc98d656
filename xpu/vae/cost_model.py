"""What a run of layers costs in memory and time, at one size of block."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..device.limits import Limits
from .geometry import Shape, Span
from .layers import Attention, GroupNorm, Layer, Layers
from .layers.base import Cost, total

MiB = 2**20
ALL = 2**30  # frames: the whole clip in one block

# An Arc B580's rates, per second: arithmetic, its memory, and PCIe 4.0 x8.
FLOPS, BYTES, TRANSFER_BYTES = 100e12, 450e9, 12e9
# Seconds to launch an operation, and for oneDNN to build a convolution of a new shape, once a process.
LAUNCH, BUILD = 15e-6, 35e-3
# The holes between a block's tensors, in units of the largest. A clip's are of more sizes, by their histories.
PICTURE_HOLES, CLIP_HOLES = 0.75, 1.1
# A larger block is no faster, and one operation on it would keep Cancel and Windows' GPU watchdog waiting.
LARGEST_BLOCK = 1100 * MiB


class Resources(NamedTuple):
    budget: int  # bytes on the device
    ram: int  # bytes for what rests in RAM
    itemsize: int
    limits: Limits
    thin: bool = False  # use strips and short blocks even where a whole picture would fit


class Setting(NamedTuple):
    """What all sweeps of a section share."""

    resources: Resources
    latent: Shape  # the network's smallest tensor; strips are cut at its rows
    workspace: int
    chunks: int


class Sweep(NamedTuple):
    layers: Layers
    x: Shape
    y: Shape
    rows: int  # of the output, in a strip
    frames: int  # in a block
    whole: bool  # one block is the whole input
    block_in: int  # elements
    block_out: int
    working: int  # bytes, at the block's peak
    spared: int  # bytes fewer, where the block is a view of a resting tensor
    held: int  # bytes, from block to block
    histories: int  # bytes, of all strips
    kernels: int  # bytes
    reads: int  # bytes of the input in one pass, with halos
    passes: int
    opening_norm: GroupNorm | None  # its statistics are those of the input, and need a pass of their own
    halo: int  # rows of the input above a strip
    blocks: int
    seconds: float
    costs: tuple[Cost, ...]
    builds: frozenset[Hashable]


class Placed:
    """A layer with its input. It remembers its costs, which a search asks for many times."""

    def __init__(self, layer: Layer, x: Shape) -> None:
        self.layer, self.x, self.y, self.rescales = layer, x, layer.shape(x), layer.rescales
        leaves = [leaf for leaf, _ in layer.leaves(x)]
        self.attention = next((leaf for leaf in leaves if isinstance(leaf, Attention)), None)
        self.norms = sum(isinstance(leaf, GroupNorm) for leaf in leaves)
        self.opening_norm = leaves[0] if leaves and isinstance(leaves[0], GroupNorm) else None
        self.halo = layer.rows(Span(0, 0))
        self._costs: dict[Hashable, tuple[Cost, int, int, int, int]] = {}

    def rows(self, wanted: Span) -> Span:
        if self.rescales:
            return self.layer.rows(wanted)
        return Span(wanted.start + self.halo.start, wanted.stop + self.halo.stop)

    def measure(self, rows: int, wanted: Span, frames: int) -> tuple[Cost, int, int, int, int]:
        """Also its histories and kernels in all, and the rows and frames of the block that it makes."""
        key = (rows, self.rescales and wanted, frames)
        if key not in self._costs:
            cost = self.layer.measure(self.x, rows, wanted, frames)
            made = (self.layer.window(self.x, rows, wanted), min(self.layer.frames(frames), self.y.frames))
            self._costs[key] = cost, total(cost.histories), total(cost.kernels), *made
        return self._costs[key]


def sweep(setting: Setting, placed: Sequence[Placed], strip: int, frames: int) -> Sweep | None:
    """None where it is not possible or too large. `strip` is in rows of the latent."""
    resources, latent, x, y = setting.resources, setting.latent, placed[0].x, placed[-1].y
    strips, itemsize = math.ceil(latent.rows / strip), resources.itemsize
    whole = strips == 1 and frames == ALL
    if not all(_allows(setting, step, strips, frames) for step in placed):
        return None
    needs = [Span(0, strip * y.rows // latent.rows)]
    for step in reversed(placed):
        needs.append(step.rows(needs[-1]))
    halo, rows = -needs[-1].start, min(needs.pop().length, x.rows)
    block_in, reads = x.part(frames, rows).size, strips * x.part(ALL, rows).size * itemsize

    later = norms = 0 if whole else sum(step.norms for step in placed)
    largest = history = kernels = waiting = flushed = blocks = made = 0
    costs, peaks, seconds = [], [], 0.0
    for step, wanted in zip(placed, reversed(needs), strict=True):
        cost, its_history, its_kernels, rows, made = step.measure(rows, wanted, frames)
        divisible = not step.attention and (strip > 1 or min(frames, step.x.frames) > 1)
        if divisible and cost.largest * itemsize > LARGEST_BLOCK:
            return None
        costs.append(cost)
        peaks.append(cost.peak * itemsize + (setting.workspace if step.attention else 0))
        largest, history, kernels = max(largest, cost.largest), history + its_history, kernels + its_kernels
        if made > frames and step.y.frames > step.x.frames:  # the result waits while its pieces go on
            waiting += step.y.part(made, rows).size
        elif made > frames:  # looking ahead: only the clip's last block grows, at one layer at a time
            flushed = max(flushed, step.y.part(made, rows).size)

        own = step.norms * (not whole)
        later -= own
        repeats = 1 + later + max(0, own - 1) / 2  # each later GroupNorm computes this layer once more
        steps = strips * math.ceil(step.x.frames / frames)
        work = cost.flops / FLOPS + cost.traffic * itemsize / BYTES
        seconds += repeats * (strips * max(1, step.x.frames / frames) * work + steps * cost.launches * LAUNCH)
        blocks = max(blocks, steps * (1 + later + own))

    block_out = y.part(made, rows).size
    peaks.append(2 * itemsize * block_out)
    peak = max(*peaks, 2 * itemsize * block_in)
    is_view = x.batch == x.frames == 1 and resources.limits.admits(x.size, itemsize)
    spared = is_view * (peak - max(peaks[0] - block_in * itemsize, *peaks[1:]))
    holes = CLIP_HOLES if max(x.frames, y.frames) > 1 else PICTURE_HOLES
    working = peak + int(holes * largest + waiting + flushed) * itemsize
    history *= itemsize * (frames != ALL or setting.chunks > 1)
    if working - spared + history > resources.budget or not resources.limits.admits(largest, itemsize):
        return None
    if setting.chunks > 1 and history > resources.limits.tensor_bytes:  # between chunks it is one tensor
        return None
    return Sweep(
        layers=tuple(step.layer for step in placed),
        x=x,
        y=y,
        rows=needs[0].length,
        frames=frames,
        whole=whole,
        block_in=block_in,
        block_out=block_out,
        working=working,
        spared=spared,
        held=history,
        histories=strips * history,
        kernels=kernels * itemsize,
        reads=reads,
        passes=1 + norms,
        opening_norm=None if whole else placed[0].opening_norm,
        halo=halo,
        blocks=blocks,
        seconds=seconds + 8 * LAUNCH + norms * strips * 14 * LAUNCH,
        costs=tuple(costs),
        builds=frozenset(build for cost in costs for build in cost.builds),
    )


def _allows(setting: Setting, step: Placed, strips: int, frames: int) -> bool:
    if step.attention:
        return strips == 1 and (frames == ALL or not step.attention.across_frames)
    if setting.resources.thin and step.x.pixels > setting.latent.pixels:
        return strips > 1 and min(frames, step.x.frames) <= 2
    return True
