"""The layers that a family describes its network in."""

from .attention import Attention
from .base import Layer, Layers
from .containers import AfterFirstFrame, InFloat32, Residual
from .convolution import Conv, Upsample
from .norms import Affine, GroupNorm, Noise, PixelNorm
from .shuffles import Pack, Unpack

__all__ = [
    "Affine",
    "AfterFirstFrame",
    "Attention",
    "Conv",
    "GroupNorm",
    "InFloat32",
    "Layer",
    "Layers",
    "Noise",
    "Pack",
    "PixelNorm",
    "Residual",
    "Unpack",
    "Upsample",
]
