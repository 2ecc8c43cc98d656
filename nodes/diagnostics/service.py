"""The report, telemetry and self-test of a running ComfyUI. Nothing here uses ComfyUI's own GPU queue."""

from __future__ import annotations

import logging
import sys
import threading
import time
from pathlib import Path

import comfy.model_management
import folder_paths
import torch
from comfy.cli_args import args

from ...xpu.device import errors
from ...xpu.doctor import examination, render, runs, self_test, startup
from ...xpu.doctor import report as reports
from ...xpu.doctor.launch import Launch
from ...xpu.doctor.probes import machine
from ...xpu.doctor.probes.telemetry import Telemetry
from . import jobs
from .share import apply_settings
from .testing import Busy, SelfTest

__all__ = ["Busy", "apply_settings"]

POLL = 3  # seconds

log = logging.getLogger(__name__)

_facts: machine.Machine | None = None
_gathering = threading.Lock()


def _launch() -> Launch:
    """As the start-up script saw it. That runs outside the pack, under a package name of its own."""
    if seen := getattr(sys.modules.get("xpu_safe_startup.doctor.startup"), "current", None):
        return Launch(**vars(seen))
    comfyui = Path(folder_paths.__file__).parent
    return startup.describe(getattr(args, "oneapi_device_selector", None), comfyui, folder_paths.get_user_directory())


def _machine(refresh: bool = False) -> machine.Machine:
    global _facts
    with _gathering:
        if _facts is None or refresh:
            found = machine.survey(_launch())
            device = comfy.model_management.get_torch_device()
            if device.type == "cuda":
                found.torch["other_gpu"] = torch.cuda.get_device_name(device)
            elif device.type == "xpu" or examination.concerns_intel(found):
                lost = errors.DEVICE_LOST.search(jobs.last_failure() or "")
                machine.try_torch(found, compute=not (lost or jobs.waiting() or _self_test.running))
            _facts = found
        return _facts


def report(refresh: bool = False) -> reports.Report:
    """Takes seconds the first time, and with `refresh`."""
    return reports.of_machine(_machine(refresh), jobs.last_failure())


def watch() -> None:
    """Gathers the facts, says what needs attention, and keeps the versions once a job has finished well."""
    if not _machine().in_use:
        return
    for item in report()["findings"]:
        if item["severity"] != "info" and item["id"] != "selector-invalid":  # its repair has had its line
            log.warning("XPU Safe: %s. The XPU sidebar has the fix.", item["title"])
    while not jobs.any_succeeded():
        time.sleep(POLL)
    runs.remember_good(_machine())


def _uuid() -> str | None:
    gpu = _machine().main_gpu
    return gpu.uuid if gpu else None


_self_test = SelfTest(_machine)

explain = reports.of_log
markdown = render.markdown
telemetry = Telemetry(_uuid).latest
start_self_test = _self_test.start
cancel_self_test = _self_test.cancel
self_test_status = _self_test.status
reset_rules = self_test.reset
