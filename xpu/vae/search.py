"""Finds the cheapest cuts that fit, by dynamic programming over where a tensor rests whole."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .cost_model import ALL, BUILD, BYTES, FLOPS, TRANSFER_BYTES, MiB, Placed, Setting, Sweep, sweep
from .geometry import Shape, Span
from .layers import GroupNorm, Layers, Residual, base

# This many more bytes at the peak are worth as much as the stage's whole time.
MEMORY_PRICE = 48 * 2**30
# A process is taken to run so many jobs of one size, which share the kernels that the first builds.
JOBS = 2
# A clip's first chunk, its last and the others differ in their frames, and so in their shapes.
CHUNK_SIZES = 3
# A job that needs no more than this runs as one block, with no search.
SMALL_JOB = 2304 * MiB
# Per element of the job's own input or output, which is briefly in fp32 a few times over.
END_BYTES = 14
# Laying a kernel out channels-last is a strided copy: it takes as long as so many plain passes.
RELAYING = 10
FRAME_CHOICES = (16, 8, 4, 2, 1)


@dataclass(frozen=True)
class Stage:
    sweep: Sweep
    to_ram: bool
    in_place: bool  # the output takes the input's memory
    kernel_room: int  # bytes for keeping kernels from block to block
    peak: int
    ram: int
    seconds: float
    keeps_input: bool = False  # for the next stage, which `joins` the residual that this one opens
    joins: Residual | None = None


class _Rest(NamedTuple):
    """A cut: the tensor before layer `before` rests whole."""

    before: int
    in_ram: bool


class _Way(NamedTuple):
    price: float
    stages: tuple[Stage, ...]
    builds: frozenset[Hashable]


class _Halves(NamedTuple):
    """A residual cut before its inner GroupNorm, whose input then need not be computed twice."""

    first: Sweep
    second: Sweep
    residual: Residual


class Search:
    def __init__(self, layers: Layers, x: Shape, setting: Setting, ends: tuple[bool, bool], *, grows: bool) -> None:
        """`ends`: whether the layers read the job's input, and write its output. `grows`: with the clip's length."""
        self.layers, self.setting, self.ends, self.grows = layers, setting, ends, grows
        self.shapes = base.shapes(layers, x)
        self.placed = _placed(layers, x)
        self.best = {_Rest(0, True): _Way(0.0, (), frozenset())}
        self.bodies = {
            index: _placed(step.layer.body, step.x)
            for index, step in enumerate(self.placed)
            if step.norms and isinstance(step.layer, Residual) and not grows
        }

    def cheapest(self) -> tuple[Stage, ...] | None:
        first, last, rows = _Rest(0, True), _Rest(len(self.layers), True), self.setting.latent.rows
        whole = sweep(self.setting, self.placed, rows, ALL)
        if whole and (stage := self._stage(whole, first, last)) and stage.peak <= SMALL_JOB:
            return (stage,)
        choices = [ALL, *(frames for frames in FRAME_CHOICES if frames < max(shape.frames for shape in self.shapes))]
        small = self.setting.resources.budget / 8  # a block that leaves the resting tensors nearly all the room
        for stop, frames in itertools.product(range(1, last.before + 1), choices):
            stale = 0
            for strip in _strips(rows) if self._rests(stop) else ():
                ways = list(self._ways(stop, strip, frames))
                better = [self._offer(*way) for way in ways]
                stale += not any(better) and any(way[2][0].sweep.working < small for way in ways)
                if stale > 1:  # thinner strips only add halos and launches
                    break
        return self.best[last].stages if last in self.best else None

    def _offer(self, source: _Rest, target: _Rest, stages: tuple[Stage, ...]) -> bool:
        before = self.best[source]
        price = before.price + sum(stage.seconds * (1 + stage.peak / MEMORY_PRICE) for stage in stages)
        builds = before.builds.union(*(stage.sweep.builds for stage in stages))
        price += (len(builds) - len(before.builds)) * BUILD / JOBS * min(self.setting.chunks, CHUNK_SIZES)
        if better := target not in self.best or price < self.best[target].price:
            self.best[target] = _Way(price, before.stages + stages, builds)
        return better

    def _rests(self, index: int) -> list[_Rest]:
        """A video rests only at the latent's size and in RAM, so that no memory grows with its length."""
        if index in (0, len(self.layers)):
            return [_Rest(index, True)]
        if self.grows:
            return [_Rest(index, True)] if self.shapes[index].pixels <= self.setting.latent.pixels else []
        return [_Rest(index, False), _Rest(index, True)]

    def _ways(self, stop: int, strip: int, frames: int) -> Iterator[tuple[_Rest, _Rest, tuple[Stage, ...]]]:
        def ends(start: int) -> Iterator[tuple[_Rest, _Rest]]:
            return itertools.product([rest for rest in self._rests(start) if rest in self.best], self._rests(stop))

        to_beat = max(self.best[rest].price if rest in self.best else math.inf for rest in self._rests(stop))
        for start in filter(self._rests, range(stop - 1, -1, -1)):  # from the shortest on, until one is too large
            found = sweep(self.setting, self.placed[start:stop], strip, frames)
            if found is None or found.seconds > to_beat:
                break
            for source, target in ends(start):
                if stage := self._stage(found, source, target):
                    yield source, target, (stage,)
        if halves := self._halves(stop - 1, strip, frames):
            for (source, target), in_ram in itertools.product(ends(stop - 1), (False, True)):
                if stages := self._split(halves, source, _Rest(-1, in_ram), target):
                    yield source, target, stages

    def _halves(self, index: int, strip: int, frames: int) -> _Halves | None:
        body, layer = self.bodies.get(index, []), self.layers[index]
        cut = next((at for at, step in enumerate(body) if at and isinstance(step.layer, GroupNorm)), None)
        if cut is None or not isinstance(layer, Residual):
            return None
        first, second = (sweep(self.setting, half, strip, frames) for half in (body[:cut], body[cut:]))
        return _Halves(first, second, layer) if first and second and not first.whole else None

    def _split(self, halves: _Halves, source: _Rest, middle: _Rest, target: _Rest) -> tuple[Stage, ...] | None:
        (first, second, residual), itemsize = halves, self.setting.resources.itemsize
        shortcut = base.measure(residual.shortcut, first.x, second.rows + 2, Span(0, second.rows), second.frames)
        joining = (second.block_out + 2 * max(first.block_in, second.block_out) + shortcut.peak) * itemsize
        skip = first.x.size * itemsize
        seconds = (
            second.seconds
            + 3 * skip / BYTES
            + shortcut.flops * second.y.rows / second.rows / FLOPS
            + source.in_ram * skip / TRANSFER_BYTES
        )
        second = second._replace(working=max(second.working, joining), spared=0, seconds=seconds)
        opening = self._stage(first, source, middle)
        closing = opening and self._stage(second, middle, target, skip, source.in_ram)
        if opening is None or closing is None:
            return None
        return replace(opening, keeps_input=True), replace(closing, joins=residual)

    def _stage(
        self, sweep: Sweep, source: _Rest, target: _Rest, skip: int = 0, skip_in_ram: bool = False
    ) -> Stage | None:
        """`skip` is the bytes of a residual's input that rests meanwhile."""
        resources = self.setting.resources
        given, result = sweep.x.size * resources.itemsize, sweep.y.size * resources.itemsize
        opens, closes = self.ends[0] and source.before == 0, self.ends[1] and target.before == len(self.layers)
        in_place = (
            (sweep.x, source.in_ram, sweep.frames) == (sweep.y, target.in_ram, ALL)
            and sweep.halo < sweep.rows
            and source.before != 0
            and target.before not in (-1, len(self.layers))
        )
        fresh, tail = (0, given * sweep.halo // sweep.x.rows) if in_place else (result, 0)
        ram = given * (source.in_ram and not opens) + fresh * (target.in_ram and not closes) + skip * skip_in_ram
        resting = given * (not source.in_ram) + fresh * (not target.in_ram) + skip * (not skip_in_ram)
        ends = END_BYTES * max(opens * sweep.block_in, closes * sweep.block_out)
        peak = resting + tail + sweep.working - sweep.spared * (not source.in_ram) + sweep.held + ends
        if peak > resources.budget or ram > resources.ram:
            return None
        kept = min(sweep.kernels, resources.budget - peak) if sweep.blocks > 1 else 0
        seconds = sweep.seconds + RELAYING * (kept + sweep.blocks * (sweep.kernels - kept)) / BYTES
        passes = sweep.passes - (sweep.opening_norm is not None and source.before != 0)
        seconds += source.in_ram * passes * sweep.reads / TRANSFER_BYTES
        seconds += result / TRANSFER_BYTES if target.in_ram else 2 * result / BYTES
        return Stage(sweep, target.in_ram, in_place, kept, peak + kept, ram, seconds)


@functools.lru_cache(maxsize=64)
def _placed(layers: Layers, x: Shape) -> list[Placed]:
    return [Placed(*pair) for pair in zip(layers, base.shapes(layers, x), strict=False)]


def _strips(rows: int) -> list[int]:
    """Heights in latent rows that share the picture evenly, tallest first."""
    counts = {round(1.2**step) for step in range(int(math.log(rows, 1.2)) + 1)} | {rows}
    return sorted({math.ceil(rows / count) for count in counts}, reverse=True)
