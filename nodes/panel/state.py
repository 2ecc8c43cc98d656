"""What the sidebar polls for. Nothing here queues work on the GPU, so a busy or dead one cannot hold it up."""

from __future__ import annotations

import dataclasses
from typing import Any

import psutil
from comfy.model_management import get_torch_device
from server import PromptServer

from ...xpu import events
from ...xpu.runtime import accelerator
from .. import compatibility

MiB = 2**20


def snapshot() -> dict[str, Any]:
    """An entry whose part of the pack has failed is left out."""
    state: dict[str, Any] = {"events": [dataclasses.asdict(event) for event in events.recent()]}
    readers = {"panel": _queue, "diagnostics": _diagnostics, "guard": _guard, "rescue": _rescue, "vae": _budget}
    for part, read in readers.items():
        with compatibility.tolerated(part, "the XPU sidebar shows less"):
            state |= read()
    return {**state, "failures": dict(compatibility.failures)}


def _queue() -> dict[str, Any]:
    return {"busy": PromptServer.instance.prompt_queue.get_tasks_remaining() > 0}


def _diagnostics() -> dict[str, Any]:
    from ...xpu.diagnosis.logs import MAX_BYTES
    from ..diagnostics import service

    return {"self_test": service.self_test_status(), "memory": _memory(service.telemetry()), "log_limit": MAX_BYTES}


def _guard() -> dict[str, Any]:
    from ..guard import status

    return {"guard": status()["why"]}


def _rescue() -> dict[str, Any]:
    from ..rescue import crash, jobs, shelf

    return {"rescue": {"latents": shelf.entries(), "queue": jobs.saved(), "crash": crash.last()}}


def _budget() -> dict[str, Any]:
    from ..vae.jobs import current_budget

    budget = current_budget()
    return {"budget_mb": budget / MiB if budget else None}


def _memory(driver: dict[str, Any]) -> dict[str, Any]:
    """The driver says what all programs hold, and torch's allocator what ComfyUI does."""
    device = get_torch_device()
    total, used, own = driver["memory_total_mb"], driver["memory_used_mb"], None
    on_gpu = device.type != "cpu"
    if backend := accelerator.backend(device):
        total = total or accelerator.properties(device).total_memory / MiB
        own = backend.memory_reserved(device) / MiB
    elif not on_gpu:
        ram = psutil.virtual_memory()
        total, used, own = ram.total / MiB, (ram.total - ram.available) / MiB, psutil.Process().memory_info().rss / MiB
    others = None if used is None or own is None else max(0, used - own)
    sensors = {name: driver[name] for name in ("temperature_c", "load_percent", "power_w")}
    return {"on_gpu": on_gpu, "total_mb": total, "used_mb": used, "comfyui_mb": own, "others_mb": others, **sensors}
