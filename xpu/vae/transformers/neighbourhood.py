"""Neighbourhood attention with RoPE, as masked attention over tiles of one size.

A query sees a box of keys that is centred on it, and shifted inward at the edges.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Queries in a tile. A smaller one wastes fewer scores, and copies each key more often.
ROWS, COLUMNS = 8, 6


class Tile(NamedTuple):
    """Along one axis."""

    queries: slice
    keys: slice
    hidden: tuple[tuple[bool, ...], ...]  # each key from each query

    @property
    def inside(self) -> slice:
        return _within(self.queries, self.keys)


def tiles(length: int, kernel: int, size: int, part: slice = slice(None)) -> list[Tile]:
    """They cover the queries of an axis, or that part of them. The last overlaps its neighbour to keep the size."""
    first, stop, _ = part.indices(length)
    kernel, size, found = min(kernel, length), min(size, stop - first), []
    reach = min(length, size + kernel - 1)
    for start in (*range(first, stop - size, size), stop - size):
        key = min(max(start - kernel // 2, 0), length - reach)
        boxes = [min(max(query - kernel // 2, 0), length - kernel) - key for query in range(start, start + size)]
        hidden = tuple(tuple(not box <= index < box + kernel for index in range(reach)) for box in boxes)
        found.append(Tile(slice(start, start + size), slice(key, key + reach), hidden))
    return found


def frames_at_once(kernel: Sequence[int]) -> int:
    """As many as a block must look ahead, so that it takes all that the block before it has made."""
    return max(2, kernel[0] // 2)


class Neighbourhood:
    """For the blocks of one stage. Tensors are (rows, frames, columns, heads, channels), of one band and step."""

    def __init__(self, layer: Any, size: Sequence[int], rows: int, device: torch.device, dtype: torch.dtype) -> None:
        """`size` is in frames, rows and columns. A band has at most `rows`."""
        kernel, even = layer.kernel_size, math.ceil(size[1] / math.ceil(size[1] / rows) / ROWS) * ROWS
        self.steps = tiles(size[0], kernel[0], frames_at_once(kernel))
        self.bands = tiles(size[1], kernel[1], even)
        self.strips = {band.queries.start: tiles(size[1], kernel[1], ROWS, band.queries) for band in self.bands}
        columns = tiles(size[2], kernel[2], COLUMNS)
        alike = itertools.groupby(columns, lambda tile: (tile.hidden, tile.inside, tile.queries.start % COLUMNS))
        self.runs = [list(run) for _, run in alike]

        # Scores depend only on differences of position, so all bands and steps share one table.
        lengths = len(self.steps[0].hidden[0]), len(self.bands[0].hidden[0]), size[2]
        count = functools.partial(torch.arange, dtype=torch.float32, device=device)
        places = (x.transpose(0, 1)[..., None, None] for x in torch.meshgrid(*map(count, lengths), indexing="ij"))
        rates = (layer.rope_base ** (count(width) // 2 * -2 / width) for width in layer.rope_split)
        angles = torch.cat(list(map(torch.mul, places, rates)), -1)
        self.cos, self.sin = angles.cos().to(dtype), angles.sin_().to(dtype)
        self.swap = torch.block_diag(*[torch.tensor([[0, 1], [-1, 0]])] * (layer.head_dim // 2)).to(device, dtype)

        upload = functools.cache(lambda hidden: torch.tensor(hidden).to(device))

        @functools.lru_cache(maxsize=16)
        def mask(*axes: Any) -> Tensor:
            """It has four axes: with two, oneDNN 3.13 does not fuse the attention."""
            y, t, x = map(upload, axes)
            hidden = y[:, None, None, :, None, None] | t[:, None, None, :, None] | x[:, None, None, :]
            return hidden.flatten(3).flatten(0, 2).to(dtype).mul_(torch.finfo(dtype).min)[None, None]

        self.mask, self.scale = mask, layer.scale

    def rotate_(self, x: Tensor, place: tuple[slice, ...] = ()) -> Tensor:
        """A product swaps the channels of each pair, so that every pass is dense."""
        swapped = x @ self.swap
        return x.mul_(self.cos[place]).addcmul_(swapped, self.sin[place])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, band: Tile, step: Tile) -> Tensor:
        """The tiles of a strip that share a mask make one batch."""
        result = torch.empty_like(query)
        for run in self.runs:
            tile = run[0]
            targets, queries = _cut(result, tile.queries, len(run)), _cut(query, tile.queries, len(run)).contiguous()
            keys, values = (_cut(x, tile.keys, len(run)).contiguous() for x in (key, value))
            for strip in self.strips[band.queries.start]:
                rows, seen = _within(strip.queries, band.queries), _within(strip.keys, band.keys)
                q, k, v = (x.flatten(1, 3).transpose(1, 2) for x in (queries[:, rows], keys[:, seen], values[:, seen]))
                mask = self.mask(strip.hidden, step.hidden, tile.hidden)
                attended = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
                targets[:, rows] = attended.transpose(1, 2).unflatten(1, (-1, *targets.shape[2:4]))
            del queries, keys, values, q, k, v
        return result


def _within(part: slice, whole: slice) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _cut(x: Tensor, first: slice, count: int) -> Tensor:
    """A view of so many tiles' columns, as (tiles, rows, frames, columns, heads, channels)."""
    return x[:, :, first.start :].unfold(2, first.stop - first.start, COLUMNS)[:, :, :count].permute(2, 0, 1, 5, 3, 4)
