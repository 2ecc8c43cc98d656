"""Caps this process's share of a GPU that others use."""

from __future__ import annotations

import comfy.model_management
import folder_paths

from ...xpu import events, settings
from ...xpu.runtime import accelerator

_share = 100
_withheld = 0  # bytes added to ComfyUI's own reserve


def apply_settings() -> None:
    """torch enforces the cap. ComfyUI cannot see it, so the rest also joins the memory that ComfyUI leaves free."""
    global _share, _withheld
    share = settings.load(folder_paths.get_user_directory()).memory_share
    device = comfy.model_management.get_torch_device()
    backend = accelerator.backend(device)
    if share == _share or backend is None:
        return
    withheld = accelerator.properties(device).total_memory * (100 - share) // 100
    comfy.model_management.EXTRA_RESERVED_VRAM += withheld - _withheld
    _share, _withheld = share, withheld
    if hasattr(backend, "set_per_process_memory_fraction"):
        backend.set_per_process_memory_fraction(share / 100, device)
        events.record("memory-share", f"ComfyUI may use {share}% of the GPU's memory.")
    else:
        events.record("memory-share", f"ComfyUI plans for {share}% of the GPU's memory. A hard cap needs torch 2.10.")
