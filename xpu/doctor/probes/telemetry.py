"""A GPU's latest sensor readings. A child process samples them, and lives only while someone is looking."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from ... import environment
from . import children

FIELDS = ("memory_total_mb", "memory_used_mb", "temperature_c", "load_percent", "power_w")
INTERVAL, TIME_LIMIT, LINGER, RETRY_AFTER = 1.0, 5, 10, 60  # seconds


class Telemetry:
    def __init__(self, find_uuid: Callable[[], str | None]) -> None:
        """`find_uuid` names the GPU, and may take its time."""
        self._find_uuid = find_uuid
        self._reading: dict[str, float | None] = {}
        self._last_asked = 0.0
        self._sampling = threading.Lock()

    def latest(self) -> dict[str, float | None]:
        """Never waits. What is not known, or not known yet, is None."""
        self._last_asked = time.monotonic()
        if self._sampling.acquire(blocking=False):
            threading.Thread(target=self._sample, name="XPU Safe telemetry", daemon=True).start()
        reading = self._reading
        return {field: reading.get(field) for field in FIELDS}

    def _watched(self) -> bool:
        return time.monotonic() - self._last_asked < LINGER

    def _sample(self) -> None:
        try:
            if uuid := self._find_uuid():
                child = children.Child("xpu.doctor.probes.sysman", environment.snapshot())
                with child, contextlib.suppress(children.Failed):
                    while self._watched() and "error" not in self._reading:
                        self._reading = child.ask(TIME_LIMIT, uuid=uuid)
                        time.sleep(INTERVAL)
        finally:
            self._reading = {}
            if self._watched():  # so it failed, and would again at once
                time.sleep(RETRY_AFTER)
            self._sampling.release()
