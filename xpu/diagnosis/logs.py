"""Explains a console log or a ComfyUI error report, from any machine, by its text alone."""

from __future__ import annotations

import json
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from ..runtime import selector
from ..runtime.launch import FLAG, RELEVANT, Launch, flag_names
from . import options, setup, tracebacks
from .catalogue import ERROR, INFO
from .findings import Finding, finding
from .shell import CMD, POSIX, POWERSHELL, Shell
from .signatures import INTEL_PATCHES, SIGNATURES, XPU_OUT_OF_MEMORY

MAX_BYTES = 32 * 2**20
EXAMINED = 25  # of a signature's repeats, how many at each end of the log are looked at closely

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
VERSION = r"(\d[\w.+-]{0,40}\w)"
VERSIONS = {
    "torch": (f"pytorch version: {VERSION}", f"PyTorch Version: {VERSION}"),
    "comfyui": (f"ComfyUI [vV]ersion: v?{VERSION}",),
    "python": (f"Python [vV]ersion: {VERSION}",),
    "onednn": (f"oneDNN v{VERSION}",),
    "driver": (f"driver_version[:=]'?{VERSION}",),
}
GPU_NAME = (
    r"Intel\(R\) (?:Arc|Iris|UHD|Data Center|Graphics)[\w() -]{0,30}?(?:Graphics|GPU|\b[AB]\d{2,3}\b)(?: Graphics)?"
)
INTEL_IN_USE = ("Device: xpu", "Type: xpu", "device: xpu", "_RESULT_ERROR_", XPU_OUT_OF_MEMORY, "backend:Level Zero")
OTHER_IN_USE = (
    r"Device: ((?:cuda|mps|npu|mlu)\b(?::\d)?(?: NVIDIA| AMD)?)",
    r"Type: (cuda|mps)\b",
    r"load device: (cuda|mps)\b",
    r"(CUDA|HIP) (?:out of memory|error: )",
)
UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
SIZE = r"(\d{1,12}(?:\.\d{1,6})?) (bytes|[KMG]iB)"
UNFUSED_ATTENTION = {"sub quadratic": "--use-quad-cross-attention", "split": "--use-split-cross-attention"}
SELECTOR_VALUE = r"(\S{1,200}(?:(?<=[;:,]) [a-z_!*\d]\S{0,100}){0,4})"


@dataclass(frozen=True)
class Reading:
    findings: list[Finding]
    launch: Launch
    versions: dict[str, str | None]
    gpu: str | None


def read(log: bytes | str, shell: Shell | None = None) -> Reading:
    """Raises ValueError, with a sentence for the user, for what is no log."""
    text = _flatten(log)
    versions = {name: _last(text, *patterns) for name, patterns in VERSIONS.items()}
    shell, launch, gpu = shell or _shell(text), _launch(text), _last(text, f"({GPU_NAME})")
    on_intel = any(sign in text for sign in INTEL_IN_USE)
    found = list(_dropped_flags(text))
    if not on_intel and (other := _last(text, *OTHER_IN_USE)):
        return Reading([*found, finding("not-intel", device=other)], launch, versions, None)
    faults = list(_faults(text, _Context(shell, versions["torch"], gpu, on_intel)))
    found += _with_selector(faults, launch, shell, on_intel)
    if on_intel or "xpu" in (versions["torch"] or ""):
        refused = " ".join(item.title for item in found if item.id == "flag-dropped")
        found += options.of_flags(flag for flag in launch.flags if flag not in refused.split())
        found += options.of_variables(launch.variables, shell, None, shell.name != POSIX)
        found += setup.of_driver(versions["driver"], shell.name != POSIX)
        found += [
            finding("other-intel-patch", pack=name, effect=what) for name, what in INTEL_PATCHES.items() if name in text
        ]
    if not any(item.severity == ERROR for item in found):
        found += _unknown_errors(text)
    if all(item.severity == INFO for item in found):
        found.append(finding("nothing-known"))
    return Reading(found, launch, versions, gpu)


