"""Attention that never calls the fused kernel: tiles of queries, each two matrix products and a softmax."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

WORKSPACE = 256 * 2**20
# Larger tiles are no faster, and this keeps each below Arc's allocation cap and 32-bit indexing.
LARGEST_WORKSPACE = 2**30
ROW_ALIGNMENT = 64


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
    whole = empty_result(query, key, value, enable_gqa)
    if whole.numel() == 0 or key.shape[-2] == 0:
        return whole.zero_()
    result = whole
    if enable_gqa:
        group = functools.partial(_grouped, heads=query.shape[-3], groups=math.lcm(key.shape[-3], value.shape[-3]))
        query, key, value, result = map(group, (query, key, value, whole))
        attn_mask = None if attn_mask is None else group(attn_mask)
    batch, queries, keys = result.shape[:-2], query.shape[-2], key.shape[-2]
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5
    training = needs_autograd(query, key, value, attn_mask, dropout_p)
    wide = torch.promote_types(query.dtype, torch.float32)
    dtype = wide if training or _outgrows_dtype(query, key, attn_mask, scale) else query.dtype

    query, key, value = (x.expand(*batch, -1, -1) for x in (query, key, value))
    mask = None if attn_mask is None else attn_mask.expand(*batch, queries, keys)
    workspace = min(workspace, LARGEST_WORKSPACE)
    per_key = (key.shape[-1] + value.shape[-1]) * dtype.itemsize
    per_query = keys * (dtype.itemsize * (4 if training else 1) + is_causal + (mask is not None)) + 2 * per_key
    # Keys and values are read where they lie if a matrix product can; else they are copied, a span at a time.
    in_place = dtype == key.dtype and _is_matrix(key) and _is_matrix(value)
    span = keys if in_place else max(1, min(keys, workspace // 4 // per_key))
    rows = _even_step(queries, (workspace - (0 if in_place else span * per_key)) // per_query, ROW_ALIGNMENT)
    matrices = max(1, workspace // (queries * per_query + span * per_key))
    buffer = query.new_empty(0 if training else min(matrices, batch.numel()) * rows * keys, dtype=dtype)

    for block in _blocks(batch, matrices):
        for first in range(0, queries, rows):
            tile = (*block, slice(first, first + rows))
            seen = slice(min(first + rows, queries) if is_causal else keys)
            operands = (query[tile], key[(*block, seen)], value[(*block, seen)])
            hidden = (None if mask is None else mask[(*tile, seen)], first if is_causal else None)
            if training:
                result[tile] = _differentiable_tile(*(x.to(dtype) for x in operands), *hidden, scale, dropout_p)
            else:
                result[tile] = _tile(*operands, *hidden, scale, buffer, span)
    return whole


def empty_result(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Tensor:
    """Fused kernels give the heads the order in memory that the query has, and callers `view` the result."""
    shared = 3 if enable_gqa else 2
    batch = torch.broadcast_shapes(*(x.shape[:-shared] for x in (query, key, value)))
    shape = (*batch, *query.shape[-shared:-1], value.shape[-1])
    if query.ndim == len(shape) == 4 and 0 < query.stride(1) < query.stride(2) and query.stride(3) == 1:
        return query.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
    return query.new_empty(shape)


def needs_autograd(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, dropout_p: float = 0.0
) -> bool:
    """Calls with gradients or dropout, which cannot work in place."""
    tracked = any(x is not None and x.requires_grad for x in (query, key, value, mask))
    return dropout_p > 0 or (tracked and torch.is_grad_enabled())


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    """Raises what torch raises, a RuntimeError."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"Attention needs one dtype, not {query.dtype}, {key.dtype} and {value.dtype}.")
    if key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"Attention got {key.shape[-2]} keys but {value.shape[-2]} values.")
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"An attention mask is bool or floating point, not {mask.dtype}.")


