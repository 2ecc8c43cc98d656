"""Sends ComfyUI's own VAE decode and encode through the engine, so that existing workflows get its budget."""

from __future__ import annotations

from typing import Any

import comfy.sd
from torch import Tensor

from ...xpu import events
from ...xpu.guard.patches import Patches


def install(patches: Patches) -> None:
    for name, through_engine in (("decode", _decode), ("encode", _encode)):
        owner = getattr(getattr(comfy.sd.VAE, name), "__globals__", None)
        if owner is vars(comfy.sd):
            patches.wrap(comfy.sd.VAE, name, through_engine)
        elif not patches.covers(comfy.sd.VAE, name):
            # The engine never calls the method that it replaces, so that pack's change would be lost.
            message = f"Another pack has changed ComfyUI's VAE {name}, so only the XPU Safe VAE nodes keep a budget."
            events.record("guard", message)


def _decode(_original: Any, vae: Any, samples_in: Tensor, vae_options: dict[str, Any] | None = None) -> Tensor:
    from ..vae import jobs

    return jobs.decode(vae, samples_in, vae_options=vae_options or {})


def _encode(_original: Any, vae: Any, pixel_samples: Tensor) -> Tensor:
    from ..vae import jobs

    return jobs.encode(vae, pixel_samples)
