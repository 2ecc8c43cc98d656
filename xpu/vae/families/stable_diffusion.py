"""SD 1.5, SDXL, SD3, Flux and Flux 2: GroupNorm networks over single pictures."""

from __future__ import annotations

import torch

from ..layers import Affine, Conv, InFloat32, Layer, Pack, Unpack, Upsample
from ..network import Network
from ..weights import Part, Recipe
from . import ldm

NAME = "SD/Flux"
PICTURES = True
narrow = ldm.narrow_kl


def matches(vae: Part) -> bool:
    if "decoder.z_shape" not in vae or "decoder.conv_in.weight" not in vae:
        return False
    return vae["decoder.conv_in"].module.weight.ndim == 4 and "decoder.mid.block_1.mix_factor" not in vae  # SVD


def _latent_statistics(vae: Part) -> tuple[Recipe, Recipe]:
    """Flux 2 normalises its latents, packed 2x2."""
    variance, eps = vae["bn"].tensor("running_var"), vae.module.bn_eps
    return lambda weights: (variance(weights).float() + eps).sqrt(), vae["bn"].tensor("running_mean")


def decoder(vae: Part) -> Network:
    net = vae["decoder"]
    layers: list[Layer] = []
    if "bn" in vae:
        layers += [Affine(*_latent_statistics(vae)), Unpack.of(torch.arange(vae.module.bn.num_features), "cthw", 1, 2)]
    if "post_quant_conv" in vae:
        layers.append(Conv.of(vae["post_quant_conv"]))
    layers = [InFloat32((*layers, Conv.of(net["conv_in"]))), *ldm.middle(net["mid"])]
    for level in reversed(list(net["up"])):
        layers += map(ldm.block, level["block"])
        if "upsample" in level:
            layers.append(Upsample.of(level["upsample.conv"]))
    return Network.of(layers + ldm.activated(net["norm_out"], net["conv_out"]))


def encoder(vae: Part) -> Network:
    net = vae["encoder"]
    layers: list[Layer] = [Conv.of(net["conv_in"])]
    for level in net["down"]:
        layers += map(ldm.block, level["block"])
        if "downsample" in level:
            layers.append(Conv.of(level["downsample.conv"], margin=(0, 1)))
    layers += [*ldm.middle(net["mid"]), ldm.norm(net["norm_out"])]
    ends = [Conv.of(net["conv_out"], silu=True), *([Conv.of(vae["quant_conv"])] if "quant_conv" in vae else [])]
    layers += [*ends[:-1], ends[-1].first_outputs(ends[-1].outputs // 2)]  # the mean, without the variance
    if "bn" in vae:
        spread, mean = _latent_statistics(vae)
        normalise = Affine(lambda weights: 1 / spread(weights), lambda weights: -mean(weights) / spread(weights))
        layers += [Pack("cthw", 1, 2, vae.module.bn.num_features), normalise]
    return Network.of(layers)
