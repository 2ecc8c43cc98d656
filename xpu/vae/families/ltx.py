"""LTX-Video and LTX-2: per-pixel norms, convolutions that look ahead in time, a fixed timestep, and noise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers import Affine, Conv, Layer, Noise, PixelNorm, Residual, Unpack
from ..network import Network
from ..weights import Part, Recipe, Weights

NAME = "LTX"
MakeConv = Callable[..., Conv]


def matches(vae: Part) -> bool:
    return "per_channel_statistics" in vae and "decoder.conv_norm_out.dim" in vae


def narrow(model: Any) -> Any:
    return type(model)(config={**model.config, "decoder_base_channels": 8, "encoder_base_channels": 8})


def _embedding(embedder: Part, vae: Part) -> Recipe:
    timestep, multiplier = vae.module.decode_timestep, vae["decoder"].tensor("timestep_scale_multiplier")
    first, second = (
        [layer.tensor("weight"), layer.tensor("bias")] for layer in embedder["timestep_embedder"] if "weight" in layer
    )

    def embed(weights: Weights) -> Tensor:
        def linear(x: Tensor, layer: list[Recipe]) -> Tensor:
            matrix = layer[0](weights)
            return F.linear(x.to(matrix.dtype), matrix, layer[1](weights))

        frequencies = torch.arange(128, device=weights.device).mul(-math.log(10000) / 128).exp()
        angles = timestep * multiplier(weights).float() * frequencies
        return linear(F.silu(linear(torch.cat([angles.cos(), angles.sin()]), first)), second)

    return embed


def _norm(owner: Part, table_name: str, row: int, embedding: Recipe | None) -> PixelNorm:
    """The timestep shifts and scales the norm's result, by two rows of a table."""
    if embedding is None:
        return PixelNorm(eps=1e-8)
    table = owner.tensor(table_name)

    def entry(weights: Weights, index: int) -> Tensor:
        return (table(weights) + weights.vector(embedding).view_as(table(weights)))[index]

    return PixelNorm(lambda weights: 1 + entry(weights, row + 1), lambda weights: entry(weights, row), 1e-8)


def _block(part: Part, embedding: Recipe | None, conv: MakeConv) -> Residual:
    body: list[Layer] = []
    for half in (1, 2):
        body += [_norm(part, "scale_shift_table", 2 * half - 2, embedding), conv(part[f"conv{half}"], silu=True)]
        if f"per_channel_scale{half}" in part:
            body.append(Noise(part.tensor(f"per_channel_scale{half}")))
    if "conv_shortcut.weight" not in part:
        return Residual(tuple(body))
    norm = part["norm3.norm"]
    layer_norm = PixelNorm(norm.tensor("weight"), norm.tensor("bias"), norm.module.eps, centred=True)
    return Residual(tuple(body), (layer_norm, Conv.of(part["conv_shortcut"])))


def _upsample(part: Part, conv: Conv) -> list[Layer]:
    time, space, _ = part.module.stride
    body = (conv, Unpack.of(torch.arange(conv.outputs), "cthw", time, space))
    if not part.module.residual:
        return list(body)
    channels = torch.arange(conv.outputs) % part["conv.conv"].module.in_channels
    return [Residual(body, (Unpack.of(channels, "cthw", time, space),))]


def decoder(vae: Part) -> Network:
    net, statistics, timed = vae["decoder"], vae["per_channel_statistics"], vae.module.timestep_conditioning
    time_margin = (2, 0) if net.module.causal else (1, 1)

    def conv(part: Part, **settings: Any) -> Conv:
        padding = part["conv"].module.padding_mode
        return Conv.of(part["conv"], time_margin=time_margin, padding=padding, time_padding="replicate", **settings)

    layers = [Affine(statistics.tensor("std-of-means"), statistics.tensor("mean-of-means")), conv(net["conv_in"])]
    for part in net["up_blocks"]:
        if "res_blocks" in part:
            embedding = _embedding(part["time_embedder"], vae) if timed else None
            layers += [_block(block, embedding, conv) for block in part["res_blocks"]]
        else:
            layers += [_block(part, None, conv)] if "conv1" in part else _upsample(part, conv(part["conv"]))
    norm = _norm(net, "last_scale_shift_table", 0, _embedding(net["last_time_embedder"], vae) if timed else None)
    end = conv(net["conv_out"], silu=True)
    layers += [norm, end, Unpack.of(torch.arange(end.outputs), "ctwh", 1, net.module.patch_size)]
    return Network.of(layers, vae.module.decode_noise_scale if timed else 0.0)
