"""Runs a network without its arithmetic, to learn what memory it would take.

What comes of the latent or a weight is `meta`. Timesteps, masks and position tables are small and stay real, since
models read their values and keep them in caches.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..guard import intercept
from .stand_in import likeness

aten, Key = torch.ops.aten, torch._C.DispatchKey
META = torch.device("meta")
LARGEST_REAL = 32 * 2**20
REPEATS = 3
KITCHEN = "comfy_kitchen"  # its operators are plain torch inside
IRRELEVANT = ("pin_memory", "non_blocking", "generator")  # to the size of a result


class Spec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    def empty(self) -> Tensor:
        """Unseen by any dry run."""
        with torch._C._DisableTorchDispatch():
            return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=META)

    def made(self) -> Tensor:
        """As an operation's result."""
        return self.empty().new_empty_strided(self.shape, self.stride)


def spec(x: Tensor) -> Spec:
    return Spec(x.size(), x.stride(), x.dtype)  # a GGUF weight's `shape` is that of its unpacked form


def has_wrapper(types: Any) -> bool:
    """Such as a quantised weight, which takes itself apart into plain tensors if a mode lets it go first."""
    return any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types)


class DryRun(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.used, self.peak = device, 0, 0
        self.trace: list[int] = []  # as `allocator.reserved` takes it
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()  # storages, which alone may be written to
        self.unwritten: weakref.WeakSet[Any] = weakref.WeakSet()  # real ones that a skipped operation would have filled

    def skip_repeats(self, network: nn.Module) -> None:
        """Of a stand-in's many equal blocks, the first few show all that the rest would take."""
        seen: dict[Hashable, list[Any]] = {}

        def block(make: Hashable, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            runs = seen.setdefault((make, *map(spec, given)), [])
            if len(runs) == REPEATS:
                parts, form = runs[-1]
                return tree_unflatten([given[x] if isinstance(x, int) else x.made() for x in parts], form)
            result = forward(*args, **kwargs)
            parts, form = tree_flatten(result)
            if all(isinstance(x, Tensor) and x.is_meta for x in parts):
                places = {id(x): place for place, x in enumerate(given)}
                runs.append(([places.get(id(x), spec(x)) for x in parts], form))
            return result

        for blocks in network.modules():
            for one in blocks.children() if isinstance(blocks, nn.ModuleList) and len(blocks) > REPEATS else ():
                vars(one)["forward"] = functools.partial(block, likeness(one), one.forward)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if has_wrapper(types):
            return NotImplemented
        if func is intercept.SDPA:
            return self._attention(*args, **kwargs)
        if inner := inner_kernel(func, self.device.type):
            with self:
                return inner(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return func(*args, **kwargs) if _is_view(func) else self._operation(func, args, kwargs)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
        with self:
            made = spec(query).empty().new_empty(*query.shape[:-1], value.shape[-1])
        if workspace := intercept.workspace(query, key, value, *rest[:1]):
            self._release(self._take(workspace))
        return made

    def _operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [x for x in _flat((*args, *kwargs.values())) if isinstance(x, Tensor)]
        hollow = any(map(self._is_hollow, tensors))
        place = kwargs.get("device") or next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        on_card = place.type in ("meta", self.device.type)
        if func is aten._local_scalar_dense.default:
            return 0 if hollow else func(*args)
        if func is aten._to_copy.default and place == META and self._is_there_already(args[0], kwargs):
            return args[0]
        if func is aten.index.Tensor and hollow:
            args = (args[0], [part for index in args[1] for part in self._positions(index)])
        written = _written(func, args, kwargs)
        if written and (hollow or any(x.untyped_storage() not in self.made for x in written)):
            self.unwritten.update(x.untyped_storage() for x in written)
            return None if not func._schema.returns else written[0] if len(written) == 1 else tuple(written)
        is_sized = not written and not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*func.tags}
        result = _on_meta(func, args, kwargs) if hollow or (on_card and is_sized) else None
        if not hollow and all(x.nbytes <= LARGEST_REAL for x in _flat((result,)) if isinstance(x, Tensor)):
            result = func(*args, **kwargs | {"device": self.device} if kwargs.get("device") == META else kwargs)
        for x in () if written else _flat((result,)):
            if isinstance(x, Tensor) and (storage := x.untyped_storage()) not in self.made:
                self.made.add(storage)
                if on_card:
                    weakref.finalize(storage, self._release, self._take(storage.nbytes())).atexit = False
        return result

    def _take(self, size: int) -> int:
        self.trace.append(size)
        self.used += size
        self.peak = max(self.peak, self.used)
        return len(self.trace) - 1

    def _release(self, place: int) -> None:
        self.trace.append(~place)
        self.used -= self.trace[place]

    def _is_hollow(self, x: Tensor) -> bool:
        is_weight = isinstance(x, nn.Parameter) or (x.itemsize == 1 and x.dtype != torch.bool and x.ndim == 2)
        return x.is_meta or is_weight or x.untyped_storage() in self.unwritten

    def _is_there_already(self, x: Tensor, options: dict[str, Any]) -> bool:
        """The model asks for the latent's device, which would be the card."""
        return x.device == self.device and not self._is_hollow(x) and options.get("dtype") in (None, x.dtype)

    def _positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """A real mask tells how many elements it picks."""
        is_mask = index is not None and index.dtype == torch.bool and not self._is_hollow(index)
        return index.nonzero(as_tuple=True) if index is not None and is_mask else (index,)


@functools.cache
def inner_kernel(func: Any, device: str) -> Callable[..., Any] | None:
    """Of an operation that is made of others, whose results count too."""
    if func.namespace == KITCHEN and func._schema.is_mutable:
        # It would compare addresses, which `meta` lacks. Its twin does the same work into a new tensor.
        twin = getattr(getattr(torch.ops, KITCHEN), func._opname.removesuffix("_"))
        return lambda *args, **kwargs: (twin(*args, **kwargs), None)[1]
    key = Key.CompositeExplicitAutograd if func.namespace == KITCHEN else Key.CompositeImplicitAutograd
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_fused = device != "meta" and has_kernel(getattr(Key, device.upper()))
    return functools.partial(func._op_dk, key) if has_kernel(key) and not is_fused else None


@functools.cache
def _is_view(func: Any) -> bool:
    return func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    given = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
    changed = (given.get(one.name) for one in func._schema.arguments if one.alias_info and one.alias_info.is_write)
    return [x for x in _flat(tuple(changed)) if isinstance(x, Tensor)]


def _flat(values: tuple[Any, ...]) -> list[Any]:
    """An operator's arguments nest one deep at most."""
    return [y for x in values for y in (x if isinstance(x, (list, tuple)) else (x,))]


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return spec(value)
    return tuple(map(_described, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def _hollowed(value: Any) -> Any:
    if isinstance(value, Spec):
        return value.empty()
    if len(value) == 2 and isinstance(value[0], type):
        return value[1]
    return [_hollowed(x) for x in value]


def _on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    options = {name: META if name == "device" else x for name, x in kwargs.items() if name not in IRRELEVANT}
    result = _hollowed(_result(func, _described(args), tuple(options), _described(tuple(options.values()))))
    return tuple(result) if len(func._schema.returns) > 1 else result


@functools.lru_cache(maxsize=8192)
def _result(func: Any, args: Any, names: tuple[str, ...], values: Any) -> Any:
    """Most of torch's `meta` kernels are slow Python, and a network repeats its calls."""
    with torch._C._DisableTorchDispatch():
        return _described(func(*_hollowed(args), **dict(zip(names, _hollowed(values), strict=True))))
