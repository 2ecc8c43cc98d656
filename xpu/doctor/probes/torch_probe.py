"""Loads torch, starts its Intel GPU and computes on it. Runs in a child process, a step at a time."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

import torch

RUNTIME_LIBRARY = re.compile(r"libsycl\.so.*|libur_loader\.so.*|sycl\d+\.dll|ur_loader\.dll", re.IGNORECASE)


def answer(step: str) -> dict[str, Any]:
    if step == "load":
        return _load()
    if step == "start":
        return _start()
    numbers = torch.arange(64.0).view(8, 8)
    there = numbers.to("xpu")
    result, expected = (there + there, numbers * 2) if step == "arithmetic" else (there @ there, numbers @ numbers)
    return {} if torch.allclose(result.cpu(), expected, rtol=0.01) else {"error": "The result was wrong."}


def _load() -> dict[str, Any]:
    build = next((kind for kind in ("xpu", "hip", "cuda") if getattr(torch.version, kind, None)), "cpu")
    found: dict[str, Any] = {"version": str(torch.__version__), "build": build}
    if build in ("cuda", "hip") and torch.cuda.is_available():
        found["other_gpu"] = torch.cuda.get_device_name()
    with contextlib.suppress(ImportError):
        import psutil

        paths = (mapped.path for mapped in psutil.Process().memory_maps()) if build == "xpu" else ()
        found["runtime_libraries"] = sorted(path for path in paths if RUNTIME_LIBRARY.fullmatch(Path(path).name))
    return found


def _start() -> dict[str, Any]:
    torch.xpu.init()  # before this, torch 2.13 and newer count GPUs that the selector hides
    devices = [torch.xpu.get_device_properties(index) for index in range(torch.xpu.device_count())]
    if not devices:
        return {"error": "XPU device count is zero!"}
    found: dict[str, Any] = {
        "devices": [
            {
                "name": device.name,
                "uuid": str(getattr(device, "uuid", "")).replace("-", ""),
                "driver": getattr(device, "driver_version", None),
                "bf16": getattr(device, "has_bfloat16_conversions", None),
            }
            for device in devices
        ]
    }
    with contextlib.suppress(ImportError):
        from ...device import accelerator

        found["fingerprint"] = accelerator.fingerprint(torch.device("xpu", 0))
    try:
        torch.xpu.mem_get_info(0)
    except Exception:
        found["free_memory_unknown"] = True
    return found
