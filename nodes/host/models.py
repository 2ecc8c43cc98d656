"""ComfyUI's wrappers round a diffusion model, and its nested latents."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy import patcher_extension
from torch import Tensor

KEY = "xpu_safe"


def wrap_sampling(model: Any, wrapper: Callable[..., Any]) -> None:
    """In the place of the pack's earlier wrapper, if it has one."""
    model.remove_wrappers_with_key(patcher_extension.WrappersMP.OUTER_SAMPLE, KEY)
    model.add_wrapper_with_key(patcher_extension.WrappersMP.OUTER_SAMPLE, KEY, wrapper)


def inside_other_wrappers(options: dict[str, Any], wrapper: Callable[..., Any]) -> dict[str, Any]:
    """Transformer options in which `wrapper` is the network's innermost, if it has others."""
    kind = patcher_extension.WrappersMP.DIFFUSION_MODEL
    if not patcher_extension.get_all_wrappers(kind, options):
        return options
    wrappers = patcher_extension.copy_nested_dicts(options["wrappers"])
    wrappers[kind][KEY] = [wrapper]
    return {**options, "wrappers": wrappers}


# Transformer options that hold other code, which may count or keep the calls that it sees.
PATCHES = ("patches", "patches_replace", "wrappers", "callbacks", "optimized_attention_override", "easycache")


def without_patches(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in PATCHES}


def has_patches(options: dict[str, Any]) -> bool:
    """That run inside the network, or round it."""
    wrappers = patcher_extension.get_all_wrappers(patcher_extension.WrappersMP.DIFFUSION_MODEL, options)
    return bool(wrappers or options.get("patches") or options.get("patches_replace"))


def latent_scales(model: Any) -> tuple[int, float | None]:
    """The pixels and the frames that one step of the latent stands for. ComfyUI rounds MiniMax H3's 17 to 5 up."""
    form = model.model.latent_format
    frames = 17 / 5 if type(form).__name__.startswith("MiniMaxH3") else getattr(form, "temporal_downscale_ratio", None)
    return getattr(form, "spacial_downscale_ratio", 8), frames


def nested(tensors: list[Tensor]) -> Any:
    from comfy import nested_tensor

    return nested_tensor.NestedTensor(tensors)
