"""Runs a plan."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import forms
from ..kernels.norm import merge
from ..runtime.limits import Limits
from .geometry import Block, Shape, Span, spans
from .layers import GroupNorm, Layer, Layers, Noise, Residual, base
from .layers.base import Context
from .link import Link
from .plan import Plan, Route, Stage
from .store import Store
from .weights import Weights

Sink = Callable[[Block], None]


def _same(x: Tensor) -> Tensor:
    return x


@dataclass
class Job:
    """`begin` and `finish` work pixel by pixel, on blocks of the input and of the output."""

    weights: Weights
    limits: Limits = field(default_factory=Limits)
    begin: Callable[[Tensor], Tensor] = _same
    finish: Callable[[Tensor], Tensor] = _same
    watch: Callable[[float], None] = lambda done: None  # gets the share done, and raises to cancel
    choose: forms.Chooser = forms.fastest


def run(plan: Plan, job: Job, source: Tensor, result: Tensor) -> list[bool]:
    """Fills `result`. Both tensors have `Shape`'s axes. Tells for each item of the batch whether it is finite."""
    with torch.inference_mode(), Link(job.weights.device, job.limits) as link:
        if share := plan.network.input_noise:
            source = _with_noise(source, share, job.weights, link)
        groups = spans(len(source), plan.batch)
        runner = _Runner(plan, job, link, Shape(*source.shape), len(groups))
        sums = [runner.group(source[start:stop], result[start:stop]) for start, stop in groups]
        link.settle()
        total = torch.zeros(len(source))
        total.copy_(torch.cat(sums))
        return total.isfinite().tolist()


def _with_noise(source: Tensor, share: float, weights: Weights, link: Link) -> Tensor:
    """Drawn as ComfyUI draws it, so that one seed gives one video."""
    drawn = torch.randn(source.movedim(-1, 1).shape, device=weights.device, dtype=weights.dtype)
    noise = torch.zeros_like(drawn, device=source.device)
    link.copy(noise, drawn)
    link.settle()
    return noise.movedim(1, -1) * share + (1 - share) * source


class _Input(NamedTuple):
    store: Store
    frames: Span
    last: bool  # the clip ends with these frames
    is_source: bool


