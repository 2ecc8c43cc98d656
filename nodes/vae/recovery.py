"""Tries a job again where that can help: in less memory, or in more precision."""

from __future__ import annotations

import gc

import torch
from torch import Tensor

from ...xpu import events
from ...xpu.device import accelerator, errors
from . import host, inputs
from .memory import TooLarge, megabytes
from .path import Path
from .task import Task

SMALLER = 0.6  # the next budget after running out of memory, as a share of what the attempt meant to use
MOST_RETRIES = 8


def persist(path: Path) -> Tensor:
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


def _widen(path: Path) -> None:
    """After NaN from finite input: a wider range, then more precision, then the VAE's own code."""
    task = path.task
    if task.direction == "encode":
        inputs.require_finite_pixels(task.given)
    if task.dtype != torch.float32:
        has_bf16 = task.dtype == torch.float16 and not task.limits.no_bf16 and host.supports_bf16(task.vae.device)
        failed, task.dtype = task.precision, torch.bfloat16 if has_bf16 else torch.float32
        events.record("vae-retry", f"The {task.direction} made NaN in {failed}, and runs again in {task.precision}.")
    elif path.description is not None:
        path.fall_back("the planned path made NaN")
        events.record("vae-retry", f"The {task.direction} made NaN in float32, and runs again through ComfyUI's code.")
    else:
        raise RuntimeError(
            f"The VAE made NaN from a sound input, even in float32. Its file may be damaged: download it again. "
            f"If another VAE fails to {task.direction} too, run the self-test in the XPU sidebar."
        )
