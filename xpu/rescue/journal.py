"""What a process leaves on disk in case it dies: the node that is running and the jobs that wait.

Each process has a folder under `runs`, and holds a lock in it. The system frees the lock however the process ends, so
a free lock marks a folder to recover, also where several ComfyUIs share one Python.
"""

from __future__ import annotations

import contextlib
import json
import shutil
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from .. import storage

FORMAT = 1


def saved_folder() -> Path:
    return storage.home() / "queue"


def saved_jobs() -> list[Path]:
    return sorted(saved_folder().glob("*.json"))


def write_job(folder: Path, job: Mapping[str, Any]) -> Path:
    path = folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
    with storage.replacing(path) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, **job}), encoding="utf-8")
    return path


def read_job(path: Path) -> dict[str, Any]:
    job = dict(json.loads(path.read_bytes()))
    if job.get("format") != FORMAT:
        raise ValueError("it was saved by a newer XPU Safe")
    return job


class Run:
    """This process's folder."""

    def __init__(self) -> None:
        self.folder = storage.home() / "runs" / uuid.uuid4().hex
        self.folder.mkdir(parents=True)
        self._lock = FileLock(self.folder / "lock")
        self._lock.acquire()
        self._node = (self.folder / "node").open("wb", buffering=0)

    def mark(self, node: Mapping[str, Any] | None) -> None:
        """Only the file's first line counts, so each node costs one small write in place."""
        self._node.seek(0)
        self._node.write(json.dumps(node and {"format": FORMAT, **node}).encode() + b"\n")


def recover() -> list[dict[str, Any]]:
    """Moves the waiting jobs of ended processes to the saved queue. Returns the nodes they died in, oldest first."""
    nodes = []
    for marker in (storage.home() / "runs").glob("*/node"):
        with contextlib.suppress(OSError):  # a lock that is held raises TimeoutError
            with FileLock(marker.with_name("lock"), timeout=0):
                for job in marker.parent.glob("*.json"):
                    saved_folder().mkdir(exist_ok=True)
                    job.replace(saved_folder() / job.name)
                with contextlib.suppress(ValueError):
                    nodes.append(json.loads(marker.read_bytes().partition(b"\n")[0]))
            shutil.rmtree(marker.parent)
    return sorted(filter(None, nodes), key=lambda node: node["time"])
