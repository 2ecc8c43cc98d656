"""Registers the pack's parts with ComfyUI. Each part is a package that lists its NODES and has a start()."""

from __future__ import annotations

import importlib

from comfy_api.latest import ComfyExtension, io

from .compatibility import tolerated

# Each part, and what the user goes without when it fails.
PARTS = {
    "vae": "the safe decode and encode nodes are missing",
    "guard": "attention runs unguarded",
    "rescue": "the latent of a failed decode is not kept",
    "diagnostics": "the report comes only from doctor.py",
    "panel": "the XPU sidebar is empty",
}


class XPUSafe(ComfyExtension):
    async def on_load(self) -> None:
        self.nodes: list[type[io.ComfyNode]] = []
        for name, consequence in PARTS.items():
            with tolerated(name, consequence):
                part = importlib.import_module(f".{name}", __package__)
                for node in part.NODES:
                    with tolerated(node.__name__, f"the node {node.__name__} is missing"):
                        node.GET_SCHEMA()  # ComfyUI drops every later node when one schema raises
                        self.nodes.append(node)
                part.start()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return self.nodes
