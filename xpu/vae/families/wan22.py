"""Wan 2.2 (5B): Wan 2.1's blocks with a shortcut round each level, over 2x2 patches of pixels."""

from __future__ import annotations

from typing import Any

import torch

from ..layers import Layer, Pack, Residual, Unpack
from ..network import Network
from ..weights import Part
from . import wan21

NAME = "Wan 2.2"


def has_layout(vae: Part, taps: int) -> bool:
    if "decoder.middle.0.residual.0.gamma" not in vae or "decoder.upsamples.0.upsamples" not in vae:
        return False
    return vae["decoder.conv1"].module.kernel_size == (taps, 3, 3)


def matches(vae: Part) -> bool:
    return has_layout(vae, taps=3)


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


def decoder_layers(vae: Part) -> list[Layer]:
    return wan21.decoder_round(vae, wan21.steps(vae["decoder.upsamples"], _up))


def encoder_layers(vae: Part) -> list[Layer]:
    return wan21.encoder_round(vae, wan21.steps(vae["encoder.downsamples"], _down))


def decoder(vae: Part) -> Network:
    patches = Unpack.of(torch.arange(vae["decoder.head.2"].module.out_channels), "ctwh", 1, 2)
    return Network.of([*decoder_layers(vae), patches])


def encoder(vae: Part) -> Network:
    return Network.of([Pack("ctwh", 1, 2, vae["encoder.conv1"].module.in_channels), *encoder_layers(vae)])
