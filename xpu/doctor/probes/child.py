"""The script that every child process runs: `child.py MODULE` answers questions with that module's `answer`."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import signal
import sys
from pathlib import Path
from types import ModuleType


def main(task: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    pack = sys.modules["xpu_safe"] = ModuleType("xpu_safe")
    pack.__path__ = [str(here.parents[2])]
    mark = importlib.import_module("xpu_safe.xpu.doctor.probes.children").MARK
    c_library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    for question in sys.stdin:
        try:
            answer = importlib.import_module(f"xpu_safe.{task}").answer(**json.loads(question))
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        c_library.fflush(None)  # what native code printed belongs before the answer
        if answer is not None:
            sys.stdout.write(f"{mark}{json.dumps(answer)}\n")
    os._exit(0)  # drivers crash as they unload, too


if __name__ == "__main__":
    main(sys.argv[1])
