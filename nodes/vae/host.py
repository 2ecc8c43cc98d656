"""All that the VAE jobs need of ComfyUI's internals."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management as management
import comfy.ops
import comfy.sd
import comfy.utils
import torch
from torch import Tensor, nn

from ...xpu.kernels.attention import WORKSPACE, attention
from ...xpu.kernels.bounded import DeviceFull
from ...xpu.vae.recognise import Direction
from ...xpu.vae.weights import Source, locate, plain_source

# As they were before the guard sent them to the engine.
STOCK = {name: inspect.unwrap(getattr(comfy.sd.VAE, name)) for name in ("decode", "encode")}
TILED_RETRIES = ("{}_tiled_", "{}_tiled_1d", "{}_tiled_3d", "_{}_tiled_owned")
PATCHES = ("patches", "object_patches", "weight_wrapper_patches", "injections", "hook_patches")


def makes_pictures(vae: Any) -> bool:
    """Not sound or shapes."""
    is_sound = getattr(vae, "extra_1d_channel", None) is not None or vae.output_channels == 2
    return vae.latent_dim > 1 and not is_sound


def patched(vae: Any, direction: Direction) -> str:
    """What other code has changed round the model, if anything."""
    if any(getattr(vae.patcher, name, None) for name in PATCHES):
        return "it carries patches, such as a LoRA"
    if direction == "encode" and getattr(vae, "format_encoded", None):
        return "it reshapes its latents"
    ends = vae.process_output if direction == "decode" else vae.process_input
    if getattr(ends, "__module__", "") != comfy.sd.__name__ and not getattr(ends, "per_pixel", False):
        return "other code has changed how it scales pixels"
    return ""


def output_dtype(vae: Any) -> torch.dtype:
    return vae.vae_output_dtype() if hasattr(vae, "vae_output_dtype") else torch.float32


def supports_bf16(device: torch.device) -> bool:
    return bool(management.should_use_bf16(device))


def reserved_memory(device: torch.device) -> int:
    """--reserve-vram, or ComfyUI's default for it."""
    return 0 if device.type == "cpu" else int(management.extra_reserved_memory())


def missing_weights(vae: Any) -> int:
    """Bytes that loading will still take on the device."""
    return 0 if vae.device.type == "cpu" else max(0, vae.patcher.model_size() - vae.patcher.loaded_size())


def other_models(vae: Any) -> int:
    """Bytes on the VAE's device that ComfyUI could free."""
    others = [
        model for model in management.loaded_models() if model is not None and model.model is not vae.patcher.model
    ]
    return sum(model.loaded_size() for model in others if model.load_device == vae.device != torch.device("cpu"))


def load(vae: Any, memory: int) -> None:
    """ComfyUI makes room by its own count of free memory, which on Intel GPUs leaves out other programs."""
    management.load_models_gpu([vae.patcher], memory_required=memory, force_full_load=vae.disable_offload)


def counted_free(device: torch.device) -> int:
    return int(management.get_free_memory(device))


def free_device(vae: Any) -> None:
    """Unloads every other model."""
    own = [loaded for loaded in management.current_loaded_models if loaded.model is vae.patcher]
    management.free_memory(1e30, vae.device, keep_loaded=own)
    management.soft_empty_cache()


def free_host(needed: int) -> None:
    """Drops cached results and pinned weights, where this ComfyUI can."""
    if release := getattr(getattr(comfy, "memory_management", None), "extra_ram_release", None):
        release(needed)
    if release := getattr(management, "free_pins", None):
        release(needed)


def on_device(vae: Any) -> contextlib.AbstractContextManager[Any]:
    select = getattr(management, "cuda_device_context", None)
    return select(vae.device) if select else contextlib.nullcontext()


def source(vae: Any) -> Source:
    """With dynamic VRAM the weights on the device are not the modules' parameters, and are only lent."""
    model = vae.first_stage_model
    plain = plain_source(model)
    if not vae.patcher.is_dynamic():
        return plain

    def read(name: str, device: torch.device) -> Tensor:
        module, leaf = locate(model, name)
        if leaf not in ("weight", "bias") or not getattr(module, "comfy_cast_weights", False):
            return plain(name, device)
        lent = comfy.ops.cast_bias_weight(module, dtype=vae.vae_dtype, device=device, offloadable=True)
        tensor = lent[leaf == "bias"].clone()
        comfy.ops.uncast_bias_weight(module, *lent)
        return tensor

    return read


def progress() -> Callable[[float], None]:
    """Shows the share done, and raises when the user cancels."""
    bar, shown = comfy.utils.ProgressBar(100), -1

    def show(done: float) -> None:
        nonlocal shown
        management.throw_exception_if_processing_interrupted()
        if (percent := round(100 * done)) > shown:
            bar.update_absolute(shown := percent)

    return show


def prepare_twin(twin: nn.Module) -> None:
    for module in twin.modules():
        if hasattr(module, "optimized_attention"):  # xformers has no CPU kernel
            module.optimized_attention = _attend(WORKSPACE)  # type: ignore[assignment]
        if isinstance(module, nn.Linear) and module.weight is None:  # dynamic VRAM allocates these when it loads them
            nn.Linear.__init__(module, module.in_features, module.out_features)


@contextlib.contextmanager
def chunked_attention(model: nn.Module, workspace: int) -> Iterator[None]:
    """Each block keeps its own attention function, and the unfused ones size their chunks by all free memory."""
    blocks = {module: vars(module)["optimized_attention"] for module in model.modules() if _is_vae_attention(module)}
    try:
        for module in blocks:
            vars(module)["optimized_attention"] = _attend(workspace)
        yield
    finally:
        for module, own in blocks.items():
            vars(module)["optimized_attention"] = own


def _is_vae_attention(module: nn.Module) -> bool:
    return getattr(vars(module).get("optimized_attention"), "__module__", "").endswith("diffusionmodules.model")


def _attend(workspace: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result = attention(query.flatten(2).mT, key.flatten(2).mT, value.flatten(2).mT, workspace=workspace)
        return result.mT.contiguous().view(query.shape)

    return attend


def untiled(vae: Any, direction: Direction, dtype: torch.dtype, output: torch.device) -> Any:
    """A stand-in for the VAE that never falls back to tiles, and takes its batch at once: room is made already."""

    def refuse(*_: Any, **__: Any) -> None:
        raise DeviceFull("The device ran out of memory.")

    view = copy.copy(vae)
    view.xpu_safe_bypass, view.vae_dtype, view.output_device = True, dtype, output
    vars(view).update({name.format(direction): refuse for name in TILED_RETRIES})
    setattr(view, f"memory_used_{direction}", lambda *_: 1)
    return view


def estimate(vae: Any, direction: Direction, shape: torch.Size) -> int:
    return int(getattr(vae, f"memory_used_{direction}")(shape, vae.vae_dtype))


def is_cancel(error: BaseException) -> bool:
    return isinstance(error, management.InterruptProcessingException)
