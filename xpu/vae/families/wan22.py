"""Wan 2.2 (5B): Wan 2.1's blocks with a shortcut round each level, over 2x2 patches of pixels."""

from __future__ import annotations

from typing import Any

import torch

from ..layers import Layer, Pack, Residual, Unpack
from ..network import Network
from ..weights import Part
from . import wan21

NAME = "Wan 2.2"


def matches(vae: Part) -> bool:
    if "decoder.middle.0.residual.0.gamma" not in vae or "decoder.upsamples.0.upsamples" not in vae:
        return False
    return vae["decoder.conv1"].module.kernel_size == (3, 3, 3)  # newer ComfyUI builds picture VAEs from it too


def narrow(model: Any) -> Any:
    return type(model)(dim=8, dec_dim=8, z_dim=model.z_dim, temperal_downsample=model.temperal_downsample)


def _up(level: Part) -> list[Layer]:
    body = wan21.steps(level["upsamples"])
    if "avg_shortcut" not in level:
        return body
    skip = level["avg_shortcut"].module
    channels = torch.arange(skip.in_channels).repeat_interleave(skip.repeats)
    return [Residual(tuple(body), (Unpack.of(channels, "cthw", skip.factor_t, skip.factor_s),))]


def _down(level: Part) -> list[Layer]:
    skip = level["avg_shortcut"].module
    pack = Pack("cthw", skip.factor_t, skip.factor_s, skip.out_channels)
    return [Residual(tuple(wan21.steps(level["downsamples"])), (pack,))]


def decoder(vae: Part) -> Network:
    layers = wan21.decoder_round(vae, wan21.steps(vae["decoder.upsamples"], _up))
    return Network.of([*layers, Unpack.of(torch.arange(vae["decoder.head.2"].module.out_channels), "ctwh", 1, 2)])


def encoder(vae: Part) -> Network:
    patches = Pack("ctwh", 1, 2, vae["encoder.conv1"].module.in_channels)
    return Network.of([patches, *wan21.encoder_round(vae, wan21.steps(vae["encoder.downsamples"], _down))])
