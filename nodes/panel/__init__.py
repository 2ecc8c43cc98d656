"""The sidebar's routes."""

from __future__ import annotations

from comfy_api.latest import io

NODES: list[type[io.ComfyNode]] = []


def start() -> None:
    """Runs once, when ComfyUI loads the pack."""
