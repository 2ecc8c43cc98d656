"""What ComfyUI's queue is doing, and how its jobs ended."""

from __future__ import annotations

import time
from typing import Any

import comfy.model_management
from server import PromptServer

UNLOAD_TIME_LIMIT = 30  # seconds
RECENT = 20  # jobs
LONGEST_MESSAGE = 20_000


def waiting() -> int:
    """Jobs that run or wait."""
    return int(PromptServer.instance.prompt_queue.get_tasks_remaining())


def _endings() -> list[tuple[str, dict[str, Any]]]:
    """(event, details) for recent jobs, oldest first. A job that only showed this report does not count."""
    history = PromptServer.instance.prompt_queue.get_history(max_items=RECENT).values()
    worked = (
        job
        for job in history
        if any(node.get("class_type") not in ("XPUDiagnostics", "PreviewAny") for node in job["prompt"][2].values())
    )
    messages = (message for job in worked for message in (job["status"] or {}).get("messages", ()))
    return [(event, details) for event, details in messages if event in ("execution_success", "execution_error")]


def any_succeeded() -> bool:
    return any(event == "execution_success" for event, _ in _endings())


def last_failure() -> str | None:
    """The last job's error, as a console would show it; None if it ended well."""
    endings = _endings()
    if not endings or endings[-1][0] != "execution_error":
        return None
    error = endings[-1][1]
    last_line = f"{error['exception_type']}: {error['exception_message']}"[:LONGEST_MESSAGE]
    return "".join(["Traceback (most recent call last):\n", *error["traceback"], last_line])


def unload_models() -> None:
    """ComfyUI's worker does it, as for the Unload Models button: no other thread may."""
    if comfy.model_management.current_loaded_models:
        PromptServer.instance.prompt_queue.set_flag("unload_models", True)
    deadline = time.monotonic() + UNLOAD_TIME_LIMIT
    while comfy.model_management.current_loaded_models and not waiting() and time.monotonic() < deadline:
        time.sleep(0.05)