def _flatten(log: bytes | str) -> str:
    """One line without colours, Markdown's bold or the user's workflow: logs then read alike however they came."""
    if len(log) > MAX_BYTES:
        raise ValueError(f"The log is larger than {MAX_BYTES >> 20} MiB. Give only its start and its end.")
    text = log if isinstance(log, str) else log.decode(json.detect_encoding(log), errors="replace")
    if re.match(r"PK\x03\x04|\x1f\ufffd|.PNG\s|\ufffd{4}\0|%PDF-", text):
        raise ValueError("This is an archive, a picture or a document. Give the log as plain text.")
    text = " ".join(COLOUR.sub("", text).replace("\0", "").replace("**", "").split())
    if not text:
        raise ValueError("The log is empty.")
    first, *rest = text.split("## Attached Workflow")
    return " ".join([first, *(part.partition("## Additional Context")[2] for part in rest)])


def _last(text: str, *patterns: str) -> str | None:
    """A log may hold several starts, and the last one counts."""
    return next((found[-1] for pattern in patterns if (found := re.findall(pattern, text))), None)


def _shell(text: str) -> Shell:
    windows = any(sign in text for sign in (":\\", ".dll", "MSC v.", "OS: nt", "OS: win32", "src\\gpu"))
    name = POSIX if not windows else POWERSHELL if re.search(r"PS [A-Z]:\\", text) else CMD
    if windows and ("python_embeded" in text or "Embedded Python: true" in text):
        return Shell(name, r".\python_embeded\python.exe", place=" in the folder that holds python_embeded,")
    return Shell(name, place=" in which ComfyUI's Python environment is active,")


def _launch(text: str) -> Launch:
    command = _last(text, r"main\.py\"?((?: --?[a-z][\w-]{0,40}(?:[ =](?!-)\S{1,200})?){1,40})") or ""
    flags = flag_names(command.split())
    if unfused := _last(text, "Using (sub quadratic|split) optimization for attention"):
        flags += [UNFUSED_ATTENTION[unfused]] * ("Device: xpu" in text)
    flagged = _last(text, f"Set oneapi device selector to: {SELECTOR_VALUE}")
    flagged = flagged or (_last(command, rf"{FLAG}[ =](\S+)") or "").strip('"')
    given = flagged or _last(text, rf'"{selector.VARIABLE}=([^"]{{1,200}})"', rf"{selector.VARIABLE}={SELECTOR_VALUE}")
    if given and not flagged and f"export {selector.VARIABLE}={given}" in text:
        given = given.strip("\"'")
    repaired = _last(text, rf"XPU Safe: {selector.VARIABLE} was ['\"](.{{0,200}}?)['\"], and this run")
    if repaired is not None:  # that line goes on to give the lasting fix, which is not what was set
        given = repaired
    assigned = (pair for start in ("set ", "export ") for pair in re.findall(start + r"\"?(\w{4,50})=(\w{1,20})", text))
    variables = {name: value for name, value in assigned if RELEVANT.fullmatch(name)}
    return Launch(
        given, given if repaired is None else selector.repair(given), bool(flagged), flag_names(flags), variables
    )


def _dropped_flags(text: str) -> Iterator[Finding]:
    for flag in flag_names(
        (_last(text, r"unrecognized arguments:((?: \S{1,60}(?= --)| --\S{1,60}){1,20})") or "").split()
    ):
        dropped = flag in options.DROPPED_FLAGS
        effect = "ComfyUI has dropped this flag." if dropped else "It is misspelt, or not in this version of ComfyUI."
        yield finding("flag-dropped", flag=flag, effect=effect)


def _with_selector(faults: list[Finding], launch: Launch, shell: Shell, on_intel: bool) -> list[Finding]:
    """A selector under which the GPU worked is no error, whatever other runtimes make of it."""
    own = [item for item in options.of_selector(launch, shell) if not (on_intel and item.severity == ERROR)]
    return own + [item for item in faults if not any(item.id == known.id for known in own)]


def _ends(text: str, pattern: str) -> tuple[list[re.Match[str]], int]:
    """The first and last matches, and how many there are in all."""
    matches = re.finditer(pattern, text)
    first = list(islice(matches, EXAMINED))
    last = deque(enumerate(matches, len(first) + 1), maxlen=EXAMINED)
    return first + [match for _, match in last], last[-1][0] if last else len(first)


@dataclass(frozen=True)
class _Context:
    shell: Shell
    torch: str | None
    gpu: str | None
    on_intel: bool


