"""What a run of layers costs in memory and time, at one size of block."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..device.limits import Limits
from .geometry import Shape, Span
from .layers import Attention, GroupNorm, Layer, Layers
from .layers.base import Cost

MiB = 2**20
ALL = 2**30  # frames: the whole clip in one block

# A GPU's rates, per second, and the seconds to launch an operation. Only their ratios matter.
FLOPS, BYTES, TRANSFER_BYTES, LAUNCH = 650e12, 3e12, 20e9, 15e-6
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
    held: int  # bytes, from block to block
    histories: int  # bytes, of all strips
    kernels: int  # bytes
    reads: int  # bytes of the input, with halos and repeats
    blocks: int
    seconds: float


class Tally:
    """Adds up a sweep from its last layer backwards, as the halo widens."""

    def __init__(self, setting: Setting, y: Shape, strip: int, frames: int) -> None:
        """`strip` is in rows of the latent."""
        self.setting, self.y, self.frames = setting, y, frames
        self.strips = math.ceil(setting.latent.rows / strip)
        self.rows = strip * y.rows // setting.latent.rows
        self.whole = self.strips == 1 and frames == ALL
        self.wanted, self.x = Span(0, self.rows), y
        self.peak = self.history = self.waiting = self.kernels = self.flushed = self.norms = self.blocks = 0
        self.seconds = 0.0

    def prepend(self, layer: Layer, leaves: Sequence[Layer], x: Shape, measure: Callable[[Span, int], Cost]) -> bool:
        """False where the sweep cannot take this layer, and so no earlier one."""
        resources, frames = self.setting.resources, self.frames
        attention = next((leaf for leaf in leaves if isinstance(leaf, Attention)), None)
        norms = 0 if self.whole else sum(isinstance(leaf, GroupNorm) for leaf in leaves)
        if not self._allows(x, attention, norms):
            return False
        cost = measure(self.wanted, frames)
        divisible = not attention and (self.strips < self.setting.latent.rows or min(frames, x.frames) > 1)
        if divisible and cost.largest * resources.itemsize > LARGEST_BLOCK:
            return False

        self.peak = max(self.peak, cost.peak * resources.itemsize + (self.setting.workspace if attention else 0))
        self.kernels += cost.kernels * resources.itemsize
        if frames != ALL or self.setting.chunks > 1:
            self.history += cost.history * resources.itemsize
        if (made := min(layer.frames(frames), self.x.frames)) > frames:  # the result waits while its pieces go on
            waiting = self.x.part(made, self.wanted.length + 2).size * resources.itemsize
            if self.x.frames > x.frames:
                self.waiting += waiting
            else:  # looking ahead: only the clip's last block grows, at one layer at a time
                self.flushed = max(self.flushed, waiting)

        repeats = 1 + self.norms + max(0, norms - 1) / 2  # each later GroupNorm computes this layer once more
        blocks = self.strips * math.ceil(x.frames / frames)
        work = cost.flops / FLOPS + cost.traffic * resources.itemsize / BYTES
        share = self.strips * x.frames / min(frames, x.frames)
        self.seconds += repeats * (share * work + blocks * cost.launches * LAUNCH)
        self.norms += norms
        self.blocks = max(self.blocks, blocks * (1 + self.norms))
        self.wanted, self.x = layer.rows(self.wanted), x
        return (
            resources.limits.admits(cost.largest, resources.itemsize)
            and self.peak + self.history + self.waiting <= resources.budget
        )

    def _allows(self, x: Shape, attention: Attention | None, norms: int) -> bool:
        if attention:
            return self.strips == 1 and (self.frames == ALL or not attention.across_frames)
        if self.setting.chunks > 1 and self.strips > 1 and (self.norms or norms > 1):
            return False  # a strip's history has the rows of its last sweep, which an earlier sweep could not use
        if self.setting.resources.thin and x.pixels > self.setting.latent.pixels:
            return self.strips > 1 and min(self.frames, x.frames) <= 2
        return True

    def sweep(self, layers: Layers) -> Sweep:
        itemsize, x = self.setting.resources.itemsize, self.x
        reads = (1 + self.norms) * self.strips * x.part(ALL, self.wanted.length).size * itemsize
        ends = (
            x.part(self.frames, self.wanted.length).size,
            self.y.part(layers[-1].frames(self.frames), self.rows + 1).size,
        )
        held = self.history + self.waiting + self.flushed
        memory = (max(self.peak, 2 * itemsize * max(ends)), held, self.strips * self.history, self.kernels)
        seconds = self.seconds + 8 * LAUNCH + (0 if self.whole else 2 * reads / BYTES)
        size = (self.rows, self.frames, self.whole)
        return Sweep(layers, x, self.y, *size, *ends, *memory, reads, self.blocks, seconds)
