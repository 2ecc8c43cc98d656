"""The VAE families with a planned path. Each module describes layers, and holds no schedule."""

from __future__ import annotations

from typing import Any

from . import hunyuan, hunyuan15, ltx, qwen21, stable_diffusion, wan21, wan22

# Each has NAME, matches(part), narrow(model), decoder(part) and perhaps encoder(part). `narrow` builds the same
# network from ComfyUI's own classes with few channels, for the first-use check. PICTURES says that ComfyUI's
# code takes no axis of frames.
FAMILIES: tuple[Any, ...] = (stable_diffusion, wan21, wan22, qwen21, ltx, hunyuan, hunyuan15)
