"""Runs a plan."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .activations import Histories, Store
from .geometry import Block, Shape, Span, spans
from .layers import GroupNorm, InFloat32, Layer, Layers, Residual, base
from .layers.base import Context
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


@torch.inference_mode()
def run(plan: Plan, job: Job, source: Tensor, result: Tensor) -> bool:
    """Fills `result`, and tells whether it is finite. Both tensors have `Shape`'s axes."""
    transfer, network = Transfer(job.weights.device), plan.network
    given = _with_noise(source, network.input_noise, job.weights, transfer) if network.input_noise else source
    noises: dict[Layer, Tensor] = {
        layer: torch.randn(size, device=transfer.device, dtype=job.weights.dtype) for layer, size in plan.noises
    }
    runner = _Runner(plan, job, transfer, Shape(*source.shape))
    runner.context.known.update(noises)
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
    disposable: bool  # no later stage or chunk reads it
    begin: Callable[[Tensor], Tensor] | None = None


class _Strip(NamedTuple):
    """One strip's way through some layers."""

    layers: Layers
    rows: list[Span]  # what each layer needs, then what the last gives
    frames: int
    sink: Sink


class _Runner:
    def __init__(self, plan: Plan, job: Job, transfer: Transfer, x: Shape) -> None:
        self.plan, self.job, self.transfer = plan, job, transfer
        weights = job.weights
        weights.preload(plan.network.vectors)

        def pause() -> None:
            transfer.pace()
            job.watch(0.0)

        self.context = Context(weights, x.frames == 1, plan.workspace, pause=pause)
        self.total = torch.zeros((), device=transfer.device)  # of the output, before `finish` could hide an infinity
        self.share_per_second = 1 / (len(spans(x.batch, plan.batch)) * sum(route.seconds for route in plan.routes))
        self.done = self.step = 0.0  # the share of the job before the current block, and of that block

    def run(self, source: Tensor, result: Tensor) -> None:
        written: dict[int, int] = defaultdict(int)

        def deliver(block: Block) -> None:
            data = block.data.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            self.total += data.sum()
            target = result.narrow(1, written[block.top], data.shape[1]).narrow(2, block.top, data.shape[2])
            written[block.top] += data.shape[1]
            self.transfer.copy(target, self.job.finish(data).to(result.dtype))

        store = Store.of(self.transfer, source)
        for route in self.plan.routes:
            following = Store(self.transfer, in_ram=True)
            self._route(route, store, deliver if route is self.plan.routes[-1] else following.write)
            store = following

    def _route(self, route: Route, source: Store, sink: Sink) -> None:
        chunks = spans(source.shape.frames, route.section.chunk or source.shape.frames)
        per_second = self.share_per_second * route.seconds / len(chunks) / sum(stage.seconds for stage in route.stages)
        histories = [Histories(self.transfer, in_ram=route.parks) for _ in route.stages]
        begin = self.job.begin if route is self.plan.routes[0] else None
        for chunk in chunks:
            last = chunk is chunks[-1]
            given, skip = _Input(source, chunk, last, last, begin), None
            for stage, past in zip(route.stages, histories, strict=True):
                result = Store(self.transfer, in_ram=stage.to_ram)
                write = sink if stage is route.stages[-1] else result.write
                self._stage(stage, given, skip, write, past, per_second * stage.seconds)
                skip = given if stage.keeps_input else None
                given = _Input(result, Span(0, result.shape.frames), last, disposable=True)

    def _stage(
        self, stage: Stage, given: _Input, skip: _Input | None, sink: Sink, past: Histories, share: float
    ) -> None:
        context, x = self.context, given.store.shape
        context.kernels = dict.fromkeys(_kept_kernels(stage, x, context.weights.dtype.itemsize))
        surveys = [] if stage.whole else list(_surveys(stage.layers))
        height, strips = stage.height, spans(stage.height, stage.rows)
        share /= len(strips) * (len(stage.layers) + sum(len(layers) for layers, _ in surveys))

        for layers, group_norm in surveys:
            rows = base.shapes(layers, x)[-1].rows
            for strip in strips:
                context.state = past.recall(strip, again=True) if layers else {}
                needs = base.needs(layers, Span(strip.start * rows // height, strip.stop * rows // height))
                self._sweep(
                    _Strip(layers, needs, stage.frames, functools.partial(self._gather, group_norm)), given, share
                )

        for strip in strips:
            context.state = past.recall(strip)
            write = sink if skip is None else self._joining(stage, skip, strip, sink)
            spent = x.rows if strip.stop == height else base.needs(stage.layers, Span(strip.stop, height))[0].start
            way = _Strip(stage.layers, base.needs(stage.layers, strip), stage.frames, write)
            self._sweep(way, given, share, spent if given.disposable and not stage.keeps_input else 0)
            if not given.last:
                past.remember(strip, context.state)
        context.state, context.kernels = {}, {}
        for _, group_norm in surveys:
            del context.known[group_norm]

    def _sweep(self, strip: _Strip, given: _Input, share_per_layer: float, spent: int = 0) -> None:
        """One strip through all of time. Afterwards nothing needs the input's rows above `spent`."""
        steps = spans(given.frames.length, strip.frames)
        self.step = share_per_layer * len(strip.layers) / len(steps)
        for step in steps:
            frames = Span(given.frames.start + step.start, given.frames.start + step.stop)
            block = given.store.read(frames, strip.rows[0], last=given.last and step is steps[-1])
            if step is steps[-1]:
                given.store.release_above(spent)
            if given.begin:
                dtype = torch.float32 if isinstance(strip.layers[0], InFloat32) else self.context.weights.dtype
                block.data = given.begin(block.data).to(dtype)
            self._flow(strip, 0, block)
            self.done += self.step
            del block

    def _flow(self, strip: _Strip, start: int, block: Block) -> None:
        """Where a layer makes more frames than a block may hold, they go on in pieces."""
        for index in range(start, len(strip.layers)):
            if block.data.shape[1] > strip.frames:
                pieces, block.data = list(block.data.split(strip.frames, 1)), block.data.new_empty(0)
                while pieces:
                    self._flow(strip, index, Block(pieces.pop(0), block.top, block.height, block.last and not pieces))
                return
            if block.data.shape[1] == 0 and not block.last:
                return
            strip.layers[index].run(block, strip.rows[index + 1], self.context)
            block.crop(strip.rows[index + 1])
            self.transfer.pace()
            self.job.watch(self.done + self.step * (index + 1) / len(strip.layers))
        if block.data.shape[1]:
            strip.sink(block)

    def _gather(self, group_norm: GroupNorm, block: Block) -> None:
        known = self.context.known
        known[group_norm] = group_norm.gather(block.data, self.context, known.get(group_norm))

    def _joining(self, stage: Stage, skip: _Input, rows: Span, sink: Sink) -> Sink:
        frames = Span(0, skip.frames.start)

        def join(block: Block) -> None:
            nonlocal frames
            assert stage.joins is not None
            frames = Span(frames.stop, frames.stop + block.data.shape[1])
            stage.joins.join(block, skip.store.read(frames, rows, last=block.last), rows, self.context)
            sink(block)

        return join


def _surveys(layers: Layers) -> Iterator[tuple[Layers, GroupNorm]]:
    """Each GroupNorm, with the layers that make its input."""
    for index, layer in enumerate(layers):
        if isinstance(layer, GroupNorm):
            yield layers[:index], layer
        elif isinstance(layer, Residual):
            for inner, group_norm in _surveys(layer.body):
                yield (*layers[:index], *inner), group_norm


def _kept_kernels(stage: Stage, x: Shape, itemsize: int) -> list[Layer]:
    """As many as there is room for, the smallest first: those are of the layers that see the most blocks."""
    leaves = base.leaves(stage.layers, x) if stage.kernel_room else ()
    sizes = {layer: layer.measure(given, Span(0, 1), 1).kernels * itemsize for layer, given in leaves}
    order = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[layer] for layer in order)
    return [layer for layer, total in zip(order, totals, strict=True) if total <= stage.kernel_room]
