"""Keeps latents and the queue through a failure."""

from __future__ import annotations

from comfy_api.latest import io

from .. import guard
from . import crash, hooks, jobs
from .load import XPULoadRescuedLatent

NODES: list[type[io.ComfyNode]] = [XPULoadRescuedLatent]


def start() -> None:
    """Runs once, when ComfyUI loads the pack."""
    crash.recover()
    jobs.announce()
    if guard.enabled():
        hooks.install()
