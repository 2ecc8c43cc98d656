"""The report and the telemetry of a running ComfyUI. Nothing here uses ComfyUI's own GPU queue."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import time
from typing import Any

import torch

from ...xpu.device import errors
from ...xpu.doctor import examination, render, runs, self_test, startup
from ...xpu.doctor import report as reports
from ...xpu.doctor.launch import Launch
from ...xpu.doctor.probes import machine
from ...xpu.doctor.probes.telemetry import Telemetry
from ..host import memory, server

POLL = 3  # seconds
RECENT = 20  # jobs
LONGEST_MESSAGE = 20_000

log = logging.getLogger(__name__)

_facts: machine.Machine | None = None
_gathering = threading.Lock()
testing = threading.Lock()  # held while the self-test has the GPU


def _launch() -> Launch:
    """As the start-up script saw it. That runs outside the pack, under a package name of its own."""
    if seen := getattr(sys.modules.get("xpu_safe_startup.doctor.startup"), "current", None):
        return Launch(**vars(seen))
    return startup.describe(server.flag("oneapi_device_selector"), server.folder(), server.user_directory())


def _endings() -> list[tuple[str, dict[str, Any]]]:
    """(event, details) for recent jobs, oldest first. A job that only showed this report does not count."""
    worked = (
        job
        for job in server.history(RECENT)
        if any(node.get("class_type") not in ("XPUDiagnostics", "PreviewAny") for node in job["prompt"][2].values())
    )
    messages = (message for job in worked for message in (job["status"] or {}).get("messages", ()))
    return [(event, details) for event, details in messages if event in ("execution_success", "execution_error")]


def _last_failure() -> str | None:
    """The last job's error, as a console would show it; None if it ended well."""
    endings = _endings()
    if not endings or endings[-1][0] != "execution_error":
        return None
    error = endings[-1][1]
    last_line = f"{error['exception_type']}: {error['exception_message']}"[:LONGEST_MESSAGE]
    return "".join(["Traceback (most recent call last):\n", *error["traceback"], last_line])


def facts(refresh: bool = False) -> machine.Machine:
    global _facts
    with _gathering:
        if _facts is None or refresh:
            found = machine.survey(_launch())
            device = memory.device()
            if device.type == "cuda":
                found.torch["other_gpu"] = torch.cuda.get_device_name(device)
            elif device.type == "xpu" or examination.concerns_intel(found):
                lost = errors.says(_last_failure() or "", errors.DEVICE_LOST)
                machine.try_torch(found, compute=not (lost or server.waiting() or testing.locked()))
            _facts = found
        return _facts


def report(refresh: bool = False) -> reports.Report:
    """Takes seconds the first time, and with `refresh`."""
    return reports.of_machine(facts(refresh), _last_failure())


def watch() -> None:
    """Gathers the facts, says what needs attention, and keeps the versions once a job has finished well."""
    if not facts().in_use:
        return
    for item in report()["findings"]:
        if item["severity"] != "info" and item["id"] != "selector-invalid":  # its repair has had its line
            log.warning("XPU Safe: %s. The XPU sidebar has the fix.", item["title"])
    while not any(event == "execution_success" for event, _ in _endings()):
        time.sleep(POLL)
    runs.remember_good(facts())


def markdown() -> str:
    return render.markdown(report())


refresh = functools.partial(report, True)
explain = reports.of_log
telemetry = Telemetry(lambda: getattr(facts().main_gpu, "uuid", None)).latest
reset_rules = self_test.reset
