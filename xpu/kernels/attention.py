"""Attention that never calls the fused kernel: tiles of queries, each matrix products and a softmax.

Half precision cannot hold a large score's units, and real models' scores share offsets in the hundreds. So a first
product finds each row's top score, and a second subtracts it while the sums are still in fp32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention_tiles import Tiling, plan

WORKSPACE = 256 * 2**20
SAMPLED_KEYS = 1024
SHRINK = 1024  # the first product is divided by this, so that fp16 does not overflow
HIDDEN = -1e4  # a float mask at or below this hides a key; nearer to zero, it is a bias
MOST_FP16_KEYS = 2**15  # with more, their weights are subnormal numbers of too few bits


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    workspace: int = WORKSPACE,
) -> Tensor:
    """`scaled_dot_product_attention` within `workspace` bytes beyond the result, or one query's worth if more."""
    device = query.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
        with torch.autocast(device, enabled=False):
            return attention(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, workspace=workspace)
    _check(query, key, value, attn_mask)
    result = whole = empty_result(query, key, value, enable_gqa)
    if whole.numel() == 0 or key.shape[-2] == 0:
        return whole.zero_()
    if enable_gqa:
        group = functools.partial(_grouped, heads=query.shape[-3], groups=math.lcm(key.shape[-3], value.shape[-3]))
        query, key, value, result = map(group, (query, key, value, whole))
        attn_mask = None if attn_mask is None else group(attn_mask)
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5

    fill = functools.partial(_fill, result, query, key, value, attn_mask, dropout_p, is_causal, scale, workspace)
    wide = torch.promote_types(query.dtype, torch.float32)
    if needs_autograd(query, key, value, attn_mask, dropout_p):
        fill(wide, training=True)
    elif query.dtype == wide or (query.dtype == torch.float16 and key.shape[-2] > MOST_FP16_KEYS) or _biases(attn_mask):
        fill(wide)
    else:
        tops: list[Tensor] = []
        fill(query.dtype, tops=tops)
        # A top score is itself rounded. Where that leaves more than 2 of it, the rest are not near enough to zero.
        if not query.is_meta and not torch.stack(tops).amax().item() * SHRINK * torch.finfo(query.dtype).eps <= 4:
            fill(wide)
    return whole


def unchecked_attention(query: Tensor, pixels: Tensor, workspace: int, after_tile: Callable[[], None]) -> Tensor:
    """With `pixels` as keys and values. It never waits for the device, and takes top scores from a sample of keys."""
    result, scale = torch.empty_like(query), query.shape[-1] ** -0.5
    if result.numel():
        _fill(result, query, pixels, pixels, None, 0.0, False, scale, workspace, query.dtype, after_tile=after_tile)
    return result