def _tile(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal_from: int | None,
    scale: float,
    buffer: Tensor,
    span: int,
) -> Tensor:
    """The scores live in `buffer`: written by one product, normalised in place, and read by the other."""

    def stack(x: Tensor) -> Tensor:
        return x.to(buffer.dtype).reshape(x.shape[:-2].numel(), *x.shape[-2:])

    shape = (*query.shape[:-1], key.shape[-2])
    shaped = buffer[: math.prod(shape)].view(shape)
    scores, query = stack(shaped), stack(query)
    spans = [slice(first, first + span) for first in range(0, shape[-1], span)]
    for keys in spans:
        scores[..., keys].baddbmm_(query, stack(key[..., keys, :]).mT, beta=0, alpha=scale)
    blind = _hide(shaped, mask, causal_from)
    torch.softmax(scores, -1, out=scores)
    result = torch.bmm(scores[..., spans[0]], stack(value[..., spans[0], :]))
    for keys in spans[1:]:
        result.baddbmm_(scores[..., keys], stack(value[..., keys, :]))
    result = result.view(*shape[:-1], -1)
    return result if blind is None else result.masked_fill_(blind, 0)


def _differentiable_tile(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal_from: int | None,
    scale: float,
    dropout_p: float,
) -> Tensor:
    """Autograd would keep every tile's scores, so the backward pass computes them again."""
    from torch.utils.checkpoint import checkpoint

    def compute(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        scores = (query * scale) @ key.mT
        if (blind := _hide(scores, mask, causal_from)) is None:
            return F.dropout(scores.softmax(-1), dropout_p) @ value
        return (F.dropout(scores.masked_fill_(blind, 0).softmax(-1), dropout_p) @ value).masked_fill(blind, 0)

    return checkpoint(compute, query, key, value, mask, use_reentrant=False)


def _hide(scores: Tensor, mask: Tensor | None, causal_from: int | None) -> Tensor | None:
    """Masks `scores` in place. Returns the rows that are left with no key, whose result is zero."""
    if causal_from is not None:
        diagonal = scores[..., causal_from:]
        later = torch.ones(diagonal.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1)
        diagonal.masked_fill_(later, -math.inf)
    if mask is None:
        return None
    if mask.dtype == torch.bool:
        scores.masked_fill_(~_unexpanded(mask), -math.inf)
    else:
        scores.add_(mask)
    return scores.detach().amax(-1, keepdim=True) == -math.inf


def _outgrows_dtype(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> bool:
    """Whether a score could be so large that half precision loses its units. Fused kernels keep scores in fp32."""
    if query.dtype.itemsize > 2 or query.is_meta:
        return False
    longest_query, longest_key = (torch.linalg.vector_norm(x, dim=-1).amax().float() for x in (query, key))
    reach = longest_query * longest_key * abs(scale)
    if mask is not None and mask.is_floating_point():
        reach += _unexpanded(mask).amax(-1).nan_to_num(neginf=0).abs().amax()
    return not reach.item() * torch.finfo(query.dtype).eps <= 2


def _grouped(x: Tensor, heads: int, groups: int) -> Tensor:
    """Splits the head axis into (group, member), so that broadcasting shares each key among its queries."""
    if x.ndim < 3:
        return x
    if x.shape[-3] == heads:
        return x.unflatten(-3, (groups, -1))
    if x.shape[-3] not in (1, groups):
        x = x.repeat_interleave(groups // x.shape[-3], -3)
    return x.unsqueeze(-3)


def _is_matrix(x: Tensor) -> bool:
    (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def _even_step(total: int, most: int, alignment: int = 1) -> int:
    """The step that covers `total` in the fewest pieces of at most `most`, all of about one size."""
    if most >= total:
        return total
    if most < alignment:
        return max(1, most)
    pieces = math.ceil(total / (most - most % alignment))
    return math.ceil(total / pieces / alignment) * alignment


def _blocks(batch: Sequence[int], matrices: int) -> Iterator[tuple[slice, ...]]:
    """Cuts the batch axes into blocks of at most so many matrices."""
    cuts: list[list[slice]] = []
    for size in reversed(batch):
        step = _even_step(size, matrices)
        cuts.insert(0, [slice(first, first + step) for first in range(0, size, step)])
        matrices //= size
    return itertools.product(*cuts)