def _faults(text: str, context: _Context) -> Iterator[Finding]:
    seen = set()
    for key, patterns in SIGNATURES.items():
        for pattern in patterns:
            matches, total = _ends(text, pattern)
            items = [_explain(key, match, context) for match in matches]
            counts = Counter(items)
            if items:
                counts[items[-1]] += total - len(items)
            for item, count in counts.items():
                seen.add(key)
                if key != "attention-build-failure/other" or "attention-build-failure" not in seen:
                    yield replace(item, count=count)
        if key == "driver-error" and seen:  # a crash after a known fault tells nothing new
            return


def _explain(key: str, match: re.Match[str], context: _Context) -> Finding:
    """One sighting of a signature, in the light of the text around it."""
    text, shell, torch = match.string, context.shell, context.torch
    stack = tracebacks.frames(text, match.start())
    pack = tracebacks.pack(stack)
    starting = not pack or any(function == "get_torch_device" for _, function in stack)
    if key == "cuda-only-code" and starting and not context.on_intel:
        key = "xpu-missing/no-device" if "xpu" in (torch or "") else "xpu-missing/maybe-wheel"
    elif match[0] == XPU_OUT_OF_MEMORY and _hit_the_cap(text[match.end() : match.end() + 400], context.gpu):
        key = "allocation-cap"
    elif key == "attention-build-failure" and setup.release(torch) > (2, 8):
        key = "attention-build-failure/other"
    evidence = match[0] if key != "runtime-mismatch" else re.split(r"[\\/]", match[0])[-1]
    return finding(
        key,
        _command(key, shell),
        f"{evidence} (in {pack})" if pack else evidence,
        terminal=shell.terminal,
        pack=pack or "ComfyUI or a node pack",
        torch=torch or "here",
        gpu="an Intel GPU",
        folder=_shadowing_folder(text, match.start()) if key == "runtime-mismatch" else "",
        path="LD_LIBRARY_PATH" if shell.name == POSIX else "PATH",
        given="not shown in this log",
        reason="the runtime rejects it",
        where="the script that starts ComfyUI",
    )


def _command(key: str, shell: Shell) -> str | None:
    if key in ("xpu-missing/wheel", "xpu-missing/maybe-wheel", "index-limit") or key.startswith("attention-build"):
        return shell.install_torch()
    return {
        "out-of-memory": "--reserve-vram 2",
        "out-of-memory/resources": "--reserve-vram 2",
        "selector-invalid": shell.assign(selector.VARIABLE, selector.ANY_GPU),
        "ipex-leftover": shell.pip("uninstall", "intel-extension-for-pytorch"),
    }.get(key)


def _hit_the_cap(message: str, gpu: str | None) -> bool:
    """Whether torch was refused 4 GiB or more while more than that was free."""

    def size(pattern: str) -> float | None:
        match = re.search(pattern, message)
        return float(match[1]) * UNITS[match[2]] if match else None

    wanted, free = size(f"Tried to allocate {SIZE}") or 0, size(f"of which {SIZE} is free")
    if free is None and not re.search(r"\bB\d{2,3}\b|\b1[34]0V\b", gpu or ""):  # those have no cap
        held = (size(f"{SIZE} is allocated") or 0) + (size(f"{SIZE} is reserved") or 0)
        free = (size(f"total capacity of {SIZE}") or 0) - held
    return 4 * UNITS["GiB"] <= wanted < (free or 0)


def _shadowing_folder(text: str, position: int) -> str:
    """The loader names both libraries. The one that does not lie in Python's own folders is the stranger."""
    folders = re.findall(r"(/[^\s:()]{1,300})/lib(?:ur_loader|sycl)\.so", text[max(0, position - 400) : position + 400])
    strangers = sorted(folders, key=lambda folder: ("oneapi" not in folder.lower(), "site-packages" in folder))
    return strangers[0] if strangers else "another folder, probably oneAPI's,"


def _unknown_errors(text: str) -> Iterator[Finding]:
    for match in _ends(text, "!!! Exception during processing|Exception Message:")[0]:
        if pack := tracebacks.pack(tracebacks.frames(text, match.end())):
            yield finding("pack-error", pack=pack)
