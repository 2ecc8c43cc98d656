"""The life of a safety copy: written before a decode, then kept or removed.

It has its final name from the start, so a process that is killed has nothing left to do.
"""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import threading
import time
from pathlib import Path

PATTERN = "rescued-*.latent"
# A written file outlives its process, but not a frozen machine. A quick decode's is gone before this, unflushed.
FLUSH_AFTER_SECONDS = 0.1

in_use: set[Path] = set()  # copies that stand for no failure, so far
_unflushed: set[Path] = set()
_held_open: set[Path] = set()  # on Windows, by our flush or by a virus scanner, when they were to be removed
_work = threading.Event()


def reserve(folder: Path) -> Path:
    path = folder / PATTERN.replace("*", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    in_use.add(path)
    return path


def flush_soon(path: Path) -> None:
    _unflushed.add(path)
    _wake()


def keep(path: Path) -> None:
    in_use.discard(path)


def remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        if os.path.lexists(path):
            _held_open.add(path)
            _wake()
            return
    _held_open.discard(path)
    in_use.discard(path)


def _wake() -> None:
    _start_tending()
    _work.set()


@functools.cache
def _start_tending() -> None:
    threading.Thread(target=_tend, name="XPU Safe copies", daemon=True).start()


def _tend() -> None:
    while _work.wait():
        time.sleep(FLUSH_AFTER_SECONDS)
        _work.clear()
        while _unflushed:
            with contextlib.suppress(OSError), _unflushed.pop().open("r+b") as file:
                os.fsync(file.fileno())
        for path in list(_held_open):
            remove(path)
