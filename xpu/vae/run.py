"""Runs a plan."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..device.limits import Limits
from .activations import Histories, Store
from .cost_model import ALL
from .geometry import Block, Shape, Span, spans
from .layers import GroupNorm, InFloat32, Layer, Layers, Residual, base
from .layers.base import Context, Sizes
from .memory import Memory, slot_words
from .plan import Plan, Route, Stage
from .transfer import Transfer
from .weights import Weights

Sink = Callable[[Block], None]


@dataclass
class Job:
    """`begin` and `finish` work pixel by pixel, on blocks of the input and of the output."""

    weights: Weights
    begin: Callable[[Tensor], Tensor] = lambda block: block
    finish: Callable[[Tensor], Tensor] = lambda block: block
    watch: Callable[[float], None] = lambda done: None  # gets the share done or less, and raises to cancel
    room: int = 0  # bytes that torch may reserve for it, where that is more than the plan's peak


@torch.inference_mode()
def run(plan: Plan, job: Job, source: Tensor, result: Tensor) -> bool:
    """Fills `result`, and tells whether it is finite. Both tensors have `Shape`'s axes."""
    transfer, network = Transfer(job.weights.device), plan.network
    given = _with_noise(source, network.input_noise, job.weights, transfer) if network.input_noise else source
    runner = _Runner(plan, job, transfer, Shape(*source.shape))
    for items, results in zip(given.split(plan.batch), result.split(plan.batch), strict=True):
        runner.run(items, results)
    total = torch.zeros(())
    transfer.copy(total, runner.total)
    transfer.settle()
    return math.isfinite(total)


def _with_noise(source: Tensor, share: float, weights: Weights, transfer: Transfer) -> Tensor:
    """Drawn as ComfyUI draws it, so that one seed gives one video."""
    drawn = torch.randn(source.movedim(-1, 1).shape, device=weights.device, dtype=weights.dtype)
    noise = torch.zeros_like(drawn, device=source.device)
    transfer.copy(noise, drawn)
    transfer.settle()
    return noise.movedim(1, -1) * share + (1 - share) * source


class _Input(NamedTuple):
    store: Store
    frames: Span
    last: bool  # the clip ends with these frames
    begin: Callable[[Tensor], Tensor] | None = None


class _Strip(NamedTuple):
    """One strip's way through some layers."""

    layers: Layers
    rows: list[Span]  # what each layer needs, then what the last gives
    frames: int
    sink: Sink
    kept: Span  # the rows that go to the sink
    join: Sink | None = None


