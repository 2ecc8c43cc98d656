"""Wan 2.1 and Qwen-Image: per-pixel norms and causal convolutions, with attention inside each frame."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..layers import AfterFirstFrame, Attention, Conv, Layer, PixelNorm, Residual, Unpack, Upsample
from ..layers.shuffles import layout
from ..network import Network
from ..weights import Part

NAME = "Wan 2.1"


def matches(vae: Part) -> bool:
    return "decoder.middle.0.residual.0.gamma" in vae and "decoder.upsamples.0.residual" in vae


def narrow(model: Any) -> Any:
    pixels = {
        "image_channels": model.encoder.conv1.in_channels,
        "conv_out_channels": model.decoder.head[2].out_channels,
    }
    return type(model)(dim=12, z_dim=model.z_dim, temperal_downsample=model.temperal_downsample, **pixels)


def _activated(norm: Part, conv: Part) -> list[Layer]:
    return [PixelNorm(norm.tensor("gamma")), Conv.of(conv, silu=True)]


def step(part: Part) -> list[Layer]:
    """A residual block, an attention block or a change of resolution."""
    if "residual" in part:
        body = [
            *_activated(part["residual.0"], part["residual.2"]),
            *_activated(part["residual.3"], part["residual.6"]),
        ]
        return [Residual(tuple(body), (Conv.of(part["shortcut"]),) if "shortcut.weight" in part else ())]
    if "to_qkv" in part:
        return [Residual((PixelNorm(part["norm"].tensor("gamma")), Attention.of_joint(part["to_qkv"], part["proj"])))]
    if part["resample.1"].module.stride[0] == 2:
        down: list[Layer] = [Conv.of(part["resample.1"], margin=(0, 1))]
        if "time_conv" in part:
            down.append(AfterFirstFrame((Conv.of(part["time_conv"], time_margin=(0, 0)),), sees_first=True))
        return down
    up: list[Layer] = [Upsample.of(part["resample.1"])]
    if "time_conv" in part:
        doubling = Conv.of(part["time_conv"])
        up.insert(0, AfterFirstFrame((doubling, Unpack(layout(torch.arange(doubling.outputs), "thwc", 2, 1)))))
    return up


def steps(parts: Iterable[Part], describe: Callable[[Part], list[Layer]] = step) -> list[Layer]:
    return [layer for part in parts for layer in describe(part)]


def decoder_round(vae: Part, upsamples: list[Layer]) -> list[Layer]:
    net = vae["decoder"]
    start = [Conv.of(vae["conv2"]), Conv.of(net["conv1"]), *steps(net["middle"])]
    return [*start, *upsamples, *_activated(net["head.0"], net["head.2"])]


def encoder_round(vae: Part, downsamples: list[Layer]) -> list[Layer]:
    net = vae["encoder"]
    end = [*_activated(net["head.0"], net["head.2"]), Conv.of(vae["conv1"]).first_outputs(vae.module.z_dim)]
    return [Conv.of(net["conv1"]), *downsamples, *steps(net["middle"]), *end]


def decoder(vae: Part) -> Network:
    return Network.of(decoder_round(vae, steps(vae["decoder.upsamples"])))


def encoder(vae: Part) -> Network:
    return Network.of(encoder_round(vae, steps(vae["encoder.downsamples"])))
