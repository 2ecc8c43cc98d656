"""HunyuanVideo 1.5: per-pixel norms, and upsampling by unpacking channels."""

from __future__ import annotations

from typing import Any

import torch

from ..layers import Layer, Residual, Unpack
from ..layers.shuffles import layout
from ..network import Network
from ..weights import Part
from . import ldm

NAME = "HunyuanVideo 1.5"


def matches(vae: Part) -> bool:
    return "decoder.conv_in.conv" in vae and "decoder.norm_out.gamma" in vae


def narrow(model: Any) -> Any:
    widths = [width // model.decoder.block_out_channels[-1] * 8 for width in model.decoder.block_out_channels[::-1]]
    settings = {"in_channels": 3, "out_channels": 3, "num_res_blocks": 2, "ffactor_spatial": 16, "ffactor_temporal": 4}
    return ldm.rebuilt(model, lambda half: half(z_channels=32, block_out_channels=widths, **settings))


def _copies(inputs: int, outputs: int) -> torch.Tensor:
    return torch.arange(inputs).repeat_interleave(outputs // inputs)


def _upsample(part: Part) -> Residual:
    conv, inputs = ldm.conv(part["conv"]), part["conv.conv"].module.in_channels
    time = 2 if part.module.tus else 1
    main, skip = (
        layout(channels, "thwc", time, 2) for channels in (torch.arange(conv.outputs), _copies(inputs, conv.outputs))
    )
    if time == 1:
        return Residual((conv, Unpack(main)), (Unpack(skip),))
    first_main = layout(torch.arange(conv.outputs), "thwc", 1, 2)[..., : main.shape[-1]]
    first_skip = layout(_copies(inputs, conv.outputs // 2), "thwc", 1, 2)
    return Residual((conv, Unpack(main, first_main)), (Unpack(skip, first_skip),))


def decoder(vae: Part) -> Network:
    net = vae["decoder"]
    start = ldm.conv(net["conv_in"])
    widened = Unpack.of(_copies(net.module.z_channels, start.outputs), "thwc", 1, 1)
    layers: list[Layer] = [Residual((start,), (widened,)), *ldm.middle(net["mid"])]
    for level in net["up"]:
        layers += map(ldm.block, level["block"])
        if "upsample" in level:
            layers.append(_upsample(level["upsample"]))
    return Network.of(layers + ldm.activated(net["norm_out"], net["conv_out"]))
