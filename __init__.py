"""XPU Safe: ComfyUI's entry point. Importing it loads neither ComfyUI nor torch."""

from __future__ import annotations

import logging
from typing import Any


async def comfy_entrypoint() -> Any:
    from .nodes.extension import XPUSafe

    return XPUSafe()


def __getattr__(name: str) -> dict[str, Any]:
    """ComfyUI looks for NODE_CLASS_MAPPINGS first. An empty one hides the entry point from a host that is too old."""
    if name == "NODE_CLASS_MAPPINGS":
        from .nodes.host import compatibility

        if refusal := compatibility.refusal():
            logging.getLogger(__name__).warning(refusal)
            return globals().setdefault(name, {})  # it is asked for several times
    raise AttributeError(name)
