"""MiniMax H3: a ViT over tiles. The model's own code embeds, places and blends the tiles; its blocks run here."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.norm import root_mean_square
from ..geometry import Shape, channels_last
from ..weights import Part
from .base import Job, Plan, linear, norm

NAME = "MiniMax H3"
# Two chunks, the second padded, of 2x2 tiles in the narrow twin.
SAMPLE = (9, 3, 3)
OPAQUE = ("to_qkv", "to_out", "w1", "w2", "quant_conv")
# Tiles in a batch. More would only take memory.
MOST_TILES = 8


def matches(vae: Part) -> bool:
    model = vae.module
    chunks = [getattr(model, name, None) for name in ("tokens_chunk_size", "token_overlap", "frame_pre_padding")]
    return "decoder.transformer_blocks.0.scale1" in vae and model.tiling and chunks == [5, 2, 3]


def narrow(model: Any) -> Any:
    twin, conv = copy.copy(model), model.post_quant_conv
    twin._modules = {
        "decoder": type(model.decoder)(heads=1, num_layers=len(model.decoder.transformer_blocks)),
        "post_quant_conv": type(conv)(conv.in_channels, conv.out_channels, 1),
    }
    twin._buffers = {name: x.to("cpu", torch.float32, copy=True) for name, x in model._buffers.items()}
    twin._non_persistent_buffers_set = set(twin._buffers)  # which keeps them from being seeded
    twin.tile_size, twin.tile_overlap_min = 2 * model.vae_ratio, model.vae_ratio
    return twin


def shape(model: Any, z: Shape) -> Shape:
    """Every fifth latent frame stands for one frame, and the others for four."""
    frames = 4 * z.frames - 3 * math.ceil(z.frames / 5)
    return Shape(z.batch, frames, z.rows * model.vae_ratio, z.columns * model.vae_ratio, 3)


def plans(model: Any, z: Shape, itemsize: int) -> Iterator[Plan]:
    """A step is a number of tiles."""
    y, tiles, layer = shape(model, z), _tiles(model, z.rows, z.columns), model.decoder.transformer_blocks[0].ff.w1
    rows, columns = (part.stop - part.start for part in tiles[0])
    tile, canvas = (7 * rows * columns + 5) * layer.in_features, 28 * y.rows * y.columns * 3
    weight = layer.in_features * layer.out_features
    # A weight may be brought to the device for each product. A quantised one, or its product, is rebuilt in fp32.
    # The overhead of a batch is counted in tiles.
    plain = type(layer.weight) is nn.Parameter
    fixed, copies, overhead = (weight * itemsize, 24, 0.15) if plain else (24 * weight, 40, 1)
    fixed += 2 * canvas * itemsize + 2**26
    for step in range(1, MOST_TILES + 1):
        work = len(tiles) + overhead * math.ceil(len(tiles) / step)
        yield Plan(work, fixed + copies * step * tile * itemsize, max(canvas, 16 * step * tile), step)


def decode(model: Any, latent: Tensor, result: Tensor, step: int, job: Job) -> None:
    """One clip, a chunk of seven latent frames at a time. Neighbours share two, which make five blended frames."""
    length, chunks = latent.shape[2], max(1, math.ceil((latent.shape[2] - 2) / 5))
    view = copy.copy(model)
    view.tiled_decode = lambda z, *rest: _canvas(model, z, rest, step, job, 1 / chunks)
    if length == 1:  # ComfyUI's versions differ on which frame that is
        job.deliver(result, channels_last(job.finish(view.decode(latent.to(job.device, job.dtype))))[0])
        return
    scale, shift = (x.to(job.device, job.dtype).view(-1, 1, 1, 1) for x in (model.latents_std, model.latents_mean))
    spread, mean = (x.to(job.device, torch.float32).flatten() for x in (model.pixel_std, model.pixel_mean))
    tail: tuple[Tensor, ...] = ()
    for chunk in range(chunks):
        z = latent[:, :, [min(5 * chunk + index, length - 1) for index in range(7)]]
        frames = view.tiled_decode(z.to(job.device, job.dtype) * scale + shift)[0]
        for index, earlier in enumerate(tail):
            frames[:, 3 + index].lerp_(earlier, 1 - index / 5)
        kept = [*range(3, 20), *range(23, 28 if chunk == chunks - 1 else 0)]
        for target, index in zip(result[17 * chunk :], kept, strict=False):
            pixels = torch.addcmul(mean, frames[:, index].movedim(0, -1), spread, out=mean.new_empty(target.shape))
            job.deliver(target, pixels.clamp_(0, 1))
        tail = frames[:, 23:].clone().unbind(1)
        del frames


def _tiles(model: Any, rows: int, columns: int) -> list[tuple[slice, ...]]:
    """In the latent, and in the order in which the model asks for them."""
    ratio = model.vae_ratio
    axes = (zip(*model.split_tiles(length * ratio)[:2], strict=True) for length in (rows, columns))
    return list(itertools.product(*([slice(at // ratio, (at + size) // ratio) for at, size in axis] for axis in axes)))


def _canvas(model: Any, z: Tensor, options: tuple[Any, ...], step: int, job: Job, share: float) -> Tensor:
    """The model's own tiling, served from batches."""
    tiles, blocks, plain = _tiles(model, *z.shape[3:]), model.decoder.transformer_blocks, type(model.decoder.x_embedder)

    def run_blocks(x: Tensor, table: Tensor) -> Tensor:
        x, rotation = x.transpose(0, 1).contiguous(), _rotation(table[0, :, 0], blocks[0].attn.dim_head)
        for block in blocks:
            x.addcmul_(_attend(block.attn, norm(block.norm1, x), rotation), block.scale1.to(x))
            x.addcmul_(block.ff.w2(_gated(block.ff.w1, norm(block.norm2, x), plain)), block.scale2.to(x))
            job.advance(share * x.shape[1] / len(tiles) / len(blocks))
        return x.transpose(0, 1)

    vit, view = copy.copy(model.decoder), copy.copy(model)
    vars(vit)["transformer_blocks"] = [run_blocks]
    batches = (torch.cat([z[..., y, x] for y, x in tiles[at : at + step]]) for at in range(0, len(tiles), step))
    decoded = (tile for batch in batches for tile in vit(model.post_quant_conv(batch)))
    view._decode_pixels = lambda asked: torch.stack([next(decoded) for _ in range(len(asked))])
    return view.tiled_decode(z, *options)


