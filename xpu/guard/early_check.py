"""Checks a UNet's call at its last attention, so that the GPU still has work while the CPU waits for the answer.

Waiting for the output empties the GPU's queue, which then idles until ComfyUI has prepared the next step. NaN from any
attention reaches the last one's query, and a redo with safe attention would not mend what arises after it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..device import accelerator
from .intercept import Interceptor


class EarlyCheck:
    """For one model in one run. Its first call shows how many attention calls there are."""

    def __init__(self) -> None:
        self.attention_calls = 0

    def run(self, work: Callable[[], Any], device: torch.device) -> tuple[Any, bool]:
        """The output, and whether its last attention is known to be finite."""
        guard, backend = Interceptor.in_force, accelerator.backend(device)
        if guard is None or backend is None:
            return work(), False
        sent: list[Any] = []

        def send(query: Tensor, result: Tensor) -> None:
            """A fused kernel may answer a query of NaN with zeros, so the result alone proves too little."""
            total, arrival = torch.empty((), dtype=torch.float32, pin_memory=not result.is_cpu), backend.Event()
            total.copy_(query.sum(dtype=torch.float32) + result.sum(dtype=torch.float32), non_blocking=True)
            arrival.record(backend.current_stream(device))
            sent[:] = total, arrival

        guard.calls, guard.watched = 0, (self.attention_calls, send)
        try:
            output = work()
        finally:
            guard.watched = (0, None)
        expected, self.attention_calls = self.attention_calls, guard.calls
        if not sent or guard.calls != expected:
            return output, False
        sent[1].synchronize()
        return output, math.isfinite(sent[0].item())
