"""Writes commands for the user's own shell and ComfyUI's own Python."""

from __future__ import annotations

import importlib.util
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from .. import environment

CMD, POWERSHELL, POSIX = "Command Prompt", "PowerShell", "a terminal"
HOME = {CMD: "%USERPROFILE%", POWERSHELL: "$env:USERPROFILE", POSIX: '"$HOME"'}
TORCH = "torch torchvision torchaudio"
XPU_WHEELS = "https://download.pytorch.org/whl/xpu"  # as in ComfyUI's README
COMPUTE_RUNTIME = "sudo apt install libze1 libze-intel-gpu1 intel-opencl-icd"


@dataclass(frozen=True)
class Shell:
    name: str
    python: str = "python"  # as it is typed
    has_pip: bool = True
    place: str = ""  # where that Python can be typed, if not anywhere

    @property
    def terminal(self) -> str:
        return self.name + self.place

    def pip(self, *commands: str) -> str:
        setting_up = [] if self.has_pip else ["ensurepip"]  # uv makes environments without it
        return "\n".join(f"{self.python} -m {line}" for line in [*setting_up, *(f"pip {words}" for words in commands)])

    def install_torch(self) -> str:
        return self.pip(f"uninstall -y {TORCH}", f"install {TORCH} --index-url {XPU_WHEELS}")

    def remove_ipex(self) -> str:
        return self.pip("uninstall -y intel-extension-for-pytorch")

    def assign(self, name: str, value: str | None) -> str:
        """Both are the pack's own words, never a user's."""
        if self.name == CMD:
            return f'set "{name}={value or ""}"'
        if self.name == POWERSHELL:
            return f"$env:{name} = " + (f"'{value}'" if value else "$null")
        return f"export {name}={shlex.quote(value)}" if value else f"unset {name}"


def typed(shell: str, program: str, home: str) -> str:
    """`program` quoted for `shell`, with the home folder as a variable, so that it works and names no user."""
    in_home = len(home) > 3 and program.startswith((home + "/", home + "\\"))
    start, rest = (HOME[shell], program[len(home) :]) if in_home else ("", program)
    if shell == POSIX:
        return start + shlex.quote(rest)
    if shell == POWERSHELL:
        return '& "' + start + rest.replace("`", "``").replace("$", "`$") + '"'
    return f'"{start}{rest}"'


def here() -> Shell:
    # Only cmd.exe sets PROMPT. Every start script for ComfyUI is a batch file, so it also stands for "unknown".
    in_powershell = not environment.get("PROMPT") and "\\Documents\\" in (environment.get("PSModulePath") or "")
    name = POSIX if sys.platform != "win32" else POWERSHELL if in_powershell else CMD
    python = typed(name, sys.executable, str(Path("~").expanduser()))
    return Shell(name, python, has_pip=importlib.util.find_spec("pip") is not None)
