"""Runs the self-test in child processes, and turns repeated failures into rules for this machine."""

from __future__ import annotations

import dataclasses
import datetime
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ... import storage
from ...device import measured
from .. import privacy
from ..findings import Finding, finding
from ..launch import variables_for
from ..probes import children
from ..probes.machine import Machine

Progress = Callable[[int, int, str], None]  # hears how many checks are done, of how many, and the name of the next

OPERATIONS = "xpu.doctor.self_test.operations"
TIME_LIMIT, DECODE_TIME_LIMIT = 120, 300  # seconds; a first use compiles kernels
TRIES, REPEATED = 3, 2
MOST_CRASHES = 4  # Windows itself goes down after six GPU resets in a minute
VALIDATION = {"ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_PARAMETER_VALIDATION": "1"}
# oneDNN prints this once for a kernel, raises nothing, and goes on in a way that takes far more memory.
BUILD_FAILURE = re.compile(r"no matching function for call to '\w+'|CL_BUILD_PROGRAM_FAILURE")
FAILED = ("fail", "crash")
WORKAROUNDS = {
    "no_bf16": "Decoding avoids bf16.",
    "contiguous_reductions": "Decoding makes tensors contiguous before it sums them.",
    "sync_each_submission": "Decoding waits for each piece of work.",
}


class Cancelled(Exception):
    pass


