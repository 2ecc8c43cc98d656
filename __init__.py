"""XPU Safe: ComfyUI's entry point. Importing it loads neither ComfyUI nor torch."""

from __future__ import annotations

from typing import Any


async def comfy_entrypoint() -> Any:
    from .nodes.extension import XPUSafe

    return XPUSafe()
