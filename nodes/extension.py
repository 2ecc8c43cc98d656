"""Registers the pack with ComfyUI. Each package lists its NODES, and may have a start()."""

from __future__ import annotations

import importlib

from comfy_api.latest import ComfyExtension, io

from .host.compatibility import tolerated

# Each package, and what the user goes without when it fails.
PARTS = {
    "vae": "the safe decode and encode nodes are missing",
    "sampling": "the safe attention node is missing",
    "rescue": "the latent of a failed decode is not kept",
    "panel": "the XPU sidebar is empty, and the report comes only from doctor.py",
    "host.lifecycle": "the guard is off",
}


class XPUSafe(ComfyExtension):
    async def on_load(self) -> None:
        self.nodes: list[type[io.ComfyNode]] = []
        for name, consequence in PARTS.items():
            with tolerated(name, consequence):
                part = importlib.import_module(f".{name}", __package__)
                for node in getattr(part, "NODES", ()):
                    with tolerated(node.__name__, f"the node {node.__name__} is missing"):
                        node.GET_SCHEMA()  # ComfyUI drops every later node when one schema raises
                        self.nodes.append(node)
                if hasattr(part, "start"):
                    part.start()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return self.nodes
