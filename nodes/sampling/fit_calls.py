"""Describes the calls of ComfyUI's diffusion models and ControlNets to the run that fits them to the card."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...xpu.device import errors
from ...xpu.guard.redo import Fitted, as_it_is
from ...xpu.sampling.plan import NetworkCall, size_of
from ...xpu.sampling.split import forwarding
from ..host import models, server
from . import fit


def of_model(
    apply_model: Callable[..., Any], given: tuple[Any, ...], options: dict[str, Any], extra: dict[str, Any]
) -> Fitted:
    """`given` are the arguments before the transformer options, from the model on."""
    model, x, _, _, prompt, _ = given
    run = run_of(x)
    if run is None or model is not run.patcher.model:
        return as_it_is
    state = run.kernels, model.manual_cast_dtype, bool(run.patcher.patches), *run.patcher.object_patches
    call = NetworkCall(
        network=model,
        function=lambda given, options, extra: apply_model(*given, options, **extra),
        arguments=(given, models.without_patches(options), extra),
        latent=x,
        size=(x.shape, state, size_of((given[2:], extra), prompt)),
        has_patches=models.has_patches(options),
        is_fatal=_is_fatal,
        estimate=lambda: model.memory_required(x.shape),
    )
    return functools.partial(run.call, call, batched=len(options.get("cond_or_uncond", ())) > 1)


def of_control(control: Any, x: Any = None) -> Fitted:
    """Only its network is fitted: ComfyUI encodes the hint in the same call, and loads models for that."""
    run = run_of(x)
    network = getattr(control, "control_model", None) or getattr(control, "t2i_model", None)
    if run is None or not isinstance(network, nn.Module):
        return as_it_is

    def fitted(work: Callable[[], Any], undo: Callable[[], None]) -> Any:
        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            latent = next((y for y in (*args, *kwargs.values()) if isinstance(y, Tensor)), x)
            size = latent.shape, run.kernels, size_of((args, kwargs), kwargs.get("context"))
            call = NetworkCall(network, _forward, (network, args, kwargs), latent, size, is_fatal=_is_fatal)
            batched = len(x) > run.shape[0]
            return run.call(call, functools.partial(original, *args, **kwargs), undo, batched=batched)

        with forwarding(network, forward):
            return work()

    return fitted


def _forward(network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return network(*args, **kwargs)


def run_of(x: Any) -> fit.Run | None:
    """None for calls that are left alone: outside ComfyUI's sampler, in training, or inside a compiled graph."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not isinstance(x, Tensor):
        return None
    run = fit.running.get()
    return run if run and x.device == run.device and run.is_counted else None


def _is_fatal(error: Exception) -> bool:
    return server.is_cancel(error) or errors.is_out_of_memory(error) or errors.says(error, errors.DEVICE_LOST)
