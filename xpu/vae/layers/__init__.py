"""The layers that a family describes its network in."""

from .attention import Attention
from .base import Layer, Layers
from .containers import AfterFirstFrame, Residual
from .convolution import Conv, Upsample
from .norms import Affine, GroupNorm, Noise, PixelNorm
from .shuffles import Pack, Unpack

__all__ = [
    "AfterFirstFrame",
    "Affine",
    "Attention",
    "Conv",
    "GroupNorm",
    "Layer",
    "Layers",
    "Noise",
    "Pack",
    "PixelNorm",
    "Residual",
    "Unpack",
    "Upsample",
]
