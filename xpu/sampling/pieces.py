"""Runs one call in pieces along an axis, and proves that the pieces give what the whole does."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .dry_run import KITCHEN

# A call's arguments, in one list.
Values = Sequence[Any]
Function = Callable[[Values], Any]
# The rows of a proof, and where they are cut. Primes, so that no layer's own grouping agrees with the cut.
PROOF_ROWS, PROOF_CUT = 31, 13


class Cut(NamedTuple):
    """Of the arguments that have an `axes` entry, each into `length` equal units. The results are cut along `axis`."""

    axes: tuple[int | None, ...]
    axis: int
    length: int
    order: tuple[int, ...] | None = None  # of the result's axes in memory, if not that of the pieces

    def part(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        unit = x.shape[axis] // self.length
        return x.narrow(axis, start * unit, (stop - start) * unit)

    def piece(self, values: Values, start: int, stop: int) -> list[Any]:
        pairs = zip(values, self.axes, strict=True)
        return [x if axis is None else self.part(x, axis, start, stop) for x, axis in pairs]

    def spans(self, step: int) -> list[tuple[int, int]]:
        return [(start, min(start + step, self.length)) for start in range(0, self.length, step)]


def by_rows(values: Values) -> Cut:
    """Along the first tensor's longest axis but the last, with all that has that axis too, such as RoPE's angles."""
    first = next(x for x in values if isinstance(x, Tensor))
    length = max(first.shape[:-1])
    axis = first.shape.index(length)
    along = (isinstance(x, Tensor) and x.ndim >= first.ndim and x.shape[axis] == length for x in values)
    return Cut(tuple(axis if has else None for has in along), axis, length)


def by_heads(values: Values) -> Cut:
    """Of `scaled_dot_product_attention`. The result is laid out so that joining its heads needs no copy."""
    has_heads = (isinstance(x, Tensor) and x.ndim > 2 and x.shape[-3] > 1 for x in values)
    axes = tuple(-3 if has else None for has in has_heads)
    length = min((x.shape[-3] for x, axis in zip(values, axes, strict=True) if axis), default=1)
    return Cut(axes, 1, length, (0, 2, 1, 3))


def run(function: Function, values: Values, cut: Cut, spans: Iterable[tuple[int, int]]) -> Any:
    wholes: list[Any] = []
    for start, stop in spans:
        parts, form = tree_flatten(function(cut.piece(values, start, stop)))
        wholes = wholes or [x if x is None else _whole(x, cut, stop - start) for x in parts]
        for whole in wholes:
            if (part := parts.pop(0)) is not None:
                cut.part(whole, cut.axis, start, stop).copy_(part)
        del part
    return tree_unflatten(wholes, form)


def _whole(part: Tensor, cut: Cut, units: int) -> Tensor:
    shape = list(part.shape)
    shape[cut.axis] = shape[cut.axis] // units * cut.length
    order = cut.order or sorted(range(part.ndim), key=lambda axis: -part.stride()[axis])
    whole = torch.empty([shape[axis] for axis in order], dtype=part.dtype, device=part.device)
    return whole.permute([order.index(axis) for axis in range(part.ndim)])


def is_exact(function: Function, values: Values, cut: Cut, at: int) -> bool:
    """On these small arguments: the part after `at` does not feel the part before it, and pieces equal the whole."""

    def outcome(call: Function, gain: float = 1.0) -> list[tuple[Tensor, int]]:
        """The results, and the arguments as the call leaves them, each with its axis."""
        given = [x.clone() if isinstance(x, Tensor) else x for x in values]
        cut.piece(given, 0, at)[next(i for i, axis in enumerate(cut.axes) if axis is not None)].mul_(gain)
        results = [(x, cut.axis) for x in tree_leaves(call(given)) if x is not None]
        return results + [(x, axis) for x, axis in zip(given, cut.axes, strict=True) if axis is not None]

    whole, disturbed = outcome(function), outcome(function, -3.0)
    pieces = outcome(lambda given: run(function, given, cut, [(0, at), (at, cut.length)]))
    for (expected, axis), (felt, _), (got, _) in zip(whole, disturbed, pieces, strict=True):
        if got.shape != expected.shape:
            return False
        tolerance = max(4 * torch.finfo(got.dtype).eps, 1e-4) * expected.float().norm()
        is_unfelt = (cut.part(felt, axis, at, cut.length) == cut.part(expected, axis, at, cut.length)).all()
        if not (is_unfelt & ((got.float() - expected.float()).norm() <= tolerance)):
            return False
    return True


class RowsKept(TorchFunctionMode):
    """Follows what is made of the cut arguments, at full size. A proof on a few rows cannot see a layer that treats
    rows from the 256th on differently, but such a layer must take its rows apart."""

    def __init__(self, values: Values, cut: Cut) -> None:
        super().__init__()
        rows = [x for x, axis in zip(values, cut.axes, strict=True) if axis is not None]
        self.leading, self.derived = rows[0].shape[: cut.axis + 1], {x.untyped_storage() for x in rows}
        self.kept = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given, made = ([x for x in tree_leaves(y) if type(x) is Tensor] for y in ((args, kwargs), result))
        made += given[:1] if func is Tensor.__setitem__ else []
        if made and any(x.untyped_storage() in self.derived for x in given):
            self.kept &= (func is not Tensor.__setitem__ and all(map(self._has_rows, made))) or _is_in_a_kernel()
            self.derived |= {x.untyped_storage() for x in made}
        return result

    def _has_rows(self, x: Tensor) -> bool:
        return x.shape[: len(self.leading)] == self.leading or (x.ndim > 1 and x.shape[0] % self.leading.numel() == 0)


def _is_in_a_kernel() -> bool:
    """comfy-kitchen's kernels and the pack's own go through their rows in chunks, and treat all alike."""
    homes = (KITCHEN, f"{__package__.rpartition('.')[0]}.kernels")
    return any(frame.f_globals.get("__name__", "").startswith(homes) for frame, _ in traceback.walk_stack(None))
