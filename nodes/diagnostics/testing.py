"""The self-test inside ComfyUI: in the background, and never beside a job."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from ...xpu.doctor import self_test
from ...xpu.doctor.probes.machine import Machine
from . import jobs


class Busy(RuntimeError):
    """The GPU is in use."""


class SelfTest:
    def __init__(self, facts: Callable[[], Machine]) -> None:
        self._facts = facts
        self._status: dict[str, Any] = {"state": "idle", "done": 0, "total": 0, "current": ""}
        self._stop = threading.Event()
        self._starting = threading.Lock()

    @property
    def running(self) -> bool:
        return bool(self._status["state"] == "running")

    def status(self) -> dict[str, Any]:
        return dict(self._status)

    def start(self) -> None:
        with self._starting:
            if self.running:
                raise Busy("The self-test is already running.")
            if jobs.waiting():
                raise Busy("A job is running. Start the self-test when the queue is empty.")
            self._stop = threading.Event()
            self._show(0, 0, "unloading models")
        threading.Thread(target=self._run, args=(self._stop,), name="XPU Safe self-test", daemon=True).start()

    def cancel(self) -> None:
        self._stop.set()

    def _show(self, done: int, total: int, current: str) -> None:
        self._status = {"state": "running", "done": done, "total": total, "current": current}

    def _run(self, stop: threading.Event) -> None:
        ending: dict[str, Any] = {"state": "cancelled"}
        try:
            jobs.unload_models()
            run = self_test.Run(self._facts(), False, self._show, "nodes.decode_timing")
            threading.Thread(target=self._give_way, args=(run, stop), daemon=True).start()
            with contextlib.suppress(self_test.Cancelled):
                run.finish()
                ending = {"state": "done", "done": self._status["total"]}
        finally:
            stop.set()
            self._status = self._status | ending | {"current": ""}

    @staticmethod
    def _give_way(run: self_test.Run, stop: threading.Event) -> None:
        while not (jobs.waiting() or stop.wait(0.1)):
            pass
        run.cancel()
