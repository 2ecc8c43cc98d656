"""A copy of a network and its arguments that shares their tensors, so that a trial call leaves no mark on them."""

from __future__ import annotations

import copy
import enum
import re
import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

SHARED = (Tensor, str, int, float, type(None), torch.dtype, torch.device, types.ModuleType)
# torch's own attributes, but for those that hold a module's content.
BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# Attributes that tell where a module is in its list, or where its weights rest.
WHEREABOUTS = re.compile(r"comfy_|(^|_)(id|idx|index)$")
DEPTH = 6  # of containers and objects inside one module


class StandIns:
    """Calling it copies a value. Other code's hooks and replaced methods, which may count calls, are `left_out`."""

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}
        self.left_out = False

    def __enter__(self) -> StandIns:
        return self

    def __exit__(self, *_: object) -> None:
        """A copy in a reference cycle would keep weights on the card after ComfyUI has moved them off."""
        for made in self.copies.values():
            if isinstance(made, nn.Module):
                vars(made).clear()

    def __call__(self, value: Any, depth: int = DEPTH) -> Any:
        if id(value) in self.copies or isinstance(value, SHARED):
            return self.copies.get(id(value), value)
        if isinstance(value, nn.Module):
            return self._module(getattr(value, "_orig_mod", value) if "_orig_mod" in value._modules else value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self(value.__self__, depth))
        if not depth:
            return value
        if type(value) in (list, tuple, set):
            return type(value)(self(x, depth - 1) for x in value)
        is_plain = type(value).__basicsize__ == _Plain.__basicsize__ and hasattr(value, "__dict__")
        if isinstance(value, dict):
            made = self.copies[id(value)] = copy.copy(value)
            made.update({key: self(x, depth - 1) for key, x in value.items()})
        elif is_plain and not (callable(value) or hasattr(type(value), "__del__") or isinstance(value, enum.Enum)):
            made = self.copies[id(value)] = object.__new__(type(value))
            vars(made).update({key: self(x, depth - 1) for key, x in vars(value).items()})
        else:  # it may own something outside Python, or be compared by identity as an enum is
            return value
        return made

    def _module(self, module: nn.Module) -> nn.Module:
        if is_another_packs(module):
            raise NotImplementedError(f"{type(module).__name__} may keep state where no copy reaches")
        made = self.copies[id(module)] = object.__new__(type(module))
        own, replaced = vars(made), replaced_methods(module)
        own.update(
            {key: x if key in BOOKKEEPING else self(x) for key, x in vars(module).items() if key not in replaced}
        )
        self.left_out |= bool(replaced) or any(own[name] for name in HOOKS)
        own.update({name: {} for name in HOOKS}, _compiled_call_impl=None)
        if hasattr(made, "comfy_cast_weights"):  # as if no weight were on the card
            own["comfy_cast_weights"] = True
        return made


def replaced_methods(module: nn.Module) -> dict[str, Any]:
    """Those that were set on the instance, over its class's."""
    functions = _functions(type(module))
    return {name: x for name, x in vars(module).items() if name in functions}


def is_another_packs(module: nn.Module) -> bool:
    """A block whose forward pass is a node pack's, such as a cache. Single layers, as GGUF's, keep none."""
    passes = (x for name, x in _functions(type(module)).items() if "forward" in name)
    return bool(module._modules) and any("custom_nodes" in x.__code__.co_filename for x in passes)


def _functions(kind: type) -> dict[str, Any]:
    owners = [owner for owner in reversed(kind.__mro__) if owner not in (nn.Module, object)]
    return {name: x for owner in owners for name, x in vars(owner).items() if type(x) is types.FunctionType}


def likeness(module: nn.Module) -> Hashable:
    """Equal for modules of the same make, settings and sizes, whatever their weights' values."""
    own = vars(module)
    settings = (
        (key, len(x) if isinstance(x, list) else x)
        for key, x in own.items()
        if isinstance(x, (int, float, str, list)) and not WHEREABOUTS.search(key)
    )
    weights = ((type(x), x.shape, x.dtype) for x in module._parameters.values() if x is not None)
    parts = (likeness(x) for x in module._modules.values() if x is not None)
    return type(module).__module__, type(module).__qualname__, *settings, *weights, *parts


class _Plain:
    """Instances of classes like this hold nothing but their `__dict__`."""
