"""Puts the NaN check round ComfyUI's diffusion models, ControlNets and encoders."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import comfy.clip_vision
import comfy.controlnet
import comfy.model_base
import comfy.sd
import torch
from comfy.patcher_extension import WrappersMP, copy_nested_dicts, get_all_wrappers

from ...xpu.guard.intercept import safely
from ...xpu.guard.patches import Patches
from ...xpu.guard.redo import Watch
from .host_attention import OVERRIDE, SafeOverride

KEY = "xpu_safe"

_watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()


def install(patches: Patches) -> None:
    """Every model starts afresh on fast attention."""
    _watches.clear()
    patches.wrap(comfy.model_base.BaseModel, "_apply_model", _apply_model)
    for control in _descendants(comfy.controlnet.ControlBase):
        if "get_control" in vars(control):
            patches.wrap(control, "get_control", _get_control)
    for name in ("encode_from_tokens", "encode_from_tokens_scheduled"):
        patches.wrap(comfy.sd.CLIP, name, functools.partial(_encode, "text encoder", _embeddings))
    patches.wrap(comfy.clip_vision.ClipVisionModel, "encode_image", functools.partial(_encode, "image encoder", vars))


def _apply_model(
    original: Callable[..., Any],
    model: Any,
    x: Any,
    t: Any,
    c_concat: Any = None,
    c_crossattn: Any = None,
    control: Any = None,
    transformer_options: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Runs inside every wrapper but those of the network itself. If it has any, they get a check inside them too."""
    options = transformer_options or {}
    if get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options):
        wrappers = copy_nested_dicts(options["wrappers"])
        wrappers[WrappersMP.DIFFUSION_MODEL][KEY] = [_network]
        options = {**options, "wrappers": wrappers}
    call = functools.partial(original, model)
    args = (x, t, c_concat, c_crossattn, control, options)
    return _checked(_watch(model, "diffusion model"), call, args, kwargs, options, (x, c_concat, c_crossattn))


def _network(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The innermost wrapper, so a cache never sees a bad output."""
    options = next((x for x in (*args, *kwargs.values()) if isinstance(x, dict) and "wrappers" in x), {})
    return _checked(_watch(executor.class_obj, "diffusion model"), executor, args, kwargs, options, args[:3])


def _get_control(original: Callable[..., Any], control: Any, *args: Any, **kwargs: Any) -> Any:
    options = next((x for x in (*args, *kwargs.values()) if isinstance(x, dict) and "sigmas" in x), {})
    call = functools.partial(original, control)
    return _checked(_watch(control, "ControlNet"), call, args, kwargs, options, args[:1])


def _checked(
    watch: Watch,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: dict[str, Any],
    inputs: Any,
) -> Any:
    """`options` are the transformer options among the arguments."""
    # The check would split a compiled graph, so it is left to the one outside. EasyCache splits the graph anyway.
    if torch.compiler.is_compiling() and "easycache" not in options:
        return call(*args, **kwargs)

    def spare(x: Any) -> Any:
        """A network pops the ControlNet's outputs from their lists, and writes into its options."""
        return x.copy() if x is options else copy_nested_dicts(x) if isinstance(x, dict) else x

    spare_args, spare_kwargs = [spare(x) for x in args], {name: spare(x) for name, x in kwargs.items()}
    caches = [(cache, cache.copy()) for cache in _key_caches(options)]

    def safe() -> Any:
        for cache, before in caches:
            cache.clear()
            cache.update(before)
        for given, copy in zip((*args, *kwargs.values()), (*spare_args, *spare_kwargs.values()), strict=True):
            if given is options:
                copy[OVERRIDE] = SafeOverride(copy.get(OVERRIDE))
        return safely(lambda: call(*spare_args, **spare_kwargs))

    return watch.run(lambda: call(*args, **kwargs), safe, lambda: _step(options), inputs)


def _key_caches(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Keys and values that a call keeps for later ones: autoregressive Wan's, and those of Flux KV Cache."""
    kept = [getattr(patch, "cache", None) for patch in options.get("patches", {}).get("attn1_patch", ())]
    return [cache for cache in (*kept, *options.get("ar_state", {}).get("kv_caches", ())) if type(cache) is dict]


def _encode(
    name: str, checked: Callable[[Any], Any], original: Callable[..., Any], encoder: Any, *args: Any, **kwargs: Any
) -> Any:
    call = functools.partial(original, encoder, *args, **kwargs)
    return _watch(encoder, name).run(call, lambda: safely(call), checked=checked)


def _embeddings(output: Any) -> Any:
    """Leaves out an encoder's extras, since a mask among them may hold -inf."""
    if isinstance(output, dict):
        return [output.get("cond"), output.get("pooled_output")]
    return [_embeddings(part) for part in output] if isinstance(output, (list, tuple)) else output


def _watch(model: Any, name: str) -> Watch:
    return _watches.get(model) or _watches.setdefault(model, Watch(name))


def _step(options: dict[str, Any]) -> str:
    if "sample_sigmas" not in options or "sigmas" not in options:
        return ""
    starts, sigma = options["sample_sigmas"].tolist()[:-1], options["sigmas"].max().item()
    direction = 1 if starts[0] >= starts[-1] else -1  # unsampling climbs
    step = sum(direction * (start - sigma) >= -1e-5 * sigma for start in starts)
    return f" at step {max(step, 1)} of {len(starts)}"


def _descendants(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)
