"""The life of a safety copy: written before a decode, then kept or removed."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
from pathlib import Path

PATTERN = "rescued-*.latent"
# A written file outlives its process, but not a frozen machine. Decodes shorter than this never wait for the disk.
FLUSH_AFTER_SECONDS = 0.1
REMOVAL_TRIES = 20

in_use: set[Path] = set()  # copies that stand for no failure, so far


def new_name() -> str:
    return PATTERN.replace("*", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")


class SafetyCopy:
    """It has its final name from the start, so a process that is killed has nothing left to do."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settled = threading.Event()
        self._kept = False
        in_use.add(path)

    def written(self) -> None:
        threading.Thread(target=self._tend, name="XPU Safe copy", daemon=True).start()

    def keep(self) -> None:
        self._kept = True
        in_use.discard(self.path)
        self._settled.set()

    def remove(self) -> None:
        self._unlink()
        self._settled.set()

    def _unlink(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink(missing_ok=True)
            in_use.discard(self.path)

    def _tend(self) -> None:
        if not self._settled.wait(FLUSH_AFTER_SECONDS) or self._kept:
            with contextlib.suppress(OSError), self.path.open("r+b") as file:
                os.fsync(file.fileno())
        self._settled.wait()
        for attempt in range(REMOVAL_TRIES):  # on Windows, the flush or a virus scanner may have held the file open
            if self._kept or self.path not in in_use:
                return
            time.sleep(0.1 * attempt)
            self._unlink()