class _Runner:
    def __init__(self, plan: Plan, job: Job, transfer: Transfer, x: Shape) -> None:
        self.plan, self.job, self.transfer = plan, job, transfer
        self.memory = Memory(transfer.device, plan.peak, job.room, plan.limits)
        weights = job.weights
        weights.preload(plan.network.vectors)

        def pause() -> None:
            transfer.pace()
            job.watch(0.0)

        self.context = Context(weights, x.frames == 1, plan.workspace, pause=pause)
        for layer, size in plan.noises:
            self.context.known[layer] = torch.randn(size, device=weights.device, dtype=weights.dtype)
        self.total = torch.zeros((), device=transfer.device)  # of the output, before `finish` could hide an infinity
        self.share_per_second = 1 / (len(spans(x.batch, plan.batch)) * sum(route.seconds for route in plan.routes))
        self.done = self.step = 0.0  # the share of the job before the current block, and of that block

    def run(self, source: Tensor, result: Tensor) -> None:
        store, output = Store.of(self.transfer, source), Store(self.transfer, [result])

        def deliver(block: Block) -> None:
            data = block.data.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            self.total += data.sum()
            block.data = self.job.finish(data).to(result.dtype)
            output.write(block)

        *earlier, last = self.plan.routes
        for route in earlier:
            shape = base.shapes(route.section.layers, store.shape)[-1]
            following = Store(self.transfer, [torch.empty(shape, dtype=self.job.weights.dtype)])
            self._route(route, store, following.write)
            store = following
        self._route(last, store, deliver)

    def _route(self, route: Route, source: Store, sink: Sink) -> None:
        chunks = spans(source.shape.frames, route.section.chunk or source.shape.frames)
        per_second = self.share_per_second * route.seconds / len(chunks) / sum(stage.seconds for stage in route.stages)
        histories = self._histories(route, chunked=len(chunks) > 1)
        begin = self.job.begin if route is self.plan.routes[0] else None
        for chunk in chunks:
            last = chunk is chunks[-1]
            given, skip = _Input(source, chunk, last, begin), None
            for stage, following, past in itertools.zip_longest(route.stages, route.stages[1:], histories):
                result = self._result(stage, given.store, wanted=following is not None)
                write = self._writing(result, following) if result else sink
                self._stage(stage, given, skip, write, past, per_second * stage.seconds)
                del write
                if result:
                    skip = given if stage.keeps_input else None
                    given = _Input(result, Span(0, result.shape.frames), last)

    def _writing(self, result: Store, following: Stage) -> Sink:
        """A GroupNorm that opens the following stage gathers on the way, which spares it a pass over the store."""
        if (group_norm := following.sweep.opening_norm) is None:
            return result.write

        def write(block: Block) -> None:
            self._gather(group_norm, block)
            result.write(block)

        return write

    def _histories(self, route: Route, *, chunked: bool) -> list[Histories | None]:
        if not chunked:
            return [None] * len(route.stages)
        sizes = [self._bytes(_history_sizes(stage)) for stage in route.stages]
        strips = [spans(stage.sweep.y.rows, stage.sweep.rows) for stage in route.stages]
        words = [(sum(map(slot_words, size.values())),) for size, its in zip(sizes, strips, strict=True) for _ in its]
        tensors = iter([] if route.parks else self.memory.arrange(words, torch.int32, lasting=True))
        return [
            Histories(self.transfer, size, {} if route.parks else {strip: next(tensors) for strip in its})
            for size, its in zip(sizes, strips, strict=True)
        ]

    def _bytes(self, sizes: Sizes) -> dict[Layer, int]:
        return {layer: size * self.job.weights.dtype.itemsize for layer, size in sizes}

    def _result(self, stage: Stage, given: Store, *, wanted: bool) -> Store | None:
        """Where the stage's output will rest. This also readies the device's memory for the stage."""
        y, dtype = stage.sweep.y._replace(batch=given.shape.batch), self.job.weights.dtype
        on_device = wanted and not stage.to_ram and not stage.in_place
        bands = self.memory.arrange(_bands(y, dtype, self.plan.limits) if on_device else [], dtype)
        if stage.in_place:
            tail = torch.empty(y.part(ALL, stage.sweep.halo), dtype=dtype, device=self.transfer.device)
            return Store(self.transfer, given.bands, tail)
        return Store(self.transfer, bands or [torch.empty(y, dtype=dtype)]) if wanted else None

    def _stage(
        self, stage: Stage, given: _Input, skip: _Input | None, sink: Sink, past: Histories | None, share: float
    ) -> None:
        context, sweep = self.context, stage.sweep
        layers, height = sweep.layers, sweep.y.rows
        context.kernel_slots = self.memory.slots(_within(self._bytes(_kernel_sizes(stage)), stage.kernel_room))
        scratch = self.memory.slots(self._bytes(_history_sizes(stage)))
        strips = {
            rows: base.needs(layers, Span(rows.start, rows.start + sweep.rows)) for rows in spans(height, sweep.rows)
        }
        group_norms = [] if sweep.whole else list(_surveys(layers))
        surveys = [survey for survey in group_norms if survey[2] not in context.known]
        share /= len(strips) * (len(layers) + sum(len(before) for before, _, _ in surveys))

        for before, outer, group_norm in surveys:
            scale, gather = base.shapes(before, sweep.x)[-1].rows, functools.partial(self._gather, group_norm)
            for strip, needs in strips.items():
                context.history_slots, context.state = scratch, past.recall(strip, scratch) if past and before else {}
                own = Span(strip.start * scale // height, strip.stop * scale // height)
                windows = [*needs[: outer + 1], *[own] * (len(before) - outer)] if before else [own]
                self._sweep(_Strip(before, windows, sweep.frames, gather, own), given, share)

        for strip, needs in strips.items():
            context.history_slots = past.slots(strip) or scratch if past else scratch
            context.state = past.recall(strip, scratch) if past else {}
            join = None if skip is None else self._joining(stage, skip)
            self._sweep(_Strip(layers, needs, sweep.frames, sink, strip, join), given, share)
            if past and not given.last:
                past.remember(strip, context.state)
        context.state, context.kernels, context.history_slots, context.kernel_slots = {}, {}, {}, {}
        for _, _, group_norm in group_norms:
            del context.known[group_norm]

    def _sweep(self, strip: _Strip, given: _Input, share_per_layer: float) -> None:
        """One strip through all of time. The short block comes first, as a clip's first frame stands apart anyway."""
        stops = range(given.frames.stop, given.frames.start, -strip.frames)[::-1]
        window = strip.rows[0].fit(given.store.shape.rows)
        self.step = share_per_layer * len(strip.layers) / len(stops)
        for stop in stops:
            frames = Span(max(given.frames.start, stop - strip.frames), stop)
            block = given.store.read(frames, window, last=given.last and stop == given.frames.stop)
            block.step = 0 if strip.frames == ALL else min(strip.frames, given.frames.length)
            if given.begin:
                dtype = torch.float32 if isinstance(strip.layers[0], InFloat32) else self.context.weights.dtype
                block.data = given.begin(block.data).to(dtype)
            self._flow(strip, 0, block)
            self.done += self.step
            del block

    def _flow(self, strip: _Strip, start: int, block: Block) -> None:
        """Where a layer makes more frames than a block may hold, they go on in pieces."""
        for index in range(start, len(strip.layers)):
            block.step = min(block.step, strip.frames)
            if block.data.shape[1] > strip.frames:
                pieces, block.data = list(block.data.split(strip.frames, 1)), block.data.new_empty(0)
                while pieces:
                    last = block.last and len(pieces) == 1
                    self._flow(strip, index, Block(pieces.pop(0), block.top, block.height, last, block.step))
                return
            if block.data.shape[1] == 0 and not block.last:
                return
            strip.layers[index].run(block, strip.rows[index + 1], self.context)
            self.transfer.pace()
            self.job.watch(self.done + self.step * (index + 1) / len(strip.layers))
        if block.data.shape[1]:
            if strip.join:
                strip.join(block)
            block.crop(strip.kept)
            strip.sink(block)

    def _gather(self, group_norm: GroupNorm, block: Block) -> None:
        known = self.context.known
        known[group_norm] = group_norm.gather(block.data, self.context, known.get(group_norm))

    def _joining(self, stage: Stage, skip: _Input) -> Sink:
        frames = Span(0, skip.frames.start)

        def join(block: Block) -> None:
            nonlocal frames
            assert stage.joins is not None
            frames = Span(frames.stop, frames.stop + block.data.shape[1])
            stage.joins.join(block, skip.store.read(frames, block.rows, last=block.last), block.rows, self.context)

        return join


def _surveys(layers: Layers) -> Iterator[tuple[Layers, int, GroupNorm]]:
    """Each GroupNorm, with the layers that make its input, and how many of those are outside its residual."""
    for index, layer in enumerate(layers):
        if isinstance(layer, GroupNorm):
            yield layers[:index], index, layer
        elif isinstance(layer, Residual):
            for inner, _, group_norm in _surveys(layer.body):
                yield (*layers[:index], *inner), index, group_norm


def _bands(y: Shape, dtype: torch.dtype, limits: Limits) -> list[Shape]:
    most = min(limits.tensor_elements, limits.tensor_bytes // dtype.itemsize) // y.part(ALL, 1).size
    return [y.part(ALL, rows.length) for rows in spans(y.rows, most)]


def _history_sizes(stage: Stage) -> Sizes:
    return tuple(pair for cost in stage.sweep.costs for pair in cost.histories) if stage.sweep.held else ()


def _kernel_sizes(stage: Stage) -> Sizes:
    return tuple(pair for cost in stage.sweep.costs for pair in cost.kernels) if stage.kernel_room else ()


def _within(sizes: dict[Layer, int], room: int) -> dict[Layer, int]:
    """As many as there is room for, the smallest first: those kernels are of the layers that see the most blocks."""
    order = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[layer] for layer in order)
    return {layer: sizes[layer] for layer, total in zip(order, totals, strict=True) if total <= room}