def _rotation(table: Tensor, head: int) -> Tensor:
    """RoPE's (tokens, pairs, 2, 2) as a matrix for each token. It also halves, so that no sum can overflow."""
    tokens, pairs = table.shape[:2]
    matrix = torch.eye(head, dtype=table.dtype, device=table.device).repeat(tokens, 1, 1)
    turned = matrix[:, : 2 * pairs, : 2 * pairs].view(tokens, 2, pairs, 2, pairs)
    turned.diagonal(dim1=2, dim2=4).copy_(table.permute(0, 3, 2, 1))
    return matrix.mul_(0.5)


def _attend(layer: Any, x: Tensor, rotation: Tensor) -> Tensor:
    """`x` is (tokens, tiles, channels), so one product rotates a token's heads in all tiles, and makes them dense.

    The norms have no gain, so they can follow the rotation.
    """
    query, key, value = layer.to_qkv(x).view(len(x), -1, 3, layer.dim_head).unbind(2)
    query = root_mean_square(torch.bmm(query, rotation), None, None, layer.norm_q.eps / 4)
    key = root_mean_square(torch.bmm(key, rotation), None, None, layer.norm_k.eps / 4)
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    attended = F.scaled_dot_product_attention(query, key, value)
    del query, key, value
    return layer.to_out(attended[0].transpose(0, 1).reshape(x.shape).nan_to_num_(0.0))


def _gated(layer: Any, x: Tensor, plain: Any) -> Tensor:
    """Two products make dense halves, but only the layer itself can fetch or unpack its weight."""
    patched = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    if type(layer) is plain and type(layer.weight) is nn.Parameter and layer.weight.device == x.device and not patched:
        return F.silu(linear(layer, x, 0, 2), inplace=True).mul_(linear(layer, x, 1, 2))
    gate, up = layer(x).chunk(2, -1)
    return F.silu(gate).mul_(up)
