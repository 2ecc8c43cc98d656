"""Explains what is wrong with ComfyUI on an Intel GPU, even when it will not start. See `python doctor.py --help`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType


def main() -> int:
    if not __package__:  # a script, in a folder of any name
        sys.modules["xpu_safe"] = pack = ModuleType("xpu_safe")
        pack.__path__ = [str(Path(__file__).resolve().parent)]
    return int(importlib.import_module(".xpu.doctor.cli", __package__ or "xpu_safe").main("nodes.host.decode_timing"))


if __name__ == "__main__":
    sys.exit(main())
