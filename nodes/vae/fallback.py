"""The fallback path: the VAE's own code, with attention chunked and oversized operations split."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...xpu.kernels.attention_tiles import LARGEST_WORKSPACE
from ...xpu.kernels.bounded import Bounded
from . import host, memory
from .memory import MiB
from .task import Result, Task

# A residual block holds about this many tensors of its largest size at once.
TENSORS_ALIVE = 6
# Below this, strips would be so thin that the job never ended.
LEAST_BUDGET = 8 * MiB


def attempt(task: Task, method: Callable[..., Tensor]) -> Result:
    """`method` is the VAE's decode or encode, unbound."""
    vae, direction, given = task.vae, task.direction, task.given
    if task.budget is not None and task.budget < LEAST_BUDGET:
        raise memory.TooLarge(f"This {direction} does not fit {memory.megabytes(task.budget)}. Use a smaller size.")
    shape, output = _sizes(task)
    memory.require_ram(output, "The result")
    wanted = host.estimate(vae, direction, shape) * task.dtype.itemsize // vae.vae_dtype.itemsize
    host.load(vae, min(wanted, task.budget or wanted))
    task.allowed = max(LEAST_BUDGET, memory.allowance(vae, task.budget, output).budget)
    task.needed = min(wanted, task.allowed)

    limits = task.limits
    if task.budget or wanted > task.allowed:
        limits = replace(limits, tensor_bytes=min(limits.tensor_bytes, task.allowed // TENSORS_ALIVE))
    workspace = min(task.allowed // 4, LARGEST_WORKSPACE)
    stays = limits.admits(output // 4, 4) and output <= task.allowed // 2
    view = host.untiled(vae, direction, task.dtype, vae.output_device if stays else torch.device("cpu"))
    widen = vae.vae_dtype if task.dtype != vae.vae_dtype else None
    together = max(1, task.allowed // max(wanted, 1)) if _items_are_apart(task, shape) else len(given)

    task.gauge.start(task.needed)
    results = []
    with host.chunked_attention(vae.first_stage_model, workspace):
        for index, items in enumerate(given.split(together)):
            task.show(index * together / len(given))
            with Bounded(vae.device, limits, workspace, widen):
                results.append(method(view, items.clone() if direction == "decode" else items, **task.options))
    result = results[0] if len(results) == 1 else torch.cat(results)
    return Result(result, bool(result.sum(dtype=torch.float32).isfinite()))


def _items_are_apart(task: Task, shape: torch.Size) -> bool:
    """Not where the batch is the frames of a clip, as it is to SVD's decoder."""
    vae = task.vae
    if vae.latent_dim == 3:
        return len(shape) == 5 and shape[0] == len(task.given)
    return not any(isinstance(module, torch.nn.Conv3d) for module in vae.first_stage_model.modules())


def _sizes(task: Task) -> tuple[torch.Size, int]:
    """The shape that ComfyUI's estimate takes, and about how many bytes the result has."""
    vae, given = task.vae, task.given
    if task.direction == "encode":
        pixels: Any = given.movedim(-1, 1)
        if vae.latent_dim == 3 and given.ndim == 4:
            pixels = pixels.unsqueeze(2) if vae.not_video else pixels.movedim(1, 0).unsqueeze(0)
        return pixels.shape, 0
    grow = vae.upscale_ratio
    frames = grow[0](given.shape[2]) if isinstance(grow, tuple) else 1
    pixels = len(given) * frames * given.shape[-2] * given.shape[-1] * vae.spacial_compression_decode() ** 2
    return given.shape, int(pixels) * vae.output_channels * host.output_dtype(vae).itemsize
