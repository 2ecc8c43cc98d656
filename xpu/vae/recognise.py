"""Finds a model's family, and notices what other code has changed in it."""

from __future__ import annotations

import functools
import hashlib
import weakref
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from .families import FAMILIES
from .network import Network
from .weights import Part

Direction = Literal["decode", "encode"]

# Attributes that change what a module computes, but not its size. The first-use check gives its narrow model the same.
SETTINGS = frozenset(
    {"padding_mode", "padding", "stride", "dilation", "groups", "num_groups", "eps", "bn_eps", "mode", "scale_factor"}
    | {"tanh_out", "sample", "causal", "decode_timestep", "decode_noise_scale"}
)
METHODS = ("forward", "_conv_forward", "decode", "encode")


class Unplanned(Exception):
    """Why a VAE has no planned path, as the end of a sentence."""


@dataclass(frozen=True)
class Description:
    family: Any
    direction: Direction
    network: Network
    digest: str  # of the model's structure, settings and code


_described: weakref.WeakKeyDictionary[nn.Module, dict[Direction, tuple[object, Description]]]
_described = weakref.WeakKeyDictionary()


def describe(model: nn.Module, direction: Direction) -> Description:
    family = next((family for family in FAMILIES if family.matches(Part(model))), None)
    if family is None:
        raise Unplanned("its kind has no planned path")
    if not hasattr(family, f"{direction}r"):
        raise Unplanned(f"{family.NAME} has no planned {direction}")
    state = _state(model, direction)
    known = _described.setdefault(model, {})
    if direction not in known or known[direction][0] != state:
        known[direction] = state, Description(family, direction, network(family, model, direction), _digest(state))
    return known[direction][1]


def network(family: Any, model: nn.Module, direction: Direction) -> Network:
    try:
        return getattr(family, f"{direction}r")(Part(model))
    except (AttributeError, ValueError, RuntimeError) as error:
        raise Unplanned(f"its layers differ from those of {family.NAME} ({error})") from error


def modules(model: nn.Module, direction: Direction) -> list[tuple[str, nn.Module]]:
    """All but the other half's."""
    found = [("", model)]
    for name, module in found:
        children = module._modules.items()
        found += [(f"{name}{key}.", child) for key, child in children if child is not None and key != _OTHER[direction]]
    return found


_OTHER = {"decode": "encoder", "encode": "decoder"}


def settings(module: nn.Module) -> dict[str, Any]:
    attributes = module.__dict__
    return {name: attributes[name] for name in sorted(SETTINGS.intersection(attributes))}


def _state(model: nn.Module, direction: Direction) -> tuple[list[Any], list[Any]]:
    parts = []
    for name, module in modules(model, direction):
        if module._forward_hooks or module._forward_pre_hooks or not module.__dict__.keys().isdisjoint(METHODS):
            raise Unplanned(f"other code has patched its {name.rstrip('.') or 'model'}")
        weight = module._parameters.get("weight")
        if weight is not None and type(weight) is not nn.Parameter:
            raise Unplanned("its weights are quantised")
        parts.append((name, type(module), getattr(weight, "shape", None), settings(module)))
    classes = dict.fromkeys(part[1] for part in parts)
    return parts, [getattr(kind, method, None) for kind in classes for method in METHODS]


def _digest(state: tuple[list[Any], list[Any]]) -> str:
    digest = hashlib.sha256(repr(state[0]).encode())
    for method in filter(None, state[1]):
        digest.update(_code(method))
    return digest.hexdigest()


@functools.cache
def _code(method: Any) -> bytes:
    code = getattr(method, "__code__", None)
    return code.co_code + repr(code.co_names).encode() if code else type(method).__name__.encode()
