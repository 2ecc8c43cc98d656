"""How much memory a VAE job may use."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import psutil
import torch

from ...xpu.device import accelerator
from . import host

MiB = 2**20
# The share of free memory that a job takes. Fragments of the allocator and the desktop's swings get the rest.
HEADROOM = 0.85
# The share of a budget that a plan may fill. The libraries' scratch memory gets the rest.
PLANNED = 0.92


class TooLarge(RuntimeError):
    """The job cannot fit. The message has the figures."""


class Allowance(NamedTuple):
    budget: int
    host: int  # for what rests in RAM, beside the output


def allowance(vae: Any, asked: int | None, output: int, extra: int = 0) -> Allowance:
    """From what is free now, plus `extra` bytes on the device. `output` bytes of RAM are spoken for."""
    ram = max(0, accelerator.free_host_memory() - output)
    free = accelerator.free_memory(vae.device) + extra - host.reserved_memory(vae.device)
    if accelerator.shares_ram(vae.device):
        free = min(free, (ram + extra) // 2)
    budget = min(_coarse(free * HEADROOM), asked or 2**62)
    return Allowance(budget, _coarse(HEADROOM * ram - budget * accelerator.shares_ram(vae.device)))


def _coarse(size: float) -> int:
    """Rounds down to one of four steps per doubling, so that the next job finds the same plan."""
    return int(2 ** (math.floor(4 * math.log2(size)) / 4)) if size >= 1 else 0


def require_ram(needed: int, what: str) -> None:
    if needed <= accelerator.free_host_memory():
        return
    host.free_host(needed)
    free = accelerator.free_host_memory() + psutil.swap_memory().free
    if needed > free:
        raise TooLarge(
            f"{what} needs {megabytes(needed)} of RAM, and {megabytes(free)} is free. "
            "Close other programs, or use a smaller size or fewer frames."
        )


def megabytes(size: float) -> str:
    return f"{math.ceil(size / MiB):,} MB"


class Gauge:
    """Follows a job's use of the device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.backend = device, accelerator.backend(device)
        self.ceiling, self.next_look = math.inf, 0.0

    def start(self, peak: int) -> None:
        if self.backend:
            self.backend.reset_peak_memory_stats(self.device)
            self.before = accelerator.held(self.device).allocated
            free = accelerator.free_memory(self.device) - host.reserved_memory(self.device)
            self.ceiling = self.before + max(free, peak) if free < 4 * peak else math.inf

    def trim(self) -> None:
        """torch returns cached blocks only when an allocation fails, and some drivers lose the device instead."""
        if self.ceiling < math.inf and time.monotonic() > self.next_look:
            if accelerator.held(self.device).reserved > self.ceiling:
                self.backend.empty_cache()
            self.next_look = time.monotonic() + 0.02

    def peak(self) -> int | None:
        """None on the CPU, and under allocators that do not count."""
        return (accelerator.held(self.device).peak - self.before or None) if self.backend else None
