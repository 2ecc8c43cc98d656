"""Keeps latents and the queue through a failure."""

from __future__ import annotations

from comfy_api.latest import io

NODES: list[type[io.ComfyNode]] = []


def start() -> None:
    """Runs once, when ComfyUI loads the pack."""
