"""HunyuanVideo 1.0: Stable Diffusion's decoder in three dimensions, with GroupNorm per chunk of frames."""

from __future__ import annotations

from typing import Any

import torch

from ..layers import Conv, InFloat32, Layer, Unpack, Upsample
from ..network import Network, section
from ..weights import Part
from . import ldm

NAME = "HunyuanVideo"
CHUNK = 2  # the latent frames that ComfyUI decodes at a time


def matches(vae: Part) -> bool:
    return "decoder.conv_in.conv" in vae and "decoder.z_shape" in vae and "post_quant_conv" in vae


def narrow(model: Any) -> Any:
    return ldm.narrow_kl(model, conv3d=True, time_compress=4)


def decoder(vae: Part) -> Network:
    net = vae["decoder"]
    whole = [InFloat32((Conv.of(vae["post_quant_conv"]), ldm.conv(net["conv_in"]))), *ldm.middle(net["mid"])]
    chunked: list[Layer] = []
    for level in reversed(list(net["up"])):
        chunked += map(ldm.block, level["block"])
        if "upsample" in level:
            upsample = ldm.conv(level["upsample.conv"], Upsample)
            if level["upsample"].module.scale_factor == 2:  # in time too
                chunked.append(Unpack.of(torch.arange(upsample.outputs).repeat(2), "thwc", 2, 1))
            chunked.append(upsample)
    return Network((section(whole), section(chunked + ldm.activated(net["norm_out"], net["conv_out"]), CHUNK)))