class Run:
    def __init__(self, machine: Machine, validation: bool, progress: Progress, decode_timer: str | None = None) -> None:
        """`decode_timer` names the pack's module that times a decode and sampling inside ComfyUI."""
        self._machine, self._validation = machine, validation
        self._progress, self._decode_timer = progress, decode_timer
        self._variables = variables_for(machine.launch) | (VALIDATION if validation else {})
        self._child: children.Child | None = None
        self._cancelled = threading.Event()
        self._crashes = 0

    def cancel(self) -> None:
        """From any thread. `finish` then raises Cancelled, and stores no result."""
        self._cancelled.set()
        self._stop_child()

    def finish(self) -> None:
        """Runs every check, and stores the results and rules."""
        began = time.monotonic()
        try:
            plan = self._ask(OPERATIONS, TIME_LIMIT)
            if "operations" in plan:
                checks, timings = self._check_all(plan)
            else:
                plan, checks, timings = {}, [{"name": "starting torch", **plan}], {}
        finally:
            self._stop_child()
        result = {
            "device": plan.get("device", "the GPU"),
            "date": datetime.date.today().isoformat(),
            "seconds": round(time.monotonic() - began, 1),
            "validation": self._validation,
            "checks": [{key: privacy.redact(check[key]) for key in ("name", "status", "detail")} for check in checks],
            **{key: timings.get(key) for key in ("decode", "sampling")},
        }
        storage.write("self-test", {"for": _valid_for(self._machine), "on": plan.get("fingerprint"), "result": result})

    def _check_all(self, plan: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        operations, checks, usable = plan["operations"], [], True
        for index, operation in enumerate(operations):
            self._progress(index, len(operations) + 2, operation["name"])
            if usable and self._crashes < MOST_CRASHES:
                checks.append(operation | self._check(index))
                usable = not (operation["rule"] == "basic" and checks[-1]["repeated"])
            else:
                checks.append(operation | {"status": "skipped", "detail": "", "repeated": False})
        self._stop_child()
        if not usable:  # every operation would fail, and no rule would help
            return checks, {}
        self._progress(len(operations), len(operations) + 2, "timing stock and safe decode")
        found = _rules(checks)
        measured.save(plan["fingerprint"], found)  # first, so that the safe decode follows them
        decoded = self._time(plan["type"])
        checks.append({"name": "stock and safe decode", **decoded})
        self._progress(len(operations) + 1, len(operations) + 2, "timing stock and fast sampling")
        if decoded["status"] in ("skipped", "crash"):
            return checks, {}
        sampled = self._time(plan["type"], sampling=True)
        slower = tuple((sampled.get("sampling") or {}).get("slower", ()))
        measured.save(plan["fingerprint"], dataclasses.replace(found, slower=slower))
        return checks + sampled.get("checks", [{"name": "stock and fast sampling", **sampled}]), decoded | sampled

    def _check(self, index: int) -> dict[str, Any]:
        outcomes: list[dict[str, Any]] = []
        failures: list[dict[str, Any]] = []
        while len(outcomes) < TRIES and len(failures) < REPEATED and self._crashes < MOST_CRASHES:
            outcomes.append(self._ask(OPERATIONS, TIME_LIMIT, index=index))
            if unbuilt := BUILD_FAILURE.search(outcomes[-1]["printed"]):
                return {"status": "fail", "detail": f"native code printed: {unbuilt[0]}", "repeated": True}
            failures = [outcome for outcome in outcomes if outcome["status"] in FAILED]
            if not failures:
                break
        shown = (failures or outcomes)[0]
        tries = f" ({len(failures)} of {len(outcomes)} tries)" * bool(failures)
        printed = f"; printed: {shown['printed'][-300:]}" * bool(shown["printed"])
        return {
            "status": shown["status"],
            "detail": shown["detail"] + tries + printed,
            "repeated": len(failures) >= REPEATED,
        }

    def _time(self, device_type: str, **question: Any) -> dict[str, Any]:
        comfyui = self._machine.launch.comfyui
        if not (comfyui and self._decode_timer):
            return {"status": "skipped", "detail": "ComfyUI was not found"}
        if self._crashes:
            return {"status": "skipped", "detail": "the GPU crashed before"}
        return self._ask(self._decode_timer, DECODE_TIME_LIMIT, comfyui=comfyui, cpu=device_type == "cpu", **question)

    def _ask(self, task: str, time_limit: float, **question: Any) -> dict[str, Any]:
        """An outcome. A child that has died, or lost the GPU, is replaced."""
        child = self._child = self._child or children.Child(task, self._variables)
        outcome: dict[str, Any] = {}
        try:
            if not self._cancelled.is_set():
                outcome = child.ask(time_limit, **question)
        except children.Failed as failure:
            outcome = {"status": "crash", "detail": f"it {failure}", "lost": True}
        if self._cancelled.is_set():
            raise Cancelled
        if outcome.get("lost"):
            self._crashes += 1
            self._stop_child()
        return {"status": "fail", "detail": outcome.get("error", ""), **outcome, "printed": child.printed()}

    def _stop_child(self) -> None:
        child, self._child = self._child, None
        if child:
            child.stop()


def _rules(checks: list[dict[str, Any]]) -> measured.Measured:
    needed = [check["rule"] for check in checks if check["repeated"]]
    return measured.Measured(
        failed_attention=tuple(tuple(rule) for rule in needed if isinstance(rule, list)),
        no_bf16="no_bf16" in needed,
        contiguous_reductions="contiguous_reductions" in needed,
        sync_each_submission="sync_each_submission" in needed and "control" not in needed,
    )


def _valid_for(machine: Machine) -> list[Any]:
    """Results hold until one of these changes."""
    return [machine.torch.get("fingerprint"), machine.versions.get("driver"), machine.versions.get("torch")]


def stored(machine: Machine) -> dict[str, Any] | None:
    content = storage.read("self-test")
    return content.get("result") if content.get("for") == _valid_for(machine) else None


def findings(result: dict[str, Any] | None) -> Iterator[Finding]:
    failed = [check for check in result["checks"] if check["status"] in FAILED] if result else []
    if not result or not failed:
        return
    if any(check["status"] == "pass" for check in result["checks"][2:]):
        yield finding("self-test-failed", device=result["device"], checks="; ".join(check["name"] for check in failed))
    else:
        yield finding("self-test-failed/device", evidence=failed[0]["detail"], device=result["device"])


def rules(machine: Machine) -> list[str]:
    """The measured rules in force, as sentences."""
    tested_on = storage.read("self-test").get("on") if stored(machine) else None  # which need not be an Intel GPU
    found = measured.load(machine.torch.get("fingerprint") or tested_on or "")
    attention = [
        f"Attention with head size {head} in {dtype} takes the safe kernel." for head, dtype in found.failed_attention
    ]
    slower = [f'Fast sampling leaves out "{name}", which is slower here.' for name in found.slower]
    return attention + [sentence for name, sentence in WORKAROUNDS.items() if getattr(found, name)] + slower


def reset() -> None:
    measured.reset()
    storage.write("self-test", {})
