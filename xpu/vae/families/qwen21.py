"""Qwen-Image 2.1: Wan 2.2's network over single pictures, with no patches and no taps in time."""

from __future__ import annotations

from typing import Any

from ..network import Network
from ..weights import Part
from . import wan22

NAME = "Qwen-Image 2.1"
PICTURES = True


def matches(vae: Part) -> bool:
    return wan22.has_layout(vae, taps=1)


def narrow(model: Any) -> Any:
    same = {name: getattr(model, name) for name in ("z_dim", "dim_mult", "temperal_downsample", "patch_size")}
    return type(model)(dim=4, dec_dim=4, image_channels=model.encoder.conv1.in_channels, temporal_kernel=1, **same)


def decoder(vae: Part) -> Network:
    return Network.of(wan22.decoder_layers(vae))


def encoder(vae: Part) -> Network:
    return Network.of(wan22.encoder_layers(vae))
