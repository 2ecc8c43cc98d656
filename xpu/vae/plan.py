"""Fits a network to a memory budget.

A plan cuts the layers into stages. A stage reads one resting tensor and writes the next, a strip of rows at a time,
each strip through all of time. Cutting costs memory, and not cutting costs arithmetic: wider halos, and a further
sweep for each GroupNorm inside the stage.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from ..device.limits import Limits
from ..kernels.attention_tiles import LARGEST_WORKSPACE
from .cost_model import ALL, TRANSFER_BYTES, MiB, Resources, Setting
from .geometry import Shape, Span
from .layers import Attention, Noise, base
from .network import Network, Section
from .search import Search, Stage

__all__ = ["Plan", "Resources", "Route", "Stage", "least_budget", "plan"]

SMALL_BATCH = 2304 * MiB  # items of a batch share a block up to this peak
QUERIES = 4096  # attention gains nothing from more at a time
VECTOR_BYTES = 48  # per channel of a layer: its biases, gains and statistics


@dataclass(frozen=True)
class Route:
    """The stages of one section."""

    section: Section
    stages: tuple[Stage, ...]
    parks: bool  # between chunks, the histories rest in RAM
    peak: int
    ram: int
    seconds: float


@dataclass(frozen=True)
class Plan:
    network: Network
    routes: tuple[Route, ...]
    batch: int  # items in a block
    workspace: int  # bytes for attention's scores
    noises: tuple[tuple[Noise, tuple[int, int]], ...]  # the pictures of noise to draw, in order
    peak: int
    limits: Limits

    @property
    def seconds(self) -> float:
        """Per item, for comparing plans only."""
        return sum(route.seconds for route in self.routes) / self.batch

    @property
    def stages(self) -> list[Stage]:
        return [stage for route in self.routes for stage in route.stages]

    @property
    def is_whole(self) -> bool:
        return all(stage.sweep.whole for stage in self.stages)


@functools.lru_cache(maxsize=64)
def plan(network: Network, x: Shape, resources: Resources) -> Plan | None:
    """None where nothing fits."""
    one = _plan(network, x._replace(batch=1), resources)
    if one is None or x.batch == 1 or not one.is_whole:
        return one
    two = _plan(network, x._replace(batch=2), resources)
    if two is None or not two.is_whole:
        return one
    most = 1 + max(0, min(resources.budget, SMALL_BATCH) - one.peak) // max(1, two.peak - one.peak)
    while (together := math.ceil(x.batch / math.ceil(x.batch / most))) > 1:  # in groups of about one size
        shared = _plan(network, x._replace(batch=together), resources)
        if shared and shared.is_whole and shared.peak <= SMALL_BATCH:
            return shared
        most = together * 2 // 3
    return one


def least_budget(network: Network, x: Shape, resources: Resources) -> int | None:
    """To within a tenth; None where RAM or the device's caps are what stands in the way."""
    low, high = max(resources.budget, 1), 2**40
    x = x._replace(batch=1)
    if _plan(network, x, resources._replace(budget=high)) is None:
        return None
    while high > 1.1 * low + 1:
        middle = min(4 * low, int(math.sqrt(low * high)) + 1)
        low, high = (low, middle) if _plan(network, x, resources._replace(budget=middle)) else (middle, high)
    return high


def _plan(network: Network, x: Shape, resources: Resources) -> Plan | None:
    reserved = workspace = 0
    noises = []
    for layer, given in base.leaves(network.layers, x):
        reserved += VECTOR_BYTES * x.batch * given.channels
        if isinstance(layer, Noise):
            noises.append((layer, (given.rows, given.columns)))
            reserved += given.rows * given.columns * resources.itemsize
        if isinstance(layer, Attention):
            workspace = max(workspace, _workspace(layer, given, resources))
    latent = min(base.shapes(network.layers, x), key=lambda shape: shape.pixels)
    resources = resources._replace(budget=resources.budget - reserved)
    routes = []
    for section in network.sections:
        chunks = math.ceil(x.frames / section.chunk) if section.chunk else 1
        ends = (section is network.sections[0], section is network.sections[-1])
        if (route := _route(section, x, Setting(resources, latent, workspace, chunks), ends)) is None:
            return None
        routes.append(route)
        x = base.shapes(section.layers, x)[-1]
    peak = reserved + max(route.peak for route in routes)
    return Plan(network, tuple(routes), x.batch, workspace, tuple(noises), peak, resources.limits)


def _workspace(layer: Attention, x: Shape, resources: Resources) -> int:
    """At least a few queries' worth, in fp32."""
    per_query = layer.tokens(x) + 4 * x.channels
    wanted = min(QUERIES, x.pixels) * per_query * resources.itemsize
    return max(32 * per_query, min(wanted, resources.budget // 4, LARGEST_WORKSPACE))


def _route(section: Section, x: Shape, setting: Setting, ends: tuple[bool, bool]) -> Route | None:
    """Between chunks, all histories stay on the device, or else all rest in RAM."""
    resources, chunked, grows = setting.resources, setting.chunks > 1, x.frames > 1 and not section.chunk
    if section.chunk:  # upsampling spares the clip's first frame, so one more frame bounds the later chunks
        x = x.part(section.chunk + 1, x.rows)

    def route(*, parks: bool, histories: int) -> Route | None:
        on_device, in_ram = (0, histories) if parks else (histories, 0)
        left = resources._replace(budget=resources.budget - on_device, ram=resources.ram - in_ram)
        stages = Search(section.layers, x, setting._replace(resources=left), ends, grows=grows).cheapest()
        if stages is None:
            return None
        if (
            chunked and (needed := sum(stage.sweep.histories for stage in stages)) > histories
        ):  # thin strips overlap more
            return route(parks=parks, histories=int(1.1 * needed))
        seconds = setting.chunks * (sum(stage.seconds for stage in stages) + 2 * in_ram / TRANSFER_BYTES)
        peak, ram = on_device + max(stage.peak for stage in stages), in_ram + max(stage.ram for stage in stages)
        return Route(section, stages, parks, peak, ram, seconds)

    if not chunked:
        return route(parks=False, histories=0)
    whole = base.measure(section.layers, x, x.rows, Span(0, base.shapes(section.layers, x)[-1].rows), ALL)
    histories = int(1.1 * base.total(whole.histories)) * resources.itemsize
    stays = route(parks=False, histories=histories)
    if stays and histories <= resources.budget / 2:
        return stays
    routes = filter(None, [stays, route(parks=True, histories=histories)])
    return min(routes, key=lambda found: found.seconds, default=None)
