"""What a log tells of the machine that wrote it. The text has single spaces for all white space."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...device.errors import XPU_OUT_OF_MEMORY
from .. import selector
from ..launch import FLAG, RELEVANT, Launch, flag_names
from ..shell import CMD, POSIX, POWERSHELL, Shell

VERSION = r"(\d[\w.+-]{0,40}\w)"
VERSIONS = {
    "torch": (f"pytorch version: {VERSION}", f"PyTorch Version: {VERSION}"),
    "comfyui": (f"ComfyUI [vV]ersion: v?{VERSION}",),
    "python": (f"Python [vV]ersion: {VERSION}",),
    "onednn": (f"oneDNN v{VERSION}",),
    "driver": (f"driver_version[:=]'?{VERSION}",),
}
GPU_NAME = r"(Intel\(R\) (?:Arc|Iris|UHD|Data Center)[\w() -]{0,30}?(?:Graphics|GPU|\b[AB]\d{2,3}\b)(?: Graphics)?)"
INTEL_IN_USE = ("Device: xpu", "Type: xpu", "device: xpu", "_RESULT_ERROR_", XPU_OUT_OF_MEMORY, "backend:Level Zero")
OTHER_IN_USE = (
    r"Device: ((?:cuda|mps|npu|mlu)\b(?::\d)?(?: NVIDIA| AMD)?)",
    r"Type: (cuda|mps)\b",
    r"load device: (cuda|mps)\b",
    r"(CUDA|HIP) (?:out of memory|error: )",
)
UNFUSED_ATTENTION = {"sub quadratic": "--use-quad-cross-attention", "split": "--use-split-cross-attention"}
SELECTOR_VALUE = r"(\S{1,200}(?:(?<=[;:,]) [a-z_!*\d]\S{0,100}){0,4})"


@dataclass(frozen=True)
class LogFacts:
    versions: dict[str, str | None]
    launch: Launch
    refused_flags: list[str]
    shell: Shell
    gpu: str | None
    on_intel: bool  # ComfyUI got as far as using an Intel GPU
    other_hardware: str | None

    @property
    def torch(self) -> str:
        return self.versions["torch"] or ""


def gather(text: str, shell: Shell | None) -> LogFacts:
    versions = {name: _last(text, *patterns) for name, patterns in VERSIONS.items()}
    refused = _last(text, r"unrecognized arguments:((?: \S{1,60}(?= --)| --\S{1,60}){1,20})") or ""
    gpu, on_intel = _last(text, GPU_NAME), any(sign in text for sign in INTEL_IN_USE)
    other = None if on_intel else _last(text, *OTHER_IN_USE) or _hinted_hardware(text, versions["torch"] or "", gpu)
    shell = shell or _shell(text)
    return LogFacts(
        versions, _launch(text), flag_names(refused.split()), shell, None if other else gpu, on_intel, other
    )


def _last(text: str, *patterns: str) -> str | None:
    """A log may hold several starts, and the last one counts."""
    return next((found[-1] for pattern in patterns if (found := re.findall(pattern, text))), None)


def _hinted_hardware(text: str, torch: str, gpu: str | None) -> str | None:
    """A CUDA build that finds no NVIDIA driver is no such hint: it may be an Arc owner's mistake."""
    if "xpu" in torch or gpu:
        return None
    if any(sign in text for sign in ("NVIDIA GeForce", "NVIDIA RTX", "No CUDA GPUs are available")):
        return "an NVIDIA GPU"
    return f"torch {torch}" if re.search(r"\+(?:cu|rocm)", torch) and "Found no NVIDIA driver" not in text else None


def _shell(text: str) -> Shell:
    windows = any(sign in text for sign in (":\\", ".dll", "MSC v.", "OS: nt", "OS: win32", "src\\gpu"))
    name = POSIX if not windows else POWERSHELL if re.search(r"PS [A-Z]:\\", text) else CMD
    if windows and ("python_embeded" in text or "Embedded Python: true" in text):
        return Shell(name, r".\python_embeded\python.exe", place=" in the folder that holds python_embeded,")
    return Shell(name, place=" in which ComfyUI's Python environment is active,")


def _launch(text: str) -> Launch:
    command = _last(text, r"main\.py\"?((?: --?[a-z][\w-]{0,40}(?:[ =](?!-)\S{1,200})?){1,40})") or ""
    unfused = "Device: xpu" in text and _last(text, "Using (sub quadratic|split) optimization for attention")
    flags = flag_names([*command.split(), UNFUSED_ATTENTION[unfused] if unfused else ""])
    assigned = (pair for start in ("set ", "export ") for pair in re.findall(start + r"\"?(\w{4,50})=(\w{1,20})", text))
    variables = {name: value for name, value in assigned if RELEVANT.fullmatch(name)}
    flagged = _last(text, f"Set oneapi device selector to: {SELECTOR_VALUE}") or _last(
        command, rf'{FLAG}[ =]"?([^ "]+)'
    )
    # This line of ours goes on to give the lasting fix, which is not what was set.
    repaired = _last(text, rf"XPU Safe: {selector.VARIABLE} was ['\"](.{{0,200}}?)['\"], and this run")
    if repaired is not None:
        return Launch(repaired, selector.repair(repaired), bool(flagged), flags, variables)
    unquoted = rf"export {selector.VARIABLE}=['\"]([^'\"]{{1,200}})", rf'"{selector.VARIABLE}=([^"]{{1,200}})"'
    given = flagged or _last(text, *unquoted, f"{selector.VARIABLE}={SELECTOR_VALUE}")
    return Launch(given, given, bool(flagged), flags, variables)
