"""The few calls that differ between torch.xpu, torch.cuda and the CPU."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch

from . import gpus

# The share of a card that the desktop and other programs are taken to hold where the driver will not say.
UNSEEN_SHARE = 0.15


class Held(NamedTuple):
    """Bytes, as torch's allocator counts them."""

    allocated: int
    reserved: int
    peak: int


def backend(device: torch.device) -> Any:
    """torch.xpu or torch.cuda; None for a device that has no allocator of its own."""
    return getattr(torch, device.type) if device.type in ("xpu", "cuda") else None


def properties(device: torch.device) -> Any:
    module = backend(device)
    return module.get_device_properties(device) if module else None


def fingerprint(device: torch.device) -> str:
    """Names the device, its driver and torch. Verdicts and measured rules expire when it changes."""
    found = properties(device)
    return f"{getattr(found, 'name', device.type)}|{getattr(found, 'driver_version', '')}|{torch.__version__}"


def shares_ram(device: torch.device) -> bool:
    found = properties(device)
    if found is None:
        return True
    if family := gpus.identify(found):
        return family.integrated
    return bool(getattr(found, "is_integrated_gpu", getattr(found, "is_integrated", False)))


def free_host_memory() -> int:
    return int(psutil.virtual_memory().available)


def held(device: torch.device) -> Held:
    """One call for all three: each of torch's single figures builds its whole table."""
    stats = backend(device).memory_stats_as_nested_dict(device)
    allocated, reserved = (stats.get(f"{kind}_bytes", {}).get("all", {}) for kind in ("allocated", "reserved"))
    return Held(allocated.get("current", 0), reserved.get("current", 0), allocated.get("peak", 0))


def free_memory(device: torch.device) -> int:
    """Bytes that a job could take now: what no program holds, and what torch has cached."""
    module = backend(device)
    if module is None:
        return free_host_memory()
    allocated, reserved, _ = held(device)
    total = properties(device).total_memory
    try:
        free = min(module.mem_get_info(device)[0], total - reserved)
    except RuntimeError:  # Intel GPUs without a Sysman memory module
        free = total * (1 - UNSEEN_SHARE) - reserved
    if hasattr(module, "get_per_process_memory_fraction"):
        free = min(free, total * module.get_per_process_memory_fraction(device.index) - reserved)
    if shares_ram(device):
        free = min(free, free_host_memory())
    return max(0, int(free + reserved - allocated))


def synchronize(device: torch.device) -> None:
    if module := backend(device):
        module.synchronize(device)


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """Until the device has finished what `call` gave it."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def is_alive(device: torch.device) -> bool:
    """Only a real operation proves a device."""
    try:
        synchronize(device)
        return torch.ones(8, device=device).sum().item() == 8
    except RuntimeError as error:
        return isinstance(error, torch.OutOfMemoryError)  # a refusal by torch's allocator, and not by the driver
