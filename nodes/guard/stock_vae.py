"""Sends ComfyUI's own VAE decode and encode through the engine, so that existing workflows get its budget."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import comfy.sd
import latent_preview
from torch import Tensor

from ...xpu.guard.patches import Patches


def install(patches: Patches) -> None:
    patches.wrap(comfy.sd.VAE, "decode", _decode)
    patches.wrap(comfy.sd.VAE, "encode", _encode)
    patches.wrap(latent_preview.TAEHVPreviewerImpl, "decode_latent_to_preview", _preview)


def _preview(original: Callable[..., Any], previewer: Any, *args: Any) -> Any:
    """A video preview decodes at each sampling step. As a job, that would take over the sampler's progress bar."""
    previewer.taesd.xpu_safe_bypass = True
    return original(previewer, *args)


def _decode(
    original: Callable[..., Tensor], vae: Any, samples_in: Tensor, vae_options: Any = None, **options: Any
) -> Tensor:
    if vae_options:
        options["vae_options"] = vae_options
    return _perform(original, vae, "decode", samples_in, options)


def _encode(original: Callable[..., Tensor], vae: Any, pixel_samples: Tensor, **options: Any) -> Tensor:
    return _perform(original, vae, "encode", pixel_samples, options)


def _perform(
    original: Callable[..., Tensor], vae: Any, direction: Literal["decode", "encode"], given: Tensor, options: Any
) -> Tensor:
    """Where another pack changed the method before us, its code still runs, within the budget."""
    from ..vae import jobs

    is_stock = getattr(original, "__globals__", None) is vars(comfy.sd)
    return jobs.perform(vae, direction, given, options=options, own_method=None if is_stock else original).tensor
