"""Keeps latents and the queue through a failure."""

from __future__ import annotations

from comfy_api.latest import io

from ..compatibility import tolerated
from . import crash, hooks, jobs
from .load import XPULoadRescuedLatent

NODES: list[type[io.ComfyNode]] = [XPULoadRescuedLatent]


def start() -> None:
    """Runs once, when ComfyUI loads the pack."""
    crash.recover()
    jobs.announce()
    with tolerated("guard", "attention runs unguarded"):
        from .. import guard

        if guard.enabled():
            hooks.install()
