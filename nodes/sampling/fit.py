"""Makes a sampler's run fit the card: it plans each model call before it runs, and redoes one that runs out of memory.

The means, in order: other models leave the card, prompts run one after another, the model's own weights leave, and its
layers run in pieces. Only the last changes the rounding.
"""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...xpu import events
from ...xpu.device import accelerator, errors
from ...xpu.device.accelerator import DRIVER_OWN
from ...xpu.sampling import wording
from ...xpu.sampling.dry_run import Need
from ...xpu.sampling.plan import FINEST, LEVELS, WHOLE, NetworkCall
from ..host import memory, models, weights

GiB = 2**30
# Over a dry run's figure, for what kernels take inside; and for patches, which a dry run leaves out.
MARGIN, MARGIN_FOR_PATCHES = 1.04, 1.25
# With this many times the need free, nothing can overfill. XPU's allocator never wholly forgets a cap, so none is set.
ROOMY = 4
# Past this need a step is long, and emptying torch's cache round each call costs nothing beside it.
LARGE = 2 * GiB
STALE = 2.0  # seconds, after which other programs' share is read again

running: ContextVar[Run | None] = ContextVar("xpu_safe_fit", default=None)
# The room that a model's last run at a size took, so that the next load is right at once.
_rooms: weakref.WeakKeyDictionary[Any, dict[Hashable, int]] = weakref.WeakKeyDictionary()


class OneByOne(Exception):
    """The prompts of this batch must run one after another."""


@dataclass
class Plan:
    level: int
    ceiling: int | None  # on what torch reserves
    is_large: bool
    made: float


def sample(original: Callable[..., Any], guider: Any, noise: Tensor, *args: Any, **kwargs: Any) -> Any:
    patcher = guider.model_patcher
    if patcher.is_dynamic() or weights.is_managed_elsewhere() or patcher.load_device != memory.device():
        return original(guider, noise, *args, **kwargs)
    run = Run(patcher, (kwargs.get("latent_shapes") or [noise.shape])[0])
    token = running.set(run)
    try:
        with weights.advised(run.advise):
            return original(guider, noise, *args, **kwargs)
    finally:
        running.reset(token)


def run_prompts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (run := running.get()) is None:
        return original(*args, **kwargs)
    run.may_unbatch = not run.one_by_one
    try:
        with contextlib.suppress(OneByOne):
            return original(*args, **kwargs)
        run.one_by_one, run.may_unbatch = True, False
        return original(*args, **kwargs)
    finally:
        run.may_unbatch = False


