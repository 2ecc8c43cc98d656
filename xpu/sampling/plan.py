"""What a network's call needs, whole and in pieces. It is found once for each network and size."""

from __future__ import annotations

import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..device import accelerator, gpus
from ..guard.intercept import uncompiled
from .dry_run import DryRun, spec
from .need import Need
from .split import Splitter
from .stand_in import StandIns

# How finely a call is split: whole, or so that a layer's temporaries are this part of the whole call's need.
WHOLE, *_ = LEVELS = (1, 8, 32, 64)
FINEST = LEVELS[-1]
# Prompts up to this many tokens apart count as one size.
TOKENS = 512
MOST_REMEMBERED = 64

log = logging.getLogger(__name__)


@dataclass
class Record:
    """Of one network at one size."""

    needs: dict[int, Need | None] = field(default_factory=dict)  # by level; None if no dry run is possible
    layers: dict[Hashable, Any] = field(default_factory=dict)  # what its splitters learnt
    unseen_code: bool = False


_records: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Record]] = weakref.WeakKeyDictionary()


@dataclass
class NetworkCall:
    """`function(*arguments)` runs `network`, which is among the arguments or inside one, and so is `latent`."""

    network: nn.Module
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    latent: Tensor
    size: Hashable  # all that its need depends on
    has_patches: bool = False  # that `arguments` leave out
    is_fatal: Callable[[Exception], bool] = lambda _: False  # an error that a dry run must pass on
    estimate: Callable[[], float] = float  # of its need, for when no dry run is possible

    @property
    def record(self) -> Record:
        records = _records.setdefault(self.network, {})
        if self.size not in records and len(records) == MOST_REMEMBERED:
            del records[next(iter(records))]
        return records.setdefault(self.size, Record())

    @property
    def is_patched(self) -> bool:
        """Other code runs in the real call, and takes memory that no dry run has seen."""
        return self.has_patches or self.record.unseen_code

    @property
    def largest_tensor(self) -> float:
        family = gpus.identify(accelerator.properties(self.latent.device))
        return gpus.CAPPED_ALLOCATION if family is None or family.capped else math.inf

    def need(self, level: int) -> Need | None:
        needs = self.record.needs
        if level not in needs:
            needs[level] = uncompiled(lambda: self._dry_run(level))
        return needs[level]

    def run(self, level: int, work: Callable[[], Any]) -> Any:
        """A compiled graph cannot be split, so it runs as the Python that it was made of."""
        if level == WHOLE:
            return work()

        def split() -> Any:
            with self._splitter(level).applied():
                return work()

        return uncompiled(split)

    def _splitter(self, level: int) -> Splitter:
        whole = self.need(WHOLE)
        size = whole.allocated if whole else accelerator.free_memory(self.latent.device)
        piece = int(min(size / level, self.largest_tensor / 2))
        return Splitter(self.network, self.latent.device, piece, self.record.layers)

    def _dry_run(self, level: int) -> Need | None:
        copies, dry_run = StandIns(), DryRun(self.latent.device)
        copies.copies[id(self.latent)] = spec(self.latent).empty()
        split = contextlib.nullcontext() if level == WHOLE else self._splitter(level).applied(copies)
        restore_random = accelerator.random_state(self.latent.device)
        try:
            with copies:
                arguments = copies(self.arguments)
                dry_run.skip_repeats(copies(self.network))
                with torch.inference_mode(), dry_run, split:
                    self.function(*arguments)
        except Exception as error:
            if self.is_fatal(error):
                raise
            log.debug("XPU Safe: no dry run of %s", type(self.network).__name__, exc_info=True)
            return None
        finally:
            restore_random()
        self.record.unseen_code = copies.left_out
        return Need(dry_run.trace, dry_run.peak)


def size_of(value: Any, prompt: Tensor | None) -> Hashable:
    """The shapes of the tensors in it. An axis as long as the prompt is rounded up."""
    tokens = prompt.shape[1] if isinstance(prompt, Tensor) and prompt.ndim > 2 else None

    def shapes(x: Any, depth: int) -> Hashable:
        if isinstance(x, Tensor):
            return x.dtype, *(-(n // TOKENS) - 1 if n == tokens else n for n in x.shape)
        if depth and isinstance(x, (dict, list, tuple)):
            return tuple(shapes(y, depth - 1) for y in (x.values() if isinstance(x, dict) else x))
        return None

    return shapes(value, 5)
