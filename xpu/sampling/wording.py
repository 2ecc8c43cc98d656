"""Says what was done to fit a job, or why it does not fit, in the user's units."""

from __future__ import annotations

import math
from typing import NamedTuple

from .need import Need

# Some of a need does not shrink with the picture.
CAUTION = 0.85


class Picture(NamedTuple):
    latent: tuple[int, ...]
    pixels: int  # to a side of the latent
    frames: float | None  # to a latent frame, if ComfyUI says

    @property
    def length(self) -> int:
        return self.latent[2] if len(self.latent) == 5 else 1

    def size(self, share: float = 1.0) -> str:
        """Of so much of the area."""
        unit = 1 if share == 1 else 2  # models work on patches of 2 by 2
        height, width = (max(1, int(side * math.sqrt(share) / unit)) * unit * self.pixels for side in self.latent[-2:])
        return f"{width}\N{MULTIPLICATION SIGN}{height}"

    def duration(self, length: int) -> str:
        if self.frames is None:
            return "this video" if length == self.length else f"{length / self.length:.0%} of the length"
        return f"{math.ceil((length - 1) * self.frames) + 1} frames"

    def __str__(self) -> str:
        if len(self.latent) < 4:
            return "this job"
        one = self.duration(self.length) if self.length > 1 else self.size()
        return one if self.latent[0] == 1 else f"a batch of {self.latent[0]} at {one}"


def done(picture: Picture, kept: int, size: int, in_pieces: bool, one_by_one: bool) -> str:
    """Empty for a job that ran as it would without the pack."""
    means = " and ".join(["its largest layers in pieces"] * in_pieces + ["the prompts one after another"] * one_by_one)
    if kept >= size:
        return means and f"To make room for {picture}, the model ran {means}."
    said = f"Kept {_gigabytes(kept)} of {_gigabytes(size)} GB of the model on the GPU to make room for {picture}."
    return f"{said} It ran {means}." if means else said


def too_large(picture: Picture, need: Need, free: float, total: int, share: float, largest_tensor: float) -> str:
    """`share` is the part of the job that would fit."""
    share *= CAUTION
    batch, length = int(picture.latent[0] * share), int(picture.length * share)
    smaller = [f"a batch of {batch}"] * (batch > 0) + [picture.duration(length)] * (length > 0)
    smaller += [picture.size(share) if len(picture.latent) > 3 else f"{share:.0%} of the length"] * (share > 0)
    limit = ""
    if need.largest > largest_tensor:
        limit = f" It also needs one block of {_gigabytes(need.largest)} GB, and this GPU gives less than 4 at a time."
    advice = f"What would fit: {', or '.join(smaller)}." if smaller else "Close other programs that use the GPU."
    return (
        f"Sampling {picture} needs {_gigabytes(need.reserved)} GB, even in pieces. "
        f"The GPU has {_gigabytes(total)} GB, of which {_gigabytes(free)} can be freed.{limit} "
        f"The job goes on, and may be very slow or fail. {advice}"
    )


def _gigabytes(size: float) -> str:
    return f"{size / 2**30:.1f}"
