"""Registers the pack's parts with ComfyUI. Each part lists its NODES and has a start()."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from . import diagnostics, guard, panel, rescue, vae

PARTS = (vae, guard, rescue, diagnostics, panel)


class XPUSafe(ComfyExtension):
    async def on_load(self) -> None:
        for part in PARTS:
            part.start()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [node for part in PARTS for node in part.NODES]
