"""Decodes and encodes for every caller, and says what ran."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...xpu import events
from ...xpu.device import accelerator, limits
from ...xpu.kernels import workarounds
from ...xpu.vae.recognise import Direction
from . import host, inputs, recovery
from .memory import Gauge, MiB, megabytes
from .path import Path
from .task import Task

_latest: Task | None = None
_latest_budget: int | None = None


class Outcome(NamedTuple):
    tensor: Tensor
    summary: str  # for the user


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
            path = Path(task, own_method)
            result = recovery.persist(path)
    finally:
        _latest, _latest_budget = None, task.allowed or _latest_budget
    task.show(1.0)
    return Outcome(result, " ".join(filter(None, (warning, _report(path, result, time.perf_counter() - start)))))


def _report(path: Path, result: Tensor, seconds: float) -> str:
    task, peak = path.task, path.task.gauge.peak()
    if path.description is not None:
        how = f"Planned, exact {task.direction} ({path.family}, {task.precision})"
    else:
        how = f"Fallback {task.direction} (the VAE's own code, {task.precision}), because {path.reason}"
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
