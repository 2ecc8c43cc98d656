"""A GPU that has died: ComfyUI's worker lives through the clean-up, and the queue is set aside."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import comfy.model_management

from ...xpu import events
from ...xpu.device import accelerator, errors
from ...xpu.guard.patches import Patches
from . import jobs

LOST = "The GPU has stopped answering, and ComfyUI must be restarted before it can use it again."
# ComfyUI calls these round a failed node or between jobs, where an error hides the first one or ends its worker.
CLEAN_UP = {
    "comfy.model_management": ("soft_empty_cache", "unload_all_models", "reset_cast_buffers"),
    "comfy.model_prefetch": ("cleanup_prefetch_queues",),
    "execution": ("format_value",),  # prints the node's inputs for the report, which reads tensors from the device
}

shields = Patches()


def is_dead(error: Exception) -> bool:
    """The driver's other errors may or may not be the end, so the device is asked."""
    return errors.is_device_lost(error) or not accelerator.is_alive(comfy.model_management.get_torch_device())


def mourn() -> str:
    """Call it once the device is found dead. Returns what the user must know."""
    shield()
    events.record("device-lost", LOST)
    jobs.set_aside()
    return f"{LOST} {jobs.announce()}".strip()


def shield() -> None:
    for module, names in CLEAN_UP.items():
        for name in names:
            if hasattr(sys.modules.get(module), name):
                shields.wrap(sys.modules[module], name, _survive)


def _survive(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception as error:
        if not jobs.needs_restart:
            if not is_dead(error):
                raise
            mourn()
        return None