def empty_result(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Tensor:
    """Fused kernels give the heads the order in memory that the query has, and callers `view` the result."""
    own = 3 if enable_gqa else 2
    batch, *others = (x.shape[:-own] for x in (query, key, value))
    if others != [batch, batch]:
        batch = torch.broadcast_shapes(batch, *others)
    shape = (*batch, *query.shape[-own:-1], value.shape[-1])
    if query.ndim == len(shape) == 4 and 0 < query.stride(1) < query.stride(2) and query.stride(3) == 1:
        return query.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
    return query.new_empty(shape)


def needs_autograd(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, dropout_p: float = 0.0
) -> bool:
    """Calls with gradients or dropout, which cannot work in place."""
    return dropout_p > 0 or (
        torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, mask))
    )


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    """Raises what torch raises, a RuntimeError."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"Attention needs one dtype, not {query.dtype}, {key.dtype} and {value.dtype}.")
    if key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"Attention got {key.shape[-2]} keys but {value.shape[-2]} values.")
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"An attention mask is bool or floating point, not {mask.dtype}.")


def _fill(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    workspace: int,
    dtype: torch.dtype,
    training: bool = False,
    tops: list[Tensor] | None = None,
    after_tile: Callable[[], None] = lambda: None,
) -> None:
    """Computes `result` tile by tile, with scores in `dtype`. `tops` receives the largest top score of each."""
    result = result[None] if result.ndim == 2 else result
    batch, queries, keys = result.shape[:-2], query.shape[-2], key.shape[-2]
    query, key, value = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (query, key, value))
    mask = None if mask is None else mask.expand(*batch, queries, keys)
    # Beside the scores: in training their softmax, dropout and gradient; and copies of the masks.
    per_score = dtype.itemsize * (4 if training else 1) + is_causal
    if mask is not None:
        per_score += 1 + is_causal * mask.itemsize
    tiling = plan(batch, queries, key, value, dtype, per_score, workspace)
    buffer = query.new_empty(0 if training else tiling.scores, dtype=dtype)
    for block in tiling.blocks():
        k, v = key[block], value[block]
        if tiling.span == tiling.width and not training:
            k, v = _stack(k, dtype, tiling.width), _stack(v, dtype, tiling.width)  # once for all its tiles
        for first in range(0, queries, tiling.rows):
            tile = block if tiling.rows == queries else (*block, ..., slice(first, first + tiling.rows), slice(None))
            hidden = (None if mask is None else mask[tile], first if is_causal else None)
            if training:
                result[tile] = _differentiable_tile(query[tile], k, v, *hidden, scale, dropout_p, dtype)
            else:
                _tile(result[tile], query[tile], k, v, *hidden, scale, buffer, tiling, tops)
            after_tile()
        del k, v


def _tile(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal_from: int | None,
    scale: float,
    buffer: Tensor,
    tiling: Tiling,
    tops: list[Tensor] | None,
) -> None:
    """The scores live in `buffer`: written by one product, normalised in place, and read by the other."""
    dtype, width = buffer.dtype, tiling.width_up_to(None if causal_from is None else causal_from + query.shape[-2])
    query = _stack(query, dtype, query.shape[-2])
    matrices, rows = query.shape[:2]
    scores = buffer.as_strided((matrices, rows, width), (rows * width, width, 1))
    spans = [(first, min(tiling.span, width - first)) for first in range(0, width, tiling.span)]

    def columns(first: int, count: int) -> Tensor:
        return scores if count == width else scores.narrow(-1, first, count)

    def part(x: Tensor, first: int, count: int) -> Tensor:
        return _stack(x if count == x.shape[-2] else x[..., first : first + count, :], dtype, count)

    def score(alpha: float, top: Tensor | None = None) -> Tensor | None:
        for span in spans:
            if top is None:
                columns(*span).baddbmm_(query, part(key, *span).mT, beta=0, alpha=alpha)
            else:
                torch.baddbmm(top, query, part(key, *span).mT, beta=-SHRINK, alpha=alpha, out=columns(*span))
        if width > tiling.keys:
            scores[..., tiling.keys :] = -math.inf
        return _hide(scores.view(*result.shape[:-1], width)[..., : tiling.keys], mask, causal_from)

    top = None
    if tops is not None:
        blind = score(scale / SHRINK)
        top = scores.amax(-1, keepdim=True)
        if blind is not None:
            top.view(*result.shape[:-1], 1).masked_fill_(blind, 0)
        tops.append(top.abs().amax())
    elif dtype.itemsize == 2:
        count = min(tiling.keys, SAMPLED_KEYS)
        step = (tiling.keys // count - 1) | 1  # odd, so that it meets every column of a picture
        sample = buffer[: matrices * rows * count].view(matrices, rows, count)
        sample.baddbmm_(query, part(key[..., ::step, :], 0, count).mT, beta=0, alpha=scale / SHRINK)
        top = sample.amax(-1, keepdim=True)
    blind = score(scale, top)
    torch.softmax(scores, -1, out=scores)
    if len(spans) == 1 and result.ndim == 3 and result.dtype == dtype:
        torch.bmm(scores, part(value, 0, width), out=result)
    else:
        total = scores.new_zeros(matrices, rows, value.shape[-1], dtype=torch.promote_types(dtype, torch.float32))
        for span in spans:
            total += torch.bmm(columns(*span), part(value, *span))
        result.copy_(total.view(result.shape))
    if blind is not None:
        result.masked_fill_(blind, 0)


def _differentiable_tile(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal_from: int | None,
    scale: float,
    dropout_p: float,
    dtype: torch.dtype,
) -> Tensor:
    """Autograd would keep every tile's scores, so the backward pass computes them again."""
    from torch.utils.checkpoint import checkpoint

    def compute(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        scores = (query.to(dtype) * scale) @ key.to(dtype).mT
        blind = _hide(scores, mask, causal_from)
        if blind is not None:
            scores.masked_fill_(blind, 0)  # or their gradients would be NaN
        result = F.dropout(scores.softmax(-1), dropout_p) @ value.to(dtype)
        return result if blind is None else result.masked_fill(blind, 0)

    return checkpoint(compute, query, key, value, mask, use_reentrant=False)


def _hide(scores: Tensor, mask: Tensor | None, causal_from: int | None) -> Tensor | None:
    """Masks `scores` in place. Returns the rows that are left with no key, whose result is zero."""

    def later(first: int, diagonal: int) -> Tensor:
        return torch.ones(scores[..., first:].shape[-2:], dtype=torch.bool, device=scores.device).triu_(diagonal)

    if mask is None:
        if causal_from is not None:
            scores[..., causal_from:].masked_fill_(later(causal_from, 1), -math.inf)
        return None
    mask = _unexpanded(mask[..., : scores.shape[-1]])
    if causal_from is not None:
        mask = torch.where(later(0, causal_from + 1), False if mask.dtype == torch.bool else -math.inf, mask)
    if mask.dtype == torch.bool:
        scores.masked_fill_(~mask, -math.inf)
        return ~mask.any(-1, keepdim=True)
    scores.add_(mask)
    return mask.detach().amax(-1, keepdim=True) == -math.inf


def _biases(mask: Tensor | None) -> bool:
    """Whether the mask may do more than hide keys. Only a single row is cheap enough to read."""
    if mask is None or mask.dtype == torch.bool:
        return False
    mask = torch.atleast_2d(_unexpanded(mask))
    return mask.shape[-2] > 1 or mask.is_meta or bool(((mask != 0) & (mask > HIDDEN)).any())


def _stack(x: Tensor, dtype: torch.dtype, rows: int) -> Tensor:
    """`x` as (matrices, rows, columns), filled up with zeros. It is copied only if it has to be."""
    if x.shape[-2] < rows:
        padded = x.new_zeros(*x.shape[:-2], rows, x.shape[-1], dtype=dtype)
        padded[..., : x.shape[-2], :] = x
        x = padded
    elif x.dtype != dtype:
        x = x.to(dtype, memory_format=torch.contiguous_format)
    return x if x.ndim == 3 else x.flatten(0, -3)


def _grouped(x: Tensor, heads: int, groups: int) -> Tensor:
    """Splits the head axis into (group, member), so that broadcasting shares each key among its queries."""
    if x.ndim < 3:
        return x
    if x.shape[-3] == heads:
        return x.unflatten(-3, (groups, -1))
    if x.shape[-3] not in (1, groups):
        x = x.repeat_interleave(groups // x.shape[-3], -3)
    return x.unsqueeze(-3)


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]
