"""Turns the guard on and off. That happens between jobs, on ComfyUI's worker thread, never under a running model."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import folder_paths
import torch

from ...xpu import events, settings
from ...xpu.guard import rules
from ...xpu.guard.intercept import Interceptor
from ...xpu.guard.patches import Patches
from ..compatibility import tolerated
from . import checks, host_attention, stock_vae

WHY = {
    "forced-on": "The guard is on, as set, with the rules of every Intel GPU.",
    "forced-off": "The guard is off, as set.",
    "intel-gpu": "The guard is on, because ComfyUI uses an Intel GPU.",
    "failed": "The guard could not start. ComfyUI's console has the error.",
    "no-intel-gpu": "The guard is off, because ComfyUI does not use an Intel GPU.",
}
ON = ("forced-on", "intel-gpu")

_interceptor: Interceptor | None = None
_patches = Patches()
_job_hook = Patches()
_why = "no-intel-gpu"


def enabled() -> bool:
    return _why in ON


def status() -> dict[str, Any]:
    """`pending` is true while a changed setting waits for the next job. Never touches the GPU."""
    interceptor = _interceptor  # the worker thread may drop it meanwhile
    in_force = interceptor.rules if interceptor and enabled() else ()
    return {
        "on": enabled(),
        "why": _why,
        "message": WHY[_why],
        "pending": notice() and _why != "failed",
        "rules": [{"id": rule.id, "reason": rule.reason, "source": rule.source} for rule in in_force],
    }


def notice() -> bool:
    """Whether the setting has changed. If so, the next job will see to it. Safe on any thread."""
    changed = _wanted() != _why
    if changed:
        _follow_jobs()
    return changed


def refresh() -> None:
    """Brings the guard in line with the setting, the self-test's rules and the packs loaded since."""
    global _why
    why = _wanted()
    if why in ON:
        try:
            _protect(worst_case=why == "forced-on")
        except Exception:
            remove()
            _why = "failed"
            raise
        with tolerated("guard-vae", "ComfyUI's own VAE nodes keep no budget"):
            stock_vae.install(_patches)
        _follow_jobs()
        if why != _why:
            events.record("guard", WHY[why])
    else:
        remove()
    _why = why


def remove() -> None:
    """Leaves torch and ComfyUI as they were."""
    global _why
    _unprotect()
    _job_hook.remove()
    _why = "forced-off"


@contextlib.contextmanager
def lent() -> Iterator[None]:
    """Protects attention and models for a while, if the guard does not already."""
    if _interceptor:
        yield
        return
    try:
        with _protect(worst_case=False).own_compile_cache():
            yield
    finally:
        _unprotect()


def _wanted() -> str:
    choice = settings.load(folder_paths.get_user_directory()).guard
    if choice != "auto":
        return f"forced-{choice}"
    return "intel-gpu" if comfy.model_management.is_intel_xpu() else "no-intel-gpu"


def _protect(*, worst_case: bool) -> Interceptor:
    global _interceptor
    device = comfy.model_management.get_torch_device()
    _interceptor = _interceptor or Interceptor(device)
    _interceptor.follow(rules.for_device(device, worst_case=worst_case))
    with tolerated("guard-unfused", "ComfyUI's unfused attention is not bounded"):
        host_attention.bound_unfused(_patches, device)
    with tolerated("guard-checks", "models are not checked for NaN"):
        checks.install(_patches)
    return _interceptor


def _unprotect() -> None:
    global _interceptor
    _patches.remove()
    if _interceptor:
        _interceptor.remove()
    _interceptor = None


def _follow_jobs() -> None:
    import execution

    _job_hook.wrap(execution.PromptExecutor, "execute", _run_job)


def _run_job(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # An error that left this function would end ComfyUI's worker thread.
    with tolerated("guard", "attention may run unguarded"):
        was_on, routing = enabled(), _routing()
        if was_on and _wanted() not in ON:
            _rescue_hooks().remove()  # first, since they went in over ours
        refresh()
        if _routing() != routing and "torch._dynamo" in sys.modules:
            torch.compiler.reset()  # compiled graphs have the old routing baked in
        if enabled() and not was_on:
            _rescue_hooks().install()
    with _interceptor.own_compile_cache() if _interceptor else contextlib.nullcontext():
        return original(*args, **kwargs)


def _rescue_hooks() -> Any:
    """They come and go with the guard."""
    from ..rescue import hooks

    return hooks


def _routing() -> list[str]:
    return [rule.id for rule in _interceptor.rules] if _interceptor else []