class _Runner:
    def __init__(self, plan: Plan, job: Job, link: Link, x: Shape, groups: int) -> None:
        self.plan, self.job, self.link = plan, job, link
        weights = job.weights
        self.context = Context(weights, job.limits, x.frames == 1, plan.workspace, job.choose)
        for layer, given in base.leaves(plan.network.layers, x):
            if isinstance(layer, Noise):
                self.context.known[layer] = torch.randn(given[2:4], device=weights.device, dtype=weights.dtype)
        self.per_second = 1 / (groups * sum(route.seconds for route in plan.routes))
        self.done = 0.0
        self.histories: dict[Any, dict[Layer, Tensor]] = {}

    def group(self, source: Tensor, result: Tensor) -> Tensor:
        """Returns each item's sum, before `finish` could hide an infinity."""
        sums = torch.zeros(len(source), device=self.link.device)
        written: dict[int, int] = defaultdict(int)

        def deliver(block: Block) -> None:
            data = block.data.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            sums.add_(data.flatten(1).sum(1))
            target = result.narrow(1, written[block.top], data.shape[1]).narrow(2, block.top, data.shape[2])
            written[block.top] += data.shape[1]
            self.link.copy(target, self.job.finish(data).to(result.dtype))

        store = Store.of(self.link, source)
        for route in self.plan.routes:
            following = Store(self.link, on_host=True)
            self._route(route, store, deliver if route is self.plan.routes[-1] else following.write)
            store = following
        return sums

    def _route(self, route: Route, source: Store, sink: Sink) -> None:
        chunks = spans(source.shape.frames, route.section.chunk or source.shape.frames)
        share = self.per_second * route.seconds / len(chunks) / sum(stage.seconds for stage in route.stages)
        for chunk in chunks:
            last = chunk is chunks[-1]
            given, skip = _Input(source, chunk, last, route is self.plan.routes[0]), None
            for stage in route.stages:
                result = Store(self.link, on_host=stage.to_host)
                write = sink if stage is route.stages[-1] else result.write
                disposable = not stage.keeps_input and (last or given.store is not source)
                self._stage(stage, given, skip, write, share * stage.seconds, route.parks, disposable)
                skip = given if stage.keeps_input else None
                given = _Input(result, Span(0, result.shape.frames), last, False)
            if route.parks:
                self.link.settle()
        self.histories.clear()

    def _stage(
        self, stage: Stage, given: _Input, skip: _Input | None, sink: Sink, share: float, parks: bool, disposable: bool
    ) -> None:
        context = self.context
        context.kernels = {} if stage.holds_kernels else None
        surveys = [] if stage.whole else list(_surveys(stage.layers))
        height = base.shapes(stage.layers, given.store.shape)[-1].rows
        strips = spans(height, stage.rows)
        share /= 1 + sum(len(layers) / len(stage.layers) for layers, _ in surveys)

        for layers, norm in surveys:
            parts: list[Any] = []
            scale = base.shapes(layers, given.store.shape)[-1].rows
            for strip in strips:
                self._recall(stage, strip, empty=not layers)
                rows = Span(strip.start * scale // height, strip.stop * scale // height)
                gather = lambda block: parts.extend(norm.gather(block.data, context))  # noqa: B023, E731
                self._strip(layers, stage, given, rows, gather, share * len(layers) / len(stage.layers) / len(strips))
                parts[:] = [merge(parts)]
            context.known[norm] = norm.statistics(parts, context)

        for strip in strips:
            self._recall(stage, strip, take=not parks)
            write = sink if skip is None else self._joining(stage, skip, strip, sink)
            unneeded = (
                base.needs(stage.layers, Span(strip.stop, strip.stop + 1))[0].start if strip.stop < height else math.inf
            )
            self._strip(stage.layers, stage, given, strip, write, share / len(strips), unneeded if disposable else 0)
            if not given.last:
                self._remember(stage, strip, parks)
        context.state, context.kernels = {}, None
        for _, norm in surveys:
            del context.known[norm]

    def _strip(
        self, layers: Layers, stage: Stage, given: _Input, rows: Span, sink: Sink, share: float, unneeded: float = 0
    ) -> None:
        """One strip through all of time. Afterwards nothing needs the input's rows above `unneeded`."""
        wants = base.needs(layers, rows)
        steps = spans(given.frames.length, stage.frames)
        for start, stop in steps:
            final = stop == given.frames.length
            frames = Span(given.frames.start + start, given.frames.start + stop)
            block = given.store.read(frames, wants[0], last=given.last and final)
            if final and unneeded:
                given.store.release_above(unneeded)
            if given.is_source:
                block.data = self.job.begin(block.data).to(self.context.weights.dtype)
            before, self.done = self.done, self.done + share / len(steps)
            self._flow(layers, wants, 0, block, stage.frames, sink, before)
            del block

    def _flow(
        self, layers: Layers, wants: list[Span], start: int, block: Block, frames: int, sink: Sink, before: float
    ) -> None:
        """Where a layer makes more frames than a block may hold, they go on in pieces."""
        for index in range(start, len(layers)):
            if block.data.shape[1] > frames:
                pieces = list(block.data.split(frames, 1))
                block.data = block.data.new_empty(0)
                while pieces:
                    piece = Block(pieces.pop(0), block.top, block.height, block.last and not pieces)
                    self._flow(layers, wants, index, piece, frames, sink, before)
                    del piece
                return
            if block.data.shape[1] == 0 and not block.last:
                return
            layers[index].run(block, wants[index + 1], self.context)
            block.crop(wants[index + 1])
            self.link.pace()
            self.job.watch(before + (self.done - before) * (index + 1) / len(layers))
        if block.data.shape[1]:
            sink(block)

    def _joining(self, stage: Stage, skip: _Input, rows: Span, sink: Sink) -> Sink:
        position = skip.frames.start

        def join(block: Block) -> None:
            nonlocal position
            assert stage.joins is not None
            frames = Span(position, position + block.data.shape[1])
            position = frames.stop
            stage.joins.join(block, skip.store.read(frames, rows, last=block.last), rows, self.context)
            sink(block)

        return join

    def _recall(self, stage: Stage, strip: Span, *, take: bool = False, empty: bool = False) -> None:
        """Starts a strip with its history from the chunk before. Layers replace histories, and never write to them."""
        self.context.state = {}
        kept = {} if empty else self.histories.get((id(stage), strip), {})
        if take:
            self.context.state = self.histories.pop((id(stage), strip), {})
            return
        for layer, history in kept.items():
            if history.device != self.link.device:
                parked, history = history, torch.empty_like(history, device=self.link.device)
                self.link.copy(history, parked)
            self.context.state[layer] = history

    def _remember(self, stage: Stage, strip: Span, parks: bool) -> None:
        kept = self.histories.setdefault((id(stage), strip), {})
        for layer, history in self.context.state.items():
            if parks:
                if layer not in kept:
                    kept[layer] = torch.empty_like(history, device="cpu")
                self.link.copy(kept[layer], history)
            else:
                kept[layer] = history


def _surveys(layers: Layers) -> Iterator[tuple[Layers, GroupNorm]]:
    """Each GroupNorm, with the layers that make its input."""
    for index, layer in enumerate(layers):
        if isinstance(layer, GroupNorm):
            yield layers[:index], layer
        elif isinstance(layer, Residual):
            for inner, norm in _surveys(layer.body):
                yield (*layers[:index], *inner), norm
