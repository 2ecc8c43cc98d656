"""ComfyUI runs this before it loads torch, and outside the pack. It must never stop ComfyUI from starting."""

import importlib
import logging
import sys
from pathlib import Path
from types import ModuleType

try:
    import folder_paths
    from comfy.cli_args import args

    sys.modules["xpu_safe_startup"] = package = ModuleType("xpu_safe_startup")
    package.__path__ = [str(Path(__file__).with_name("xpu"))]
    importlib.import_module("xpu_safe_startup.doctor.startup").prepare(
        args, Path(folder_paths.__file__).parent, folder_paths.get_user_directory()
    )
except Exception as error:
    logging.warning("XPU Safe: skipped its start-up checks: %r", error)
