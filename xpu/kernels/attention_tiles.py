"""Cuts an attention call into tiles that fit a workspace."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Larger tiles are no faster, and this keeps each below Arc's allocation cap and 32-bit indexing.
LARGEST_WORKSPACE = 2**30
# Matrix products are up to four times slower on rows of other lengths than multiples of this.
ALIGNMENT = 64
# With fewer queries or keys, padding the keys costs more than it gains.
WORTH_PADDING = 1024


class Tiling(NamedTuple):
    batch: Sequence[int]
    steps: Sequence[int]  # a block's extent on each batch axis
    rows: int  # queries in a tile
    keys: int
    width: int  # of the scores: the keys and their padding
    span: int  # keys in one product

    @property
    def scores(self) -> int:
        return math.prod(self.steps) * self.rows * self.width

    def blocks(self) -> Iterator[tuple[int | slice, ...]]:
        """Outer axes that are walked singly are indexed away, so that most blocks are plain stacks of matrices."""
        cuts: list[Sequence[int | slice]] = []
        for axis, (size, step) in enumerate(zip(self.batch, self.steps, strict=True), 1):
            single = step == 1 and axis < len(self.batch)
            cuts.append(range(size) if single else [slice(first, first + step) for first in range(0, size, step)])
        return itertools.product(*cuts)

    def width_up_to(self, key: int | None) -> int:
        """A causal tile needs no scores past its last query."""
        return self.width if key is None else min(self.width, _round_up(key, ALIGNMENT))


def plan(
    batch: Sequence[int], queries: int, key: Tensor, value: Tensor, dtype: torch.dtype, per_score: int, workspace: int
) -> Tiling:
    """Keys and values are read where they lie if they can be. Copies of them get a quarter of the workspace."""
    workspace = min(workspace, LARGEST_WORKSPACE)
    keys, per_key = key.shape[-2], (key.shape[-1] + value.shape[-1]) * dtype.itemsize
    room = max(1, workspace // 4 // per_key)
    width = _round_up(keys, ALIGNMENT) if min(queries, keys) >= WORTH_PADDING and room >= ALIGNMENT else keys
    if dtype != key.dtype or not (_is_matrix(key) and _is_matrix(value)):
        span = copied = _even_step(width, room, ALIGNMENT)
    elif width == keys:
        span, copied = width, 0
    elif width <= room:
        span = copied = width
    else:
        span, copied = width - ALIGNMENT, ALIGNMENT  # only the ragged end is copied
    per_query = (width + 2) * per_score + per_key + value.shape[-1] * max(4, dtype.itemsize)  # 2: the top score
    rows = _even_step(queries, (workspace - copied * per_key) // per_query, ALIGNMENT)
    matrices = workspace // (queries * per_query + width * per_key)
    steps: list[int] = []
    for size in reversed(batch):
        steps.insert(0, _even_step(size, matrices))
        matrices //= size
    return Tiling(batch, steps, rows, keys, width, span)


def _is_matrix(x: Tensor) -> bool:
    (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _even_step(total: int, most: int, alignment: int = 1) -> int:
    """The step that covers `total` in the fewest pieces of at most `most`, all of about one size."""
    if most >= total:
        return total
    if most < alignment:
        return max(1, most)
    pieces = math.ceil(total / (most - most % alignment))
    return _round_up(math.ceil(total / pieces), alignment)
