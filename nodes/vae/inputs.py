"""Checks what a VAE is given, so that a mistake gets a plain message before any work starts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...xpu import events


class BadInput(ValueError):
    pass


def latent(vae: Any, given: Tensor) -> Tensor:
    if vae.latent_dim == 2 and given.ndim == 5:
        given = given[:, :, 0]
    if given.ndim < 4 or given.numel() == 0:
        raise BadInput(f"This latent holds no picture: its shape is {tuple(given.shape)}.")
    return given


def fits(vae: Any, given: Tensor) -> bool:
    return given.ndim == vae.latent_dim + 2 and given.shape[1] == vae.latent_channels


def mismatch(vae: Any, given: Tensor) -> BadInput:
    kinds = {4: "picture", 5: "video"}
    return BadInput(
        f"This latent does not fit this VAE. The latent is a {kinds.get(given.ndim, 'strange')} latent with "
        f"{given.shape[1]} channels, and the VAE takes {kinds[vae.latent_dim + 2]} latents with {vae.latent_channels}. "
        "Connect the VAE that belongs to the model which made the latent."
    )


def finite_items(given: Tensor) -> tuple[Tensor, str]:
    """The batch without its spoilt items, and a sentence that names them."""
    good = given.flatten(1).sum(1, dtype=torch.float32).isfinite().tolist()
    if all(good):
        return given, ""
    cause = "the fault came before the decode, in sampling"
    if not any(good):
        raise BadInput(f"The latent holds NaN or infinite values, so {cause}. No decoder can make a picture of it.")
    bad = ", ".join(str(number) for number, is_good in enumerate(good, 1) if not is_good)
    message = f"Left out of the batch of {len(good)}: number {bad}. That latent holds NaN, so {cause}."
    events.record("bad-latent", message)
    return given[[index for index, is_good in enumerate(good) if is_good]], message


def pixels(vae: Any, given: Tensor) -> Tensor:
    if given.ndim not in (4, vae.latent_dim + 2) or given.numel() == 0:
        raise BadInput(f"This VAE cannot encode an image of shape {tuple(given.shape)}.")
    if vae.crop_input and min(given.shape[-3:-1]) < (least := vae.spacial_compression_encode()):
        rows, columns = given.shape[-3:-1]
        raise BadInput(f"The image is {columns}x{rows}, and this VAE needs at least {least}x{least}.")
    if given.shape[-1] < vae.output_channels and vae.pad_channel_value is None:
        raise BadInput(f"The image has {given.shape[-1]} channels, and this VAE needs {vae.output_channels}.")
    return given


def require_finite_pixels(given: Tensor) -> None:
    if not given.sum(dtype=torch.float32).isfinite():
        raise BadInput("The image holds NaN or infinite values, so the fault came before the encode.")
