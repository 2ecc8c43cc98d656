"""The pack's options. The sidebar keeps them in ComfyUI's own settings file; environment variables override them."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import environment

GUARD = {"auto": "auto", "on": "on", "off": "off", "true": "on", "false": "off", "1": "on", "0": "off"}
SWITCH = {word: meaning == "on" for word, meaning in GUARD.items() if word != "auto"}
SHARE = {str(percent): percent for percent in range(10, 101)}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    guard: str = "auto"  # auto, on or off
    repair_selector: bool = True
    memory_share: int = 100  # percent of the GPU's memory that this process may take


# Field: its id in ComfyUI's settings, its variable, the values it takes, and how to say so.
OPTIONS: dict[str, tuple[str, str, dict[str, Any], str]] = {
    "guard": ("XPUSafe.Guard", "XPU_SAFE_GUARD", GUARD, "auto, on or off"),
    "repair_selector": ("XPUSafe.RepairSelector", "XPU_SAFE_REPAIR_SELECTOR", SWITCH, "on or off"),
    "memory_share": ("XPUSafe.MemoryShare", "XPU_SAFE_MEMORY_SHARE", SHARE, "a whole percentage from 10 to 100"),
}


def load(user_directory: str | Path | None) -> Settings:
    """`user_directory` is ComfyUI's `user` folder. A value that makes no sense is named in the log and passed over."""
    saved = _saved(Path(user_directory) / "default" / "comfy.settings.json") if user_directory else {}
    chosen = {}
    for field, (key, variable, values, expected) in OPTIONS.items():
        for name, value in ((key, saved.get(key)), (variable, environment.get(variable))):
            word = str(value).strip(" \t\r\n\"'%").lower().removesuffix(".0")
            if word in values:
                chosen[field] = values[word]
            elif value is not None and word:
                log.warning("XPU Safe: ignoring %s=%r; it must be %s.", name, value, expected)
    return Settings(**chosen)


def _saved(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        log.warning("XPU Safe: using default settings, because %s cannot be read: %s", path.name, error)
        return {}
    return content if isinstance(content, dict) else {}
