"""Checks a model call for NaN and Inf, and redoes a bad one with safe attention."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import events


class NonFinite(RuntimeError):
    """A model gave NaN or Inf on safe attention too."""


def is_finite(output: Any) -> bool:
    """One reduction per tensor, and one wait. Training is left to its own handling of overflow."""
    sums = [x.sum(dtype=torch.float32) for x in _tensors(output) if x.is_floating_point() and not x.requires_grad]
    if len(sums) > 1:
        sums = [torch.stack([x.to(sums[0].device) for x in sums]).sum()]
    return not sums or math.isfinite(sums[0].item())


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, (list, tuple, dict)):
        for part in output.values() if isinstance(output, dict) else output:
            yield from _tensors(part)


@dataclass
class Watch:
    """One model's record, which tells when redoing its bad calls costs more than safe attention throughout."""

    name: str
    good: int = 0
    bad: int = 0
    fast_seconds: float = math.inf  # the best of each, since first calls pay for loading and compiling
    safe_seconds: float = math.inf
    stays_safe: bool = False

    def run(
        self,
        fast: Callable[[], Any],
        safe: Callable[[], Any],
        place: Callable[[], str] = str,
        inputs: Any = None,
        checked: Callable[[Any], Any] = lambda output: output,
    ) -> Any:
        """`place` says where a run is, as in " at step 3". `checked` picks what must be finite in an output."""
        if not self.stays_safe:
            output, finite, seconds = _timed(fast, checked)
            self.fast_seconds = min(self.fast_seconds, seconds)
            if finite:
                self.good += 1
                return output
            del output
        output, finite, seconds = _timed(safe, checked)
        if not finite:
            raise self.give_up(place(), inputs)
        if not self.stays_safe:
            self.bad += 1
            self.safe_seconds = min(self.safe_seconds, seconds)
            events.record("redo", f"The {self.name} gave NaN or Inf{place()}. It was redone with safe attention.")
            if self.redoing_costs_more():
                self.stays_safe = True
                events.record("stay-safe", f"The {self.name} often gives NaN, so this job keeps it on safe attention.")
        return output

    def redoing_costs_more(self) -> bool:
        """Each bad call wastes a fast one, and each good call saves the difference. One bad call shows no rate."""
        wasted = (self.bad - 1) * self.fast_seconds
        return wasted > max(0, self.good * (self.safe_seconds - self.fast_seconds))

    def give_up(self, place: str, inputs: Any) -> NonFinite:
        if is_finite(inputs):
            cause = (
                "Likely causes are a precision that overflows (try bf16 in place of fp16 or fp8), "
                "a damaged model or LoRA file, or an extreme strength."
            )
        else:
            cause = "Its latent or conditioning already held NaN or Inf, so the fault is in an earlier node."
        message = (
            f"The {self.name} gave NaN or Inf{place}, even with safe attention. "
            f"The run was stopped, because it would have ended in a black picture. {cause}"
        )
        events.record("non-finite", message)
        return NonFinite(f"XPU Safe: {message}")


def _timed(call: Callable[[], Any], checked: Callable[[Any], Any]) -> tuple[Any, bool, float]:
    start = time.perf_counter()
    output = call()
    return output, is_finite(checked(output)), time.perf_counter() - start


# Python 3.11+ maps and unmaps memory at each call that crosses the end of a 16 KB block of frames. Where our frames
# pushed that end into a model's inner loop, a step took 9% longer. A large frame opens a block with room for the model.
_timed.__code__ = _timed.__code__.replace(co_stacksize=4096)
