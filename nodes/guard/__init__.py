"""The attention guard and the NaN check."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from . import switch
from .node import XPUSafeAttention
from .switch import enabled, status

__all__ = ["NODES", "enabled", "start", "status"]

NODES: list[type[io.ComfyNode]] = [XPUSafeAttention]


def start() -> None:
    """Runs once, when ComfyUI loads the pack."""
    from server import PromptServer

    switch.refresh()
    if server := getattr(PromptServer, "instance", None):
        server.add_on_prompt_handler(_on_prompt)


def _on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    switch.notice()
    return request
