"""A GPU that has died: ComfyUI's worker lives through the clean-up, and the queue is set aside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...xpu import events
from ...xpu.device import accelerator
from ..host import lifecycle, memory
from . import saved_queue

LOST = "The GPU has stopped answering, and ComfyUI must be restarted before it can use it again."


def is_lost(error: Exception) -> bool:
    """An error's words may be about another device, or a full one, so the GPU is asked."""
    return not accelerator.is_alive(memory.device(), after=error)


def handle() -> str:
    """Call it once the device is found lost. Returns what the user must know."""
    lifecycle.hold("lost device", "clean-up")
    events.record("device-lost", LOST)
    saved_queue.set_aside()
    return f"{LOST} {saved_queue.announce()}".strip()


def survive(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception as error:
        if not saved_queue.needs_restart:
            if not is_lost(error):
                raise
            handle()
        return None
