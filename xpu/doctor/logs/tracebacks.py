"""Tells from a traceback which node pack an error arose in. The text has single spaces for all white space."""

from __future__ import annotations

import re

REACH = 20_000  # characters: the longest traceback looked at
NEAR = 1500  # the furthest that a message lies from its traceback
FRAME = re.compile(r'File "([^"]{1,400})", line \d+,? in (\S{1,80})')
STARTS = re.compile(r"Traceback \(most recent call last\)|## Stack Trace")
# ComfyUI gives the message before the traceback in these two places.
ANNOUNCEMENT = re.compile(r"!!! Exception during processing|Exception Message:")
NEW_JOB = re.compile(r"Prompt executed in|got prompt|## System Information")
PACK_FOLDER = re.compile(r"custom_nodes[\\/]+([^\\/]{1,100}?)(?:[\\/]+(.*)|\.py$)")
# This pack, under any folder name, passes other packs' calls on. It is in their tracebacks without being at fault.
OWN_FILE = re.compile(r"xpu[\\/]+(?:guard|kernels|vae)[\\/]|nodes[\\/]+(?:guard[\\/]|rescue[\\/]|vae[\\/]+jobs\.py)")


def frames(text: str, position: int) -> list[tuple[str, str]]:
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


def pack(stack: list[tuple[str, str]]) -> str | None:
    """The innermost node pack among the frames."""
    folders = [match for file, _ in stack if (match := PACK_FOLDER.search(file))]
    own = {match[1] for match in folders if OWN_FILE.match(match[2] or "")}
    return next((match[1] for match in reversed(folders) if match[1] not in own), None)
