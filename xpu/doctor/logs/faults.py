"""Turns the signatures and tracebacks in a log into findings. The text has single spaces for all white space."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from ...device.errors import XPU_OUT_OF_MEMORY
from ...versions import numbers
from .. import selector
from ..catalogue import ERROR
from ..findings import Finding, finding
from ..shell import POSIX, Shell
from .facts import LogFacts
from .signatures import SIGNATURES

EXAMINED = 25  # of a signature's repeats, how many at each end of the log are looked at closely
UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
SIZE = r"(\d{1,12}(?:\.\d{1,6})?) (bytes|[KMG]iB)"
NO_PACK = "ComfyUI or a node pack"
# A vague finding, and those that make it needless.
SUPERSEDED = {
    "attention-build-failure/other": ("attention-build-failure",),
    "xpu-missing/maybe-wheel": ("xpu-missing/no-device", "xpu-missing/wheel"),
}
NEED_NEW_TORCH = ("xpu-missing/wheel", "xpu-missing/maybe-wheel", "torch-broken/dll", "index-limit")

REACH = 20_000  # characters: the longest traceback looked at
NEAR = 1500  # the furthest that a message lies from its traceback
FRAME = re.compile(r'File "([^"]{1,400})", line \d+,? in (\S{1,80})')
STARTS = re.compile(r"Traceback \(most recent call last\)|## Stack Trace")
# ComfyUI gives the message before the traceback in these two places.
ANNOUNCEMENT = re.compile(r"!!! Exception during processing|Exception Message:")
NEW_JOB = re.compile(r"Prompt executed in|got prompt|## System Information")
PACK_FOLDER = re.compile(r"custom_nodes[\\/]+([^\\/]{1,100}?)(?:[\\/]+(.*)|\.py$)")
# This pack, under any folder name, passes other packs' calls on. It is in their tracebacks without being at fault.
OWN_FILE = re.compile(r"xpu[\\/]+(?:guard|kernels|vae)[\\/]|nodes[\\/]+(?:guard|rescue|host)[\\/]")


def of_signatures(text: str, facts: LogFacts) -> list[Finding]:
    found = list(_matches(text, facts))
    keys = {item.key for item in found}
    blamed = {item.key for item in found if item.words.get("pack", NO_PACK) != NO_PACK}
    explained = any(item.severity == ERROR and item.id != "crash" for item in found)
    return [
        item
        for item in found
        if keys.isdisjoint(SUPERSEDED.get(item.key, ()))
        and not (item.key in blamed and item.words["pack"] == NO_PACK)
        and not (item.id == "crash" and explained)
    ]


def of_failed_packs(text: str) -> Iterator[Finding]:
    """Failed jobs of any kind, where a node pack is in the traceback."""
    for match in _ends(text, ANNOUNCEMENT.pattern)[0]:
        if pack := _pack(_frames(text, match.end())):
            yield finding("pack-error", pack=pack)


def _matches(text: str, facts: LogFacts) -> Iterator[Finding]:
    for key, patterns in SIGNATURES.items():
        for pattern in patterns:
            matches, total = _ends(text, pattern)
            items = [_explain(key, match, facts) for match in matches]
            counts = Counter(items)
            if items:
                counts[items[-1]] += total - len(items)
            yield from (replace(item, count=count) for item, count in counts.items())


def _ends(text: str, pattern: str) -> tuple[list[re.Match[str]], int]:
    """The first and last matches, and how many there are in all."""
    matches = re.finditer(pattern, text)
    first = list(islice(matches, EXAMINED))
    last = deque(enumerate(matches, len(first) + 1), maxlen=EXAMINED)
    return first + [match for _, match in last], last[-1][0] if last else len(first)


def _explain(key: str, match: re.Match[str], facts: LogFacts) -> Finding:
    """One match of a signature, in the light of the text around it."""
    text, shell = match.string, facts.shell
    stack = _frames(text, match.start())
    pack = _pack(stack)
    starting = not pack or any(function == "get_torch_device" for _, function in stack)
    if key == "cuda-only-code" and starting and not facts.on_intel:
        key = "xpu-missing/no-device" if "xpu" in facts.torch else "xpu-missing/maybe-wheel"
    elif match[0] == XPU_OUT_OF_MEMORY and _hit_the_cap(text[match.end() : match.end() + 400], facts.gpu):
        key = "allocation-cap"
    elif key == "attention-build-failure" and numbers(facts.torch) >= (2, 9):
        key = "attention-build-failure/other"
    evidence = match[0].rpartition("\\")[2]  # of a path, only the file's name
    return finding(
        key,
        _command(key, shell),
        f"{evidence} (in {pack})" if pack else evidence,
        terminal=shell.terminal,
        pack=pack or NO_PACK,
        torch=facts.torch or "here",
        gpu="an Intel GPU",
        folder=_shadowing_folder(text, match.start()) if key == "runtime-mismatch" else "",
        path="LD_LIBRARY_PATH" if shell.name == POSIX else "PATH",
        given="not shown in this log",
        reason="the runtime rejects it",
        where="the script that starts ComfyUI",
    )


def _command(key: str, shell: Shell) -> str | None:
    if key in NEED_NEW_TORCH or key.startswith("attention-build-failure"):
        return shell.install_torch()
    return {
        "out-of-memory": "--reserve-vram 2",
        "out-of-memory/resources": "--reserve-vram 2",
        "operator-missing": shell.assign("PYTORCH_ENABLE_XPU_FALLBACK", "1"),
        "selector-invalid": shell.assign(selector.VARIABLE, selector.ANY_GPU),
        "ipex-leftover": shell.remove_ipex(),
    }.get(key)


def _hit_the_cap(message: str, gpu: str | None) -> bool:
    """Whether torch was refused 4 GiB or more while more than that was free."""

    def size(pattern: str) -> float | None:
        match = re.search(pattern, message)
        return float(match[1]) * UNITS[match[2]] if match else None

    wanted, free = size(f"Tried to allocate {SIZE}") or 0, size(f"of which {SIZE} is free")
    if free is None and not re.search(r"\bB\d{2,3}\b|\b1[34]0V\b", gpu or ""):  # those have no cap
        held = (size(f"{SIZE} is allocated") or 0) + (size(f"{SIZE} (?:is )?reserved") or 0)
        free = (size(f"total capacity of {SIZE}") or size(f"{SIZE} total capacity") or 0) - held
    return 4 * UNITS["GiB"] <= wanted < (free or 0)


def _shadowing_folder(text: str, position: int) -> str:
    """The loader names both libraries. The one that does not lie in Python's own folders is the stranger."""
    folders = re.findall(r"(/[^\s:()]{1,300})/lib(?:ur_loader|sycl)\.so", text[max(0, position - 400) : position + 400])
    strangers = sorted(folders, key=lambda folder: ("oneapi" not in folder.lower(), "site-packages" in folder))
    return strangers[0] if strangers else "another folder, probably oneAPI's,"


def _frames(text: str, position: int) -> list[tuple[str, str]]:
    """(file, function), outermost first, of the traceback that the message at `position` belongs to."""
    lead = text[max(0, position - 300) : position]
    announced = ANNOUNCEMENT.search(lead)
    if announced and not STARTS.search(lead, announced.end()):
        start = STARTS.search(text, position, position + NEAR)
        after = text[start.end() : start.end() + REACH] if start else ""
        return FRAME.findall(NEW_JOB.split(STARTS.split(after, 1)[0], 1)[0])
    before = NEW_JOB.split(STARTS.split(text[max(0, position - REACH) : position])[-1])[-1]
    found = list(FRAME.finditer(before))
    return [(frame[1], frame[2]) for frame in found] if found and len(before) - found[-1].end() < NEAR else []


def _pack(stack: list[tuple[str, str]]) -> str | None:
    """The innermost node pack among the frames."""
    folders = [match for file, _ in stack if (match := PACK_FOLDER.search(file))]
    own = {match[1] for match in folders if OWN_FILE.match(match[2] or "")}
    return next((match[1] for match in reversed(folders) if match[1] not in own), None)
