"""Caps this process's share of a GPU that others use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import comfy.model_management as management
import folder_paths
import torch

from ...xpu import events, settings
from ...xpu.device import accelerator
from ...xpu.guard.patches import Patches

_share = 100
_patches = Patches()


def apply_settings() -> None:
    """torch enforces the cap. ComfyUI is told of it too, or it would load models until torch refused."""
    global _share
    share = settings.load(folder_paths.get_user_directory()).memory_share
    device = management.get_torch_device()
    backend = accelerator.backend(device)
    if share == _share or backend is None:
        return
    _share, allowed = share, accelerator.properties(device).total_memory * share // 100

    def within_share(count: Callable[..., Any], dev: torch.device | None = None, torch_free_too: bool = False) -> Any:
        free, cached = count(dev, True)
        if (dev or management.get_torch_device()) == device:
            free = max(0, min(free, allowed - backend.memory_allocated(device)))
        return (free, min(free, cached)) if torch_free_too else free

    _patches.remove()
    if share < 100:
        _patches.wrap(management, "get_free_memory", within_share)
    if hasattr(backend, "set_per_process_memory_fraction"):
        backend.set_per_process_memory_fraction(share / 100, device)
        events.record("memory-share", f"ComfyUI may use {share}% of the GPU's memory.")
    else:
        events.record("memory-share", f"ComfyUI plans for {share}% of the GPU's memory. A hard cap needs torch 2.10.")
