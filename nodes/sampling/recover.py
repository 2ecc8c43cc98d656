"""Redoes an encoder's or an upscaler's call that ran out of memory, after making room."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from ...xpu import events
from ...xpu.device import accelerator, errors
from ..host import memory, server, weights
from . import fit


def recovering(name: str, patcher: Any, work: Callable[[], Any], undo: Callable[[], None]) -> Any:
    """First other models leave the card, and then the weights of this one, which its `work` loads."""
    for remedy in ("other models", "its own weights"):
        with _trying(name, remedy, lambda model: model is patcher):
            return work() if remedy == "other models" else _after(undo, work)
    with weights.advised(lambda _: weights.EVERYTHING):
        return _after(undo, work)


def upscale(original: Callable[..., Any], upscaler: Any, *args: Any, **kwargs: Any) -> Any:
    """One tile. If making room does not help, ComfyUI takes smaller tiles, but only for torch's own error."""
    with _trying("upscaler", "other models", lambda model: model.model is upscaler.model):
        return original(upscaler, *args, **kwargs)
    try:
        return original(upscaler, *args, **kwargs)
    except RuntimeError as error:
        if _is_recoverable(error):
            raise torch.OutOfMemoryError(str(error)) from error
        raise


def _after(undo: Callable[[], None], work: Callable[[], Any]) -> Any:
    undo()
    return work()


@contextlib.contextmanager
def _trying(name: str, remedy: str, is_kept: Callable[[Any], bool]) -> Any:
    try:
        yield
    except RuntimeError as error:
        if not _is_recoverable(error):
            raise
        sampling = run.models if (run := fit.running.get()) else []
        weights.unload_others(lambda model: is_kept(model) or model in sampling)
        events.record("fit-retry", f"The {name} ran out of GPU memory. It was run again with {remedy} off the GPU.")


def _is_recoverable(error: RuntimeError) -> bool:
    """Another thread must not unload what the job is using."""
    is_ours = errors.is_out_of_memory(error) and not weights.is_managed_elsewhere() and not server.in_background()
    return is_ours and accelerator.is_alive(memory.device(), error)
