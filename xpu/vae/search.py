"""Finds the cheapest cuts that fit, by dynamic programming over where a tensor rests whole."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .cost_model import ALL, BYTES, TRANSFER_BYTES, MiB, Setting, Sweep, Tally
from .geometry import Shape, Span
from .layers import GroupNorm, Layers, Residual, base

# This many more bytes at the peak are worth as much as the stage's whole time.
MEMORY_PRICE = 16 * 2**30
# A job that needs no more than this runs as one block, with no search.
SMALL_JOB = 1536 * MiB
# Per element of the job's own input or output, which is briefly in fp32 a few times over.
END_BYTES = 14
FRAME_CHOICES = (ALL, 16, 8, 4, 2, 1)


@dataclass(frozen=True)
class Stage:
    layers: Layers
    height: int  # of the output
    rows: int  # of the output, in a strip
    frames: int  # in a block
    whole: bool  # one block is the whole input
    to_ram: bool
    kernel_room: int  # bytes for keeping kernels from block to block
    histories: int  # bytes, of all strips
    peak: int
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
        pairs = list(zip(layers, self.shapes, strict=False))
        self.leaves = [[leaf for leaf, _ in layer.leaves(given)] for layer, given in pairs]
        self.measures = [functools.cache(functools.partial(layer.measure, given)) for layer, given in pairs]
        self.best = {_Rest(0, True): _Way(0.0, ())}

    def cheapest(self) -> tuple[Stage, ...] | None:
        first, last, rows = _Rest(0, True), _Rest(len(self.layers), True), self.setting.latent.rows
        for start, sweep in self._sweeps(last.before, rows, ALL):
            if start == 0 and (stage := self._stage(sweep, first, last)) and stage.peak <= SMALL_JOB:
                return (stage,)
        choices = FRAME_CHOICES if max(shape.frames for shape in self.shapes) > 1 else (ALL,)
        for stop, frames in itertools.product(range(1, last.before + 1), choices):
            stale = 0
            for strip in _strips(rows) if self._rests(stop) else ():
                outcomes = [self._offer(*way) for way in self._ways(stop, strip, frames)]
                stale += bool(outcomes) and not any(outcomes)
                if stale > 1:  # thinner strips only add halos and launches
                    break
        return self.best[last].stages if last in self.best else None

    def _offer(self, source: _Rest, target: _Rest, stages: tuple[Stage, ...]) -> bool:
        before = self.best[source]
        price = before.price + sum(stage.seconds * (1 + stage.peak / MEMORY_PRICE) for stage in stages)
        if better := target not in self.best or price < self.best[target].price:
            self.best[target] = _Way(price, before.stages + stages)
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

        for start, sweep in self._sweeps(stop, strip, frames):
            for source, target in ends(start):
                if stage := self._stage(sweep, source, target):
                    yield source, target, (stage,)
        if halves := self._halves(stop - 1, strip, frames):
            for (source, target), in_ram in itertools.product(ends(stop - 1), (False, True)):
                if stages := self._split(halves, source, _Rest(-1, in_ram), target):
                    yield source, target, stages

    def _sweeps(self, stop: int, strip: int, frames: int) -> Iterator[tuple[int, Sweep]]:
        """The sweeps that end at `stop`, from the shortest on, until one is too large."""
        tally = Tally(self.setting, self.shapes[stop], strip, frames)
        for start in range(stop - 1, -1, -1):
            if not tally.prepend(self.layers[start], self.leaves[start], self.shapes[start], self.measures[start]):
                return
            if self._rests(start):
                yield start, tally.sweep(self.layers[start:stop])

    def _halves(self, index: int, strip: int, frames: int) -> _Halves | None:
        layer, x = self.layers[index], self.shapes[index]
        if self.grows or not isinstance(layer, Residual):
            return None
        cut = next((at for at, step in enumerate(layer.body) if at and isinstance(step, GroupNorm)), None)
        sweeps = []
        for layers in (layer.body[:cut], layer.body[cut:]) if cut else ():
            *inputs, x = base.shapes(layers, x)
            tally = Tally(self.setting, x, strip, frames)
            for step, given in zip(layers[::-1], inputs[::-1], strict=True):
                if tally.whole or not tally.prepend(step, [step], given, functools.partial(step.measure, given)):
                    return None
            sweeps.append(tally.sweep(layers))
        return _Halves(sweeps[0], sweeps[1], layer) if sweeps else None

    def _split(self, halves: _Halves, source: _Rest, middle: _Rest, target: _Rest) -> tuple[Stage, ...] | None:
        (first, second, residual), itemsize = halves, self.setting.resources.itemsize
        shortcut = base.measure(residual.shortcut, first.x, Span(0, second.rows), second.frames)
        joining = (second.block_out + max(2 * first.block_in, shortcut.peak)) * itemsize
        skip = first.x.size * itemsize
        seconds = second.seconds + 3 * skip / BYTES + source.in_ram * skip / TRANSFER_BYTES
        second = second._replace(working=max(second.working, joining), seconds=seconds)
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
        ram = given * (source.in_ram and not opens) + result * (target.in_ram and not closes) + skip * skip_in_ram
        resting = 0 if sweep.whole else given * (not source.in_ram) + result * (not target.in_ram)
        if skip and not source.in_ram and not target.in_ram:  # cut in the same strips, one replaces the other
            resting = min(resting, max(given, result) + 2 * given * sweep.rows // sweep.y.rows)
        ends = END_BYTES * max(opens * sweep.block_in, closes * sweep.block_out)
        peak = resting + skip * (not skip_in_ram) + sweep.working + sweep.held + ends
        if peak > resources.budget or ram > resources.ram:
            return None
        kept = min(sweep.kernels, resources.budget - peak) if sweep.blocks > 1 else 0
        seconds = sweep.seconds + 6 * (kept + sweep.blocks * (sweep.kernels - kept)) / BYTES
        seconds += (source.in_ram * sweep.reads + target.in_ram * result) / TRANSFER_BYTES
        size = (sweep.y.rows, sweep.rows, sweep.frames, sweep.whole)
        return Stage(sweep.layers, *size, target.in_ram, kept, sweep.histories, peak + kept, seconds)


def _strips(rows: int) -> list[int]:
    """Heights in latent rows that share the picture evenly, tallest first."""
    counts = {round(1.2**step) for step in range(int(math.log(rows, 1.2)) + 1)} | {rows}
    return sorted({math.ceil(rows / count) for count in counts}, reverse=True)
