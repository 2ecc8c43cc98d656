"""Decodes and encodes: picks the path, recovers from what can be recovered from, and says what ran."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...xpu import events
from ...xpu.kernels import workarounds
from ...xpu.runtime import accelerator, errors, limits
from ...xpu.vae import recognise
from ...xpu.vae.recognise import Description, Direction, Unplanned
from . import fallback, host, inputs, planned
from .memory import Gauge, MiB, TooLarge, megabytes
from .task import Result, Task

SMALLER = 0.6  # the next budget after running out of memory, as a share of what the attempt meant to use
MOST_RETRIES = 8

_latest: Task | None = None
_latest_budget: int | None = None


class Outcome(NamedTuple):
    tensor: Tensor
    summary: str  # for the user


def decode(vae: Any, latent: Tensor, budget_mb: int = 0, vae_options: dict[str, Any] | None = None) -> Tensor:
    """Takes the place of comfy.sd.VAE.decode."""
    return perform(vae, "decode", latent, budget_mb, {"vae_options": vae_options} if vae_options else {}).tensor


def encode(vae: Any, pixels: Tensor, budget_mb: int = 0) -> Tensor:
    """Takes the place of comfy.sd.VAE.encode."""
    return perform(vae, "encode", pixels, budget_mb).tensor


def current_budget() -> int | None:
    """Of the running job, or else of the last."""
    task = _latest
    return (task and task.allowed) or _latest_budget


def perform(
    vae: Any,
    direction: Direction,
    given: Tensor,
    budget_mb: int = 0,
    options: dict[str, Any] | None = None,
    own_method: Callable[..., Tensor] | None = None,
) -> Outcome:
    """`own_method` is another pack's replacement for ComfyUI's decode or encode, which then has to run."""
    global _latest, _latest_budget
    start, options = time.perf_counter(), options or {}
    vae.throw_exception_if_invalid()
    trains = given.requires_grad and torch.is_grad_enabled()
    if getattr(vae, "xpu_safe_bypass", False) or trains or not host.makes_pictures(vae):
        result = (own_method or host.STOCK[direction])(vae, given, **options)
        return Outcome(result, "This is no plain job for a picture or video VAE, so ComfyUI's own code ran.")
    if budget_mb < 0:
        raise inputs.BadInput(f"memory_budget_mb is {budget_mb}. Give a number of MB, or 0 for automatic.")
    given, warning = (
        inputs.finite_items(inputs.latent(vae, given)) if direction == "decode" else (inputs.pixels(vae, given), "")
    )

    bounds = limits.for_device(accelerator.fingerprint(vae.device))
    dtype = torch.float32 if bounds.no_bf16 and vae.vae_dtype == torch.bfloat16 else vae.vae_dtype
    task = Task(
        vae, direction, given, budget_mb * MiB or None, dtype, bounds, Gauge(vae.device), host.progress(), options
    )
    _latest = task
    try:
        with host.on_device(vae), torch.no_grad(), workarounds.applied(vae.device, bounds):
            path = _Path(task, own_method)
            result = _persist(path)
    finally:
        _latest, _latest_budget = None, task.allowed or _latest_budget
    task.show(1.0)
    return Outcome(result, " ".join(filter(None, (warning, _report(path, result, time.perf_counter() - start)))))


class _Path:
    """Planned while there is a `description`; otherwise `reason` says why not."""

    def __init__(self, task: Task, own_method: Callable[..., Tensor] | None) -> None:
        self.task, self.method = task, own_method or host.STOCK[task.direction]
        self.description: Description | None = None
        self.family = type(task.vae.first_stage_model).__name__
        self.reason = (
            "other code has replaced its method" if own_method else "it was given options" if task.options else ""
        )
        self.reason = self.reason or host.patched(task.vae, task.direction)
        try:
            if not self.reason:
                self.description = recognise.describe(task.vae.first_stage_model, task.direction)
                self.family = self.description.family.NAME
        except Unplanned as why:
            self.reason = str(why)

    def attempt(self) -> Result:
        task = self.task
        misfit = task.direction == "decode" and not inputs.fits(task.vae, task.given)
        if self.description is not None:
            if misfit:
                raise inputs.mismatch(task.vae, task.given)
            try:
                return planned.attempt(task, self.description)
            except Unplanned as why:
                self.description, self.reason = None, str(why)
        try:
            return fallback.attempt(task, self.method)
        except (RuntimeError, IndexError, ValueError) as error:  # some take more than they state, so a failure tells
            if (
                misfit
                and not isinstance(error, TooLarge)
                and not errors.is_out_of_memory(error)
                and not errors.is_device_lost(error)
            ):
                raise inputs.mismatch(task.vae, task.given) from error
            raise


def _persist(path: _Path) -> Tensor:
    task, shortages = path.task, 0
    while True:
        try:
            result = path.attempt()
        except TooLarge as refusal:
            if shortages:
                raise TooLarge(
                    f"The device ran out of memory {shortages} times, with less each time. {refusal}"
                ) from None
            raise
        except (RuntimeError, MemoryError) as error:
            if not errors.is_out_of_memory(error):
                raise
            shortage = str(error)  # the exception itself holds the attempt's tensors
        else:
            if result.finite:
                return result.tensor
            del result
            _widen(path)
            continue
        shortages += 1
        _shrink(task, shortage, shortages)


def _shrink(task: Task, shortage: str, count: int) -> None:
    gc.collect()
    if not accelerator.is_alive(task.vae.device):
        raise errors.DeviceLost(f"The GPU ran out of memory and has stopped answering. Restart ComfyUI. ({shortage})")
    if count > MOST_RETRIES:
        raise TooLarge(
            f"The device ran out of memory {count} times, at last with {megabytes(task.needed)}. ({shortage})"
        )
    host.free_device(task.vae)
    if task.needed:  # otherwise it was loading the weights that failed
        task.budget = int(task.needed * SMALLER)
    smaller = f"within {megabytes(task.budget)}" if task.budget else "with the other models unloaded"
    events.record("vae-retry", f"The {task.direction} ran out of memory, and runs again {smaller}.")


def _widen(path: _Path) -> None:
    """After NaN from finite input: a wider range, then more precision, then the VAE's own code."""
    task = path.task
    if task.direction == "encode":
        inputs.require_finite_pixels(task.given)
    if task.dtype != torch.float32:
        has_bf16 = task.dtype == torch.float16 and not task.limits.no_bf16 and host.supports_bf16(task.vae.device)
        failed, task.dtype = task.dtype, torch.bfloat16 if has_bf16 else torch.float32
        events.record(
            "vae-retry", f"The {task.direction} made NaN in {_name(failed)}, and runs again in {_name(task.dtype)}."
        )
    elif path.description is not None:
        path.description, path.reason = None, "the planned path made NaN"
        events.record("vae-retry", f"The {task.direction} made NaN in float32, and runs again through ComfyUI's code.")
    else:
        raise RuntimeError(
            f"The VAE made NaN from a sound input, even in float32. Its file may be damaged: download it again. "
            f"If another VAE fails to {task.direction} too, run the self-test in the XPU sidebar."
        )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _report(path: _Path, result: Tensor, seconds: float) -> str:
    task, peak = path.task, path.task.gauge.peak()
    if path.description is not None:
        how = f"Planned, exact {task.direction} ({path.family}, {_name(task.dtype)})"
    else:
        how = f"Fallback {task.direction} (the VAE's own code, {_name(task.dtype)}), because {path.reason}"
        how += ". This VAE may blend tiles itself" * getattr(task.vae, "handles_tiling", False)
    used = "" if peak is None else f"{megabytes(peak)} of "
    summary = f"{how}: {seconds:.2f} s, {used}a budget of {megabytes(task.allowed)}."
    events.record(
        task.direction,
        summary,
        path="fallback" if path.description is None else "planned",
        family=path.family,
        seconds=round(seconds, 3),
        peak_mb=peak and round(peak / MiB),
        budget_mb=round(task.allowed / MiB),
        shape=list(result.shape),
    )
    return summary
