"""Fits a network to a memory budget.

A plan cuts the layers into stages. A stage reads one resting tensor and writes the next, a strip of rows at a time,
each strip through all of time. Cutting costs memory, and not cutting costs arithmetic: wider halos, and a further
sweep for each GroupNorm inside the stage. The planner takes the cheapest cuts that fit, by dynamic programming.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..runtime.limits import Limits
from .geometry import Shape, Span
from .layers import Attention, GroupNorm, Layers, Noise, Residual, base
from .layers.base import Cost
from .network import Network, Section

MiB = 2**20
ALL = 2**30  # frames: the whole clip in one block

# A GPU's rates. Only their ratios matter.
FLOPS, BYTES, LINK_BYTES, LAUNCH = 600e12, 2.4e12, 25e9, 12e-6
# This many more bytes at the peak are worth as much as the stage's whole time.
MEMORY_PRICE = 40 * 2**30
# A larger block is no faster, and one operation on it would keep Cancel and Windows' GPU watchdog waiting.
LARGEST_BLOCK = 1100 * MiB
# A job that needs no more than this runs as one block, with no search. Small items of a batch share a block.
SMALL_JOB, SMALL_BATCH = 1536 * MiB, 768 * MiB
# Per element of the job's own input or output, which is briefly in fp32 a few times over.
END_BYTES = 14
FRAME_CHOICES = (ALL, 16, 8, 4, 2, 1)
QUERIES = 4096  # attention gains nothing from more at a time


class Room(NamedTuple):
    budget: int  # bytes on the device
    host: int  # bytes for what rests in host memory
    itemsize: int
    limits: Limits
    thin: bool = False  # use strips and short blocks even where a whole picture would fit


@dataclass(frozen=True)
class Stage:
    layers: Layers
    rows: int  # of the output, in a strip
    frames: int  # in a block
    whole: bool  # one block is the whole input
    to_host: bool
    holds_kernels: bool
    seconds: float
    peak: int
    host: int
    keeps_input: bool = False  # for the next stage, which `joins` the residual that this one opens
    joins: Residual | None = None


@dataclass(frozen=True)
class Route:
    """The stages of one section."""

    section: Section
    stages: tuple[Stage, ...]
    parks: bool = False  # between chunks, the histories rest in host memory
    peak: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Plan:
    network: Network
    routes: tuple[Route, ...]
    batch: int  # items in a block
    workspace: int
    peak: int

    @property
    def seconds(self) -> float:
        """For comparing plans only."""
        return sum(route.seconds for route in self.routes) / self.batch

    @property
    def stages(self) -> list[Stage]:
        return [stage for route in self.routes for stage in route.stages]


@functools.lru_cache(maxsize=64)
def plan(network: Network, x: Shape, room: Room) -> Plan | None:
    """None where nothing fits."""
    one = _plan(network, x._replace(batch=1), room)
    if one is None or not all(stage.whole for stage in one.stages):
        return one
    together = min(x.batch, min(room.budget, SMALL_BATCH) // one.peak)
    return (_plan(network, x._replace(batch=together), room) if together > 1 else None) or one


def least_budget(network: Network, x: Shape, room: Room) -> int | None:
    """To within a tenth; None where the host's memory or the device's caps are what stands in the way."""
    low, high = max(room.budget, 1), 2**40
    x = x._replace(batch=1)
    if _plan(network, x, room._replace(budget=high)) is None:
        return None
    while high > 1.1 * low:
        middle = min(4 * low, int(math.sqrt(low * high)) + 1)
        low, high = (low, middle) if _plan(network, x, room._replace(budget=middle)) else (middle, high)
    return high


def _plan(network: Network, x: Shape, room: Room) -> Plan | None:
    leaves = list(base.leaves(network.layers, x))
    vectors = sum(48 * x.batch * given.channels for _, given in leaves)
    noise = sum(given.rows * given.columns * room.itemsize for layer, given in leaves if isinstance(layer, Noise))
    reserved = vectors + noise
    workspace = max(
        (_workspace(layer, given, room) for layer, given in leaves if isinstance(layer, Attention)), default=0
    )
    latent = min(base.shapes(network.layers, x), key=lambda shape: shape.pixels)
    routes = []
    for section in network.sections:
        ends = (section is network.sections[0], section is network.sections[-1])
        route = _Search(section, x, latent, ends, room._replace(budget=room.budget - reserved), workspace).route()
        if route is None:
            return None
        routes.append(route)
        x = base.shapes(section.layers, x)[-1]
    return Plan(network, tuple(routes), x.batch, workspace, reserved + max(route.peak for route in routes))


def _workspace(layer: Attention, x: Shape, room: Room) -> int:
    """At least one query's worth, in fp32."""
    per_query = layer.tokens(x) + 4 * x.channels
    wanted = min(QUERIES, x.pixels) * per_query * room.itemsize
    return max(32 * per_query, min(wanted, room.budget // 4, 1024 * MiB))


class _Rest(NamedTuple):
    """A cut: the tensor before layer `index` rests whole."""

    index: int
    on_host: bool


class _Way(NamedTuple):
    price: float
    stages: tuple[Stage, ...]


class _Sweep(NamedTuple):
    """A run of layers at one size of block."""

    layers: Layers
    x: Shape
    y: Shape
    rows: int
    frames: int
    whole: bool
    working: int  # bytes
    kernels: int  # bytes
    seconds: float
    uploads: float  # bytes, if the input rests on the host
    blocks: int


class _Search:
    def __init__(
        self, section: Section, x: Shape, latent: Shape, ends: tuple[bool, bool], room: Room, workspace: int
    ) -> None:
        self.section, self.layers, self.latent, self.ends = section, section.layers, latent, ends
        self.room, self.workspace = room, workspace
        self.chunks = math.ceil(x.frames / section.chunk) if section.chunk else 1
        # Upsampling spares the clip's first frame, so one more frame bounds the later chunks.
        self.shapes = base.shapes(self.layers, x.part(section.chunk + 1, x.rows) if section.chunk else x)
        self.grows = x.frames > 1 and not section.chunk
        self.inner = [[leaf for leaf, _ in layer.leaves(x)] for layer, x in zip(self.layers, self.shapes, strict=False)]
        self.measure = functools.cache(lambda index, *block: self.layers[index].measure(self.shapes[index], *block))

    def route(self) -> Route | None:
        """Between chunks, all histories stay on the device, or else all rest on the host."""
        histories = 0
        if self.chunks > 1:
            cost = base.measure(self.layers, self.shapes[0], Span(0, self.shapes[-1].rows), ALL)
            histories = int(1.1 * cost.history) * self.room.itemsize
        routes, room = [], self.room
        for parks in (False, True) if histories else (False,):
            on_device, on_host = (0, histories) if parks else (histories, 0)
            self.room = room._replace(budget=room.budget - on_device, host=room.host - on_host)
            self.parks = parks
            if self.room.budget > 0 and self.room.host >= 0 and (stages := self._cheapest()):
                seconds = self.chunks * (sum(stage.seconds for stage in stages) + 2 * on_host / LINK_BYTES)
                peak = on_device + max(stage.peak for stage in stages)
                routes.append(Route(self.section, stages, parks, peak, seconds))
        return min(routes, key=lambda route: route.seconds, default=None)

    def _cheapest(self) -> tuple[Stage, ...] | None:
        end = len(self.layers)
        for start, sweep in self._sweeps(end, self.latent.rows, ALL):
            stage = self._stage(sweep, _Rest(0, True), _Rest(end, True)) if start == 0 else None
            if stage and stage.peak <= SMALL_JOB:
                return (stage,)
        best = {_Rest(0, True): _Way(0.0, ())}
        for stop in range(1, end + 1):
            if not (targets := self._rests(stop)):
                continue
            for frames in FRAME_CHOICES if self.shapes[stop].frames > 1 or self.shapes[0].frames > 1 else (ALL,):
                stale = 0
                for strip in _strips(self.latent.rows):
                    outcomes = [self._offer(best, *way) for way in self._ways(best, targets, strip, frames)]
                    stale += bool(outcomes) and not any(outcomes)
                    if stale > 1:  # thinner strips only add halos and launches
                        break
        way = best.get(_Rest(end, True))
        return way.stages if way else None

    @staticmethod
    def _offer(best: dict[_Rest, _Way], source: _Rest, target: _Rest, stages: tuple[Stage, ...]) -> bool:
        before = best[source]
        price = before.price + sum(stage.seconds * (1 + stage.peak / MEMORY_PRICE) for stage in stages)
        if better := target not in best or price < best[target].price:
            best[target] = _Way(price, before.stages + stages)
        return better

    def _rests(self, index: int) -> list[_Rest]:
        """A video rests only at the latent's size and on the host, so that no memory grows with its length."""
        if index in (0, len(self.layers)):
            return [_Rest(index, True)]
        if self.grows:
            return [_Rest(index, True)] if self.shapes[index].pixels <= self.latent.pixels else []
        return [_Rest(index, False), _Rest(index, True)]

    def _ways(
        self, best: dict[_Rest, _Way], targets: list[_Rest], strip: int, frames: int
    ) -> Iterator[tuple[_Rest, _Rest, tuple[Stage, ...]]]:
        stop = targets[0].index

        def ends(start: int) -> Iterator[tuple[_Rest, _Rest]]:
            return itertools.product([rest for rest in self._rests(start) if rest in best], targets)

        for start, sweep in self._sweeps(stop, strip, frames):
            for source, target in ends(start):
                if stage := self._stage(sweep, source, target):
                    yield source, target, (stage,)
        if halves := self._halves(stop - 1, strip, frames):
            for (source, target), on_host in itertools.product(ends(stop - 1), (False, True)):
                if stages := self._split(halves, source, on_host, target):
                    yield source, target, stages

    def _sweeps(self, stop: int, strip: int, frames: int) -> Iterator[tuple[int, _Sweep]]:
        """The stages that end at `stop`, from the shortest on, until one is too large."""
        tally = _Tally(self, self.shapes[stop], strip, frames)
        for start in range(stop - 1, -1, -1):
            x = self.shapes[start]
            if not tally.prepend(self.layers[start], self.inner[start], x, functools.partial(self.measure, start)):
                return
            if self._rests(start):
                yield start, tally.sweep(self.layers[start:stop], x)

    def _halves(self, index: int, strip: int, frames: int) -> tuple[_Sweep, _Sweep, Residual] | None:
        """A residual cut before its inner GroupNorm, whose input then need not be computed twice."""
        layer, x = self.layers[index], self.shapes[index]
        if self.grows or not isinstance(layer, Residual):
            return None
        cut = next((at for at, step in enumerate(layer.body) if at and isinstance(step, GroupNorm)), None)
        if cut is None:
            return None
        sweeps = []
        for layers in (layer.body[:cut], layer.body[cut:]):
            sizes = base.shapes(layers, x)
            tally = _Tally(self, sizes[-1], strip, frames)
            for step, given in reversed(list(zip(layers, sizes, strict=False))):
                if not tally.prepend(step, [step], given, functools.partial(step.measure, given)):
                    return None
            sweeps.append(tally.sweep(layers, x))
            x = sizes[-1]
        return None if sweeps[0].whole else (sweeps[0], sweeps[1], layer)

    def _split(
        self, halves: tuple[_Sweep, _Sweep, Residual], source: _Rest, on_host: bool, target: _Rest
    ) -> tuple[Stage, ...] | None:
        first, second, residual = halves
        middle = _Rest(-1, on_host)
        shortcut = base.measure(residual.shortcut, first.x, Span(0, second.rows), second.frames)
        skip, result = (shape.part(second.frames, second.rows).size for shape in (first.x, second.y))
        joining = (result + max(2 * skip, shortcut.peak)) * self.room.itemsize
        kept = first.x.size * self.room.itemsize
        second = second._replace(
            working=max(second.working, joining),
            seconds=second.seconds + 3 * kept / BYTES + source.on_host * kept / LINK_BYTES,
        )
        opening, closing = (
            self._stage(first, source, middle),
            self._stage(second, middle, target, (kept, source.on_host)),
        )
        if opening is None or closing is None:
            return None
        return replace(opening, keeps_input=True), replace(closing, joins=residual)

    def _stage(self, sweep: _Sweep, source: _Rest, target: _Rest, skip: tuple[int, bool] = (0, False)) -> Stage | None:
        """`skip` is the size of a residual's input that rests too, and whether it is on the host."""
        room = self.room
        given, result = sweep.x.size * room.itemsize, sweep.y.size * room.itemsize
        opens, closes = self.ends[0] and source.index == 0, self.ends[1] and target.index == len(self.layers)
        host = given * (source.on_host and not opens) + result * (target.on_host and not closes) + skip[0] * skip[1]
        resting = 0 if sweep.whole else given * (not source.on_host) + result * (not target.on_host)
        if skip[0] and not source.on_host and not target.on_host:  # cut in the same strips, one replaces the other
            resting = min(resting, max(given, result) + 2 * given * sweep.rows // sweep.y.rows)
        first = sweep.x.part(sweep.frames, base.needs(sweep.layers, Span(0, sweep.rows))[0].length).size if opens else 0
        last = sweep.y.part(sweep.layers[-1].frames(sweep.frames), sweep.rows).size if closes else 0
        peak = resting + skip[0] * (not skip[1]) + sweep.working + END_BYTES * max(first, last)
        if peak > room.budget or host > room.host:
            return None
        holds = sweep.blocks > 1 and peak + sweep.kernels <= room.budget
        seconds = sweep.seconds + (1 if holds else sweep.blocks) * 6 * sweep.kernels / BYTES
        seconds += (source.on_host * sweep.uploads + target.on_host * result) / LINK_BYTES
        peak += holds * sweep.kernels
        return Stage(sweep.layers, sweep.rows, sweep.frames, sweep.whole, target.on_host, holds, seconds, peak, host)


def _strips(rows: int) -> list[int]:
    """Heights in latent rows that share the picture evenly, tallest first."""
    counts = {round(1.25**step) for step in range(int(math.log(rows, 1.25)) + 1)} | {rows}
    return sorted({math.ceil(rows / count) for count in counts}, reverse=True)


class _Tally:
    """Adds up a stage from its last layer backwards, as the halo widens."""

    def __init__(self, search: _Search, y: Shape, strip: int, frames: int) -> None:
        self.search, self.y, self.frames = search, y, frames
        self.strips = math.ceil(search.latent.rows / strip)
        self.rows = strip * y.rows // search.latent.rows
        self.whole = self.strips == 1 and frames == ALL
        self.wanted = Span(0, self.rows)
        self.output = y
        self.peak = self.history = self.kernels = self.flushed = self.norms = self.blocks = 0
        self.seconds = 0.0

    def prepend(self, layer: base.Layer, inner: list[base.Layer], x: Shape, measure: functools.partial[Cost]) -> bool:
        """False where the stage cannot take this layer."""
        room, frames = self.search.room, self.frames
        attention = next((leaf for leaf in inner if isinstance(leaf, Attention)), None)
        if attention and (self.strips > 1 or (attention.across_frames and x.frames > 1 and frames != ALL)):
            return False
        norms = 0 if self.whole else sum(isinstance(leaf, GroupNorm) for leaf in inner)
        if self.search.chunks > 1 and self.strips > 1 and (self.norms or norms > 1):
            return False  # a strip's history has the rows of its last sweep, which an earlier sweep could not use
        splits = not attention and x.pixels > self.search.latent.pixels
        if room.thin and splits and (self.strips == 1 or min(frames, x.frames) > 2):
            return False
        cost = measure(self.wanted, frames)
        divisible = not attention and (self.strips < self.search.latent.rows or min(frames, x.frames) > 1)
        if not room.limits.admits(cost.largest, room.itemsize):
            return False
        if divisible and cost.largest * room.itemsize > LARGEST_BLOCK:
            return False
        self.peak = max(self.peak, cost.peak * room.itemsize + (self.search.workspace if attention else 0))
        self.kernels += cost.kernels * room.itemsize
        if frames != ALL or self.search.chunks > 1:
            self.history += cost.history * room.itemsize
        if (made := min(layer.frames(frames), self.output.frames)) > frames:  # it waits while its pieces go on
            waiting = self.output.part(made, self.wanted.length + 2).size * room.itemsize
            if self.output.frames > x.frames:
                self.history += waiting
            else:  # looking ahead: only the clip's last block grows, at one layer at a time
                self.flushed = max(self.flushed, waiting)

        sweeps = 1 + self.norms + max(0, norms - 1) / 2
        blocks = self.strips * math.ceil(x.frames / frames)
        share = self.strips * x.frames / min(frames, x.frames)
        work = cost.flops / FLOPS + cost.traffic * room.itemsize / BYTES
        self.seconds += sweeps * (share * work + blocks * cost.launches * LAUNCH)
        self.norms += norms
        self.blocks = max(self.blocks, blocks * (1 + self.norms))
        self.wanted, self.output = layer.rows(self.wanted), x
        return self.peak + self.history <= room.budget

    def sweep(self, layers: Layers, x: Shape) -> _Sweep:
        itemsize = self.search.room.itemsize
        reads = (1 + self.norms) * self.strips * x.part(ALL, self.wanted.length).size * itemsize
        blocks = (x.part(self.frames, self.wanted.length), self.y.part(layers[-1].frames(self.frames), self.rows + 1))
        working = max(self.peak, 2 * itemsize * max(block.size for block in blocks)) + self.history + self.flushed
        seconds = self.seconds + 8 * LAUNCH + (0 if self.whole else 2 * reads / BYTES)
        return _Sweep(
            layers, x, self.y, self.rows, self.frames, self.whole, working, self.kernels, seconds, reads, self.blocks
        )
