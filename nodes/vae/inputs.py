"""What can be wrong with a VAE's input: a shape that it does not take, or NaN."""

from __future__ import annotations

import itertools
import math
from typing import Any

from torch import Tensor

from ...xpu import events
from ...xpu.kernels import finite
from .task import Task

BEFORE = "the fault came before the decode, in sampling"


class BadInput(ValueError):
    pass


def misfit(task: Task) -> str:
    """A sentence for the user, where the input is not of the shape that the VAE states."""
    vae, given = task.vae, task.given
    if task.direction == "decode":
        return latent_misfit(vae, given)
    if given.ndim not in (4, vae.latent_dim + 2) or given.numel() == 0:
        return f"This VAE cannot encode an image of shape {tuple(given.shape)}."
    (rows, columns, channels), least = given.shape[-3:], vae.spacial_compression_encode()
    if vae.crop_input and min(rows, columns) < least:
        return f"The image is {columns}x{rows}, and this VAE needs at least {least}x{least}."
    if channels < vae.output_channels and vae.pad_channel_value is None:
        return f"The image has {channels} channels, and this VAE needs {vae.output_channels}."
    return ""


def latent_misfit(vae: Any, given: Tensor) -> str:
    if given.ndim < 4 or given.numel() == 0:
        return f"This latent holds no picture: its shape is {tuple(given.shape)}."
    if given.ndim == vae.latent_dim + 2 and given.shape[1] == vae.latent_channels:
        return ""
    kinds = {4: "picture", 5: "video"}
    return (
        f"This latent does not fit this VAE. The latent is a {kinds.get(given.ndim, 'strange')} latent with "
        f"{given.shape[1]} channels, and the VAE takes {kinds[vae.latent_dim + 2]} latents with {vae.latent_channels}. "
        "Connect the VAE that belongs to the model which made the latent."
    )


def require_usable(latent: Tensor) -> None:
    if latent.ndim in (4, 5) and latent.numel() and not _good(latent).any():
        raise BadInput(f"The latent holds NaN or infinite values, so {BEFORE}. No decoder can make a picture of it.")


def _good(latent: Tensor) -> Tensor:
    """By item and frame."""
    return finite.along(latent if latent.ndim == 5 else latent[:, :, None], 0, 2)


class Spoilt:
    """A latent's items and frames that hold NaN. They keep their places, harm no others, and come out black."""

    def __init__(self, latent: Tensor) -> None:
        self.good = _good(latent).tolist() if latent.ndim in (4, 5) and not finite.throughout(latent) else []
        self.mended = latent.clone() if self.good else latent
        for item, frames in zip(self.mended, self.good, strict=False):
            usable = [number for number, is_good in enumerate(frames) if is_good]
            if usable:  # the nearest good frame disturbs its neighbours least
                nearest = [min(usable, key=lambda good: abs(good - number)) for number in range(len(frames))]
                item.copy_(item[:, nearest] if latent.ndim == 5 else item)
            else:
                item.zero_()

    def blacken(self, pictures: Tensor) -> str:
        """Returns a sentence that names them."""
        if not self.good:
            return ""
        names, black = [], min(0.0, pictures.min().item())
        for number, (item, frames) in enumerate(zip(pictures, self.good, strict=False), 1):
            of_batch = f"number {number} of the batch of {len(self.good)}"
            if not any(frames):
                item.fill_(black)
                names.append(of_batch)
                continue
            step = (len(frames) - 1) / max(1, len(item) - 1)  # the first frame has a latent frame to itself
            kept = [frames[math.ceil(round(frame * step, 6))] for frame in range(len(item))]
            for run in (
                list(run) for is_good, run in itertools.groupby(range(len(item)), kept.__getitem__) if not is_good
            ):
                item[run[0] : run[-1] + 1] = black
                names.append(f"frames {run[0] + 1} to {run[-1] + 1}" + f" of {of_batch}" * (len(self.good) > 1))
        message = f"Black in the result: {', '.join(names)}. The latent holds NaN there, so {BEFORE}."
        events.warn("bad-latent", message)
        return message