def free_for_batching(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return 0 if (run := running.get()) and run.one_by_one else original(*args, **kwargs)


class Run:
    def __init__(self, patcher: Any, shape: torch.Size) -> None:
        self.patcher, self.shape, self.device = patcher, tuple(shape), patcher.load_device
        self.models = [patcher]  # and those loaded with it, such as ControlNets
        self.plans: dict[Hashable, Plan] = {}
        self.level, self.room = WHOLE, 0  # neither ever falls
        self.one_by_one = self.may_unbatch = self.uncapped = self.settled = self.inside = False
        self.others_at_load: int | None = None
        self.said = ""

    def advise(self, loading: list[Any]) -> int | None:
        """ComfyUI loads at the start, and again after a ControlNet's hint has been encoded."""
        self.plans.clear()
        if self.patcher not in loading:
            return None
        if self.others_at_load is None:
            self.models, self.others_at_load = loading, self._tensors()
        return self.room or _rooms.get(self.patcher.model, {}).get(self.shape)

    def call(self, call: NetworkCall, work: Callable[[], Any], undo: Callable[[], None], *, batched: bool) -> Any:
        """`undo` puts back what a failed `work` has left."""
        if self.inside:
            return work()
        remedies = self._remedies(batched)
        while True:
            self.inside = True
            try:
                return self._attempt(call, work, batched)
            except RuntimeError as error:
                if not (errors.is_out_of_memory(error) and accelerator.is_alive(self.device, error)):
                    raise
                undo()
                if not (remedy := next(remedies, "")):
                    raise
                events.record("fit-retry", f"The GPU ran out of memory while sampling. The call was redone {remedy}.")
            finally:
                self.inside = False

    def _attempt(self, call: NetworkCall, work: Callable[[], Any], batched: bool) -> Any:
        key = id(call.network), call.size
        plan = self.plans.get(key)
        if plan is None or time.monotonic() - plan.made > STALE or plan.level < self.level:
            plan = self.plans[key] = self._plan(call, batched, again=plan is not None)
        if plan.is_large:
            accelerator.empty_cache(self.device)
        with accelerator.capped(self.device, None if self.uncapped else plan.ceiling):
            output = call.run(plan.level, work)
        if plan.is_large and isinstance(output, Tensor):  # where it lies, it would pin one of the large segments
            output, device = output.cpu(), output.device
            accelerator.empty_cache(self.device)
            return output.to(device)
        return output

    def _plan(self, call: NetworkCall, batched: bool, *, again: bool) -> Plan:
        """The coarsest level that fits. Later in a run, ComfyUI's reserve may be used up before anything moves."""
        reserve = memory.reserved(self.device)
        reserve = min(reserve, DRIVER_OWN) if again else reserve
        need: Need | None = None
        for level in (level for level in LEVELS if level >= self.level):
            if (need := call.need(level)) is None:
                break
            room = math.ceil(need.reserved * MARGIN)
            is_possible = need.largest <= call.largest_tensor and room <= accelerator.ram_left(self.device)
            if batched and self.may_unbatch and not (is_possible and room <= self._free() - reserve):
                raise OneByOne
            if is_possible and room <= self._free() - reserve + weights.movable():
                self._arrange(call, math.ceil(need.reserved * MARGIN_FOR_PATCHES) if call.is_patched else room, reserve)
                if room <= self._free(exactly=room * ROOMY > self._free()) - min(reserve, DRIVER_OWN):
                    break
        else:
            assert need is not None
            self._last_resort(call, need)
        self.level, free = level, self._free()
        is_roomy = need is not None and not call.is_patched and need.reserved * ROOMY < free
        is_large = need is not None and need.reserved > LARGE and not is_roomy
        self._report()
        ceiling = None if is_roomy else accelerator.in_use(self.device) + free - min(reserve, DRIVER_OWN)
        return Plan(level, ceiling, is_large, time.monotonic())

    def _arrange(self, call: NetworkCall, room: int, reserve: int) -> None:
        """Weights leave the card as far as they must. Once in a run, more come if ComfyUI's estimate was too high."""
        self.room = max(self.room, room)
        is_first = call.network is self.patcher.model and not self.settled
        if is_first and self.others_at_load is not None:
            self.settled = True
            _rooms.setdefault(call.network, {})[self.shape] = self.room + max(0, self._tensors() - self.others_at_load)
        spare = self._free(exactly=room * ROOMY > self._free()) - reserve - room
        if (spare < 0 and weights.movable()) or (is_first and weights.could_load_more(self.patcher, spare)):
            weights.arrange(self.models, self.room)
            if (gaps := self._free() - self._free(exactly=True)) > DRIVER_OWN // 2:  # between the weights that stayed
                weights.arrange(self.models, self.room + gaps)

    def _last_resort(self, call: NetworkCall, need: Need) -> None:
        """With every weight off the card. Where torch is capped it gives up cached blocks, and may still manage."""
        self._arrange(call, weights.EVERYTHING if weights.movable() else need.reserved, 0)
        free = min(self._free(), accelerator.ram_left(self.device)) - min(memory.reserved(self.device), DRIVER_OWN)
        least = need.allocated if accelerator.can_cap(self.device) else need.reserved
        if not self.uncapped and (least > free or need.largest > call.largest_tensor):
            self.uncapped = True
            share = min(free / need.reserved, call.largest_tensor / need.largest)
            total = accelerator.total_memory(self.device)
            events.warn("no-fit", wording.too_large(self._picture(), need, free, total, share, call.largest_tensor))

    def _remedies(self, batched: bool) -> Iterator[str]:
        """Those that keep the arithmetic come first."""
        weights.unload_others(lambda model: any(model.model is kept.model for kept in self.models))
        self.plans.clear()
        yield "with other models off the GPU"
        for share, which in ((2, "fewer"), (1, "none")):
            if movable := weights.movable():
                self.room = self._free() + movable // share
                weights.arrange(self.models, self.room)
                self.plans.clear()
                yield f"with {which} of the model's weights on the GPU"
        if batched and self.may_unbatch:
            raise OneByOne
        while self.level != FINEST:
            self.level = LEVELS[LEVELS.index(self.level) + 1]
            yield "with its largest layers in pieces"
        if not self.uncapped and accelerator.can_cap(self.device):
            self.uncapped = True
            yield "as ComfyUI alone would run it, which may be slow"

    def _free(self, *, exactly: bool = False) -> int:
        """`exactly` leaves out the gaps in segments that are partly in use, where no large tensor fits."""
        free = accelerator.free_memory(self.device, ram=False)
        if exactly and accelerator.backend(self.device) and free - accelerator.cached(self.device) < self.room * 2:
            accelerator.empty_cache(self.device)
            return accelerator.free_memory(self.device, ram=False) - accelerator.cached(self.device)
        return free

    def _tensors(self) -> int:
        """Bytes on the card that are no model's weights."""
        return accelerator.in_use(self.device) - sum(model.loaded_size() for model in weights.on_card())

    def _picture(self) -> wording.Picture:
        return wording.Picture(self.shape, *models.latent_scales(self.patcher))

    def _report(self) -> None:
        kept, size = self.patcher.loaded_size(), self.patcher.model_size()
        said = wording.done(self._picture(), kept, size, self.level != WHOLE, self.one_by_one)
        if self.settled and said not in ("", self.said):
            self.said = said
            events.record("fit", said)
