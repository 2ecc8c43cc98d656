"""Splits a network's token-wise layers by rows and its attention by heads, while it runs its own forward pass.

No model is named here. A layer is split if a dry run shows that this would save memory and that it keeps its rows
apart, and a real trial on a few rows agrees.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _pop_mode_temporarily

from ..device import errors
from . import pieces
from .dry_run import KITCHEN, DryRun, spec
from .pieces import PROOF_CUT, PROOF_ROWS, Cut, Function, Values
from .stand_in import HOOKS, StandIns, is_another_packs, likeness, replaced_methods

NORMS = (F.rms_norm, F.layer_norm, torch.rms_norm, torch.layer_norm)
FEWEST_ROWS = 8 * PROOF_ROWS
# A layer's temporaries are taken to be at most this many times its input.
WIDEST = 32
# How a layer may object to the shape of a trial.
OBJECTIONS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError)


class Splitter(TorchFunctionMode):
    """Keeps each layer's temporaries to about `piece` bytes. `known` holds what was learnt of the network before."""

    def __init__(self, network: nn.Module, device: torch.device, piece: int, known: dict[Hashable, Any]) -> None:
        super().__init__()
        self.network, self.device, self.piece, self.known = network, device, piece, known
        self.is_dry = self.busy = False
        self.watched = {layer for layer in network.modules() if _is_watched(layer)}

    @contextlib.contextmanager
    def applied(self, copies: StandIns | None = None) -> Iterator[None]:
        """To the network, or to its stand-in in a dry run."""
        self.is_dry = copies is not None
        with contextlib.ExitStack() as stack, self:
            for layer in self.network.modules():
                if "_orig_mod" not in layer._modules:
                    target = copies(layer) if copies else layer
                    stack.enter_context(forwarding(target, functools.partial(self._layer, layer, target)))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and not self.busy and len(args) > 2 and args[0].ndim == 4:
            return self._attention(_bound(func, args, kwargs), [*args, *kwargs.values()])
        if (func in NORMS or _is_token_wise(func)) and self._is_candidate([*args, *kwargs.values()]):
            function, values = _bound(func, args, kwargs), [*args, *kwargs.values()]
            with self._busy():
                if step := self._step(func, values, functools.partial(_bound, args=args, kwargs=kwargs)):
                    return self._run(function, values, pieces.by_rows(values), step)
        return func(*args, **kwargs)

    def _layer(self, layer: nn.Module, target: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """`target` is the layer that runs: `layer` or its stand-in."""
        values = [*args, *kwargs.values()]

        def dense(call: Callable[..., Any]) -> Function:
            function = _bound(call, args, kwargs)
            return lambda given: function([x.contiguous() if isinstance(x, Tensor) else x for x in given])

        if self._is_candidate(values) and self.watched.isdisjoint(layer.modules()):
            with self._busy():
                if step := self._step(layer, values, dense):
                    with _weights_on(target, next(x.device for x in values if isinstance(x, Tensor))):
                        return self._run(dense(forward), values, pieces.by_rows(values), step)
        return forward(*args, **kwargs)  # its own layers may still be split

    def _attention(self, function: Function, values: Values) -> Tensor:
        cut = pieces.by_heads(values)
        step = max(1, cut.length * self.piece // max(values[0].nbytes, 1))
        if step >= cut.length:
            return function(values)
        small = [x[:1, :, :PROOF_ROWS] for x in values[:3]]
        grouped = small[0].shape[1] != small[1].shape[1]

        def plain(given: Values) -> Tensor:
            return F.scaled_dot_product_attention(given[0], given[1], given[2], enable_gqa=grouped)

        with self._busy():
            proved = self._is_proved(("heads", *(x.shape for x in small)), plain, small, pieces.by_heads(small), 1)
            return self._run(function, values, cut, step) if proved else function(values)

    def _is_candidate(self, values: Values) -> bool:
        """Options in a dict or a list may hold something for each row, which could not be cut with them."""
        tensors = [x for x in values if isinstance(x, Tensor)]
        if self.busy or not tensors or tensors[0].ndim < 2 or tensors[0].nbytes * WIDEST <= self.piece:
            return False
        simple = all(_is_simple(x) or (isinstance(x, Tensor) and x.is_floating_point()) for x in values)
        return simple and max(tensors[0].shape[:-1]) >= FEWEST_ROWS

    def _step(self, call: Any, values: Values, bind: Callable[[Any], Function]) -> int:
        """The rows of a piece, or 0 if this call of a layer or a function stays whole."""
        cut, make = pieces.by_rows(values), likeness(call) if isinstance(call, nn.Module) else call
        key = (make, *((x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in values))
        if key not in self.known:
            with StandIns() as copies:
                self.known[key] = self._tried(lambda: self._examine(bind(copies(call)), values, cut))
        temporaries, results = self.known[key] or (0, 0)
        # Each piece of a feed-forward layer rebuilds its weights, and it runs when attention's tensors are gone.
        has_layers = isinstance(call, nn.Module) and bool(call._modules)
        piece = max(self.piece, has_layers * next(x.nbytes for x in values if isinstance(x, Tensor)))
        if temporaries - results <= piece:
            return 0
        small = cut.piece(values, 0, PROOF_ROWS)
        if not self._is_proved(("rows", key), bind(call), small, cut._replace(length=PROOF_ROWS), PROOF_CUT):
            return 0
        return max(PROOF_ROWS, math.ceil(cut.length / math.ceil(temporaries / piece)))

    def _examine(self, function: Function, values: Values, cut: Cut) -> tuple[int, int] | None:
        """The bytes that grow with the rows, and the results' among them. None if it mixes rows or keeps any."""

        def hollow() -> Values:
            return [spec(x).made() if isinstance(x, Tensor) else x for x in values]

        with DryRun(self.device) as one_row:
            function(cut.piece(hollow(), 0, 1))
        with DryRun(self.device) as whole:
            given, inputs = hollow(), whole.used
            result = function(given)
            results = whole.used - inputs
            del given, result
            is_kept = whole.used > 0
        with DryRun(self.device), pieces.RowsKept(given := hollow(), cut) as rows:
            function(given)
        return (whole.peak - one_row.peak, results) if rows.kept and not is_kept else None

    def _is_proved(self, key: Hashable, function: Function, like: Values, cut: Cut, at: int) -> bool:
        def prove() -> bool:
            generator = torch.Generator().manual_seed(0)
            values = [
                torch.randn(x.shape, generator=generator).to(self.device, x.dtype) if isinstance(x, Tensor) else x
                for x in like
            ]
            return pieces.is_exact(function, values, cut, at)

        if key not in self.known:
            self.known[key] = self._tried(prove)
        return bool(self.known[key])

    def _tried(self, trial: Callable[[], Any]) -> Any:
        """Outside the dry run, if one is going on. None if the layer objects. Running out of memory is no verdict."""
        try:
            with _pop_mode_temporarily() if self.is_dry else contextlib.nullcontext():
                return trial()
        except OBJECTIONS as error:
            if errors.is_out_of_memory(error) or errors.says(error, errors.DEVICE_LOST):
                raise
            return None

    def _run(self, function: Function, values: Values, cut: Cut, step: int) -> Any:
        spans = cut.spans(step)
        return pieces.run(function, values, cut, spans[:2] + spans[2:][-1:] if self.is_dry else spans)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False


@contextlib.contextmanager
def forwarding(layer: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile the layer's calls become `wrapper(forward, ...)`."""
    own, before = vars(layer), vars(layer).get("forward")
    own["forward"] = mine = functools.partial(wrapper, layer.forward)
    try:
        yield
    finally:
        if own.get("forward") is mine:
            own.pop("forward") if before is None else own.update(forward=before)


@contextlib.contextmanager
def _weights_on(layer: nn.Module, device: torch.device) -> Iterator[None]:
    """Weights that rest in RAM cross to the card once, and not for each piece."""
    tables: list[dict[str, Any]] = [part._parameters for part in layer.modules()]
    moved = [(table, name, x) for table in tables for name, x in table.items() if x is not None and x.device != device]
    try:
        for table, name, weight in moved:
            table[name] = weight.to(device)
        yield
    finally:
        for table, name, weight in moved:
            table[name] = weight


def _bound(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
    count, names = len(args), tuple(kwargs)
    return lambda values: call(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _is_watched(layer: nn.Module) -> bool:
    """By another pack's code, which must see each call once and whole. ComfyUI's bypass LoRAs are no such code."""
    is_replaced = any(not getattr(x, "__module__", "").startswith("comfy.") for x in replaced_methods(layer).values())
    return is_replaced or is_another_packs(layer) or any(getattr(layer, name) for name in HOOKS)


def _is_token_wise(func: Any) -> bool:
    space, _, name = getattr(func, "_qualified_op_name", "").partition("::")
    return space == KITCHEN and ("rope" in name or "adaln" in name)


def _is_simple(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(isinstance(x, int) for x in value)
    return value is None or isinstance(value, (int, float, str, torch.dtype))
