"""The blocks that Stable Diffusion's VAE and both HunyuanVideo VAEs are built from."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ..layers import Attention, Conv, GroupNorm, Layer, PixelNorm, Residual
from ..weights import Part


def conv(part: Part, kind: type[Conv] = Conv, **settings: Any) -> Conv:
    """The video VAEs wrap each convolution, to repeat the picture's edges and the first frame."""
    if "conv" in part:
        return kind.of(part["conv"], padding="replicate", time_padding="replicate", **settings)
    return kind.of(part, **settings)


def norm(part: Part) -> Layer:
    return PixelNorm(part.tensor("gamma")) if "gamma" in part else GroupNorm.of(part)


def activated(norm_part: Part, conv_part: Part) -> list[Layer]:
    return [norm(norm_part), conv(conv_part, silu=True)]


def block(part: Part) -> Residual:
    body = (*activated(part["norm1"], part["conv1"]), *activated(part["norm2"], part["conv2"]))
    return Residual(body, (conv(part["nin_shortcut"]),) if "nin_shortcut" in part else ())


def middle(part: Part) -> list[Layer]:
    attention = part["attn_1"]
    body = (norm(attention["norm"]), Attention.of(*(attention[name] for name in ("q", "k", "v", "proj_out"))))
    return [block(part["block_1"]), Residual(body), block(part["block_2"])]


def rebuilt(model: Any, build: Callable[[type], Any]) -> Any:
    """`model` round a newly built encoder and decoder. Its other parts are small, and keep their size."""
    twin = copy.copy(model)
    halves = {name: build(type(getattr(model, name))) for name in ("encoder", "decoder")}
    twin._modules = {name: halves.get(name) or _blank(part) for name, part in model._modules.items()}
    for table in ("_parameters", "_buffers"):  # the twin's get seeded, so they must be its own
        vars(twin)[table] = {name: x if x is None else x.to("cpu", copy=True) for name, x in vars(model)[table].items()}
    return twin


def _blank(part: Any) -> Any:
    if hasattr(part, "kernel_size"):
        return type(part)(part.in_channels, part.out_channels, part.kernel_size)
    return type(part)(part.num_features, affine=False) if hasattr(part, "num_features") else type(part)()


def narrow_kl(model: Any, **settings: Any) -> Any:
    decoder = model.decoder
    first = getattr(decoder.conv_in, "conv", decoder.conv_in)
    widths = [level.block[0].out_channels for level in decoder.up]
    settings |= {"ch": 32, "ch_mult": [width // widths[0] for width in widths], "z_channels": first.in_channels}
    settings |= {"num_res_blocks": decoder.num_res_blocks, "attn_resolutions": [], "resolution": 256}
    return rebuilt(model, lambda half: half(in_channels=3, out_ch=3, **settings))
