"""Explains a console log or a ComfyUI error report, from any machine, by its text alone."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from .. import examination, options
from ..catalogue import ERROR, INFO
from ..findings import Finding, finding
from ..shell import POSIX, Shell
from . import faults
from .facts import LogFacts, gather
from .signatures import INTEL_PATCHES

MAX_BYTES = 32 * 2**20

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
NO_TEXT = re.compile(r"PK\x03\x04|\x1f\ufffd|.PNG\s|\ufffd{4}\0|%PDF-")
# What Markdown, JSON, forums and a file of two encodings do to a log, undone.
PLAIN = {"\0": "", "**": "", '\\"': '"', "\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"}


def read(log: bytes | str, shell: Shell | None = None) -> tuple[list[Finding], LogFacts]:
    """Raises ValueError, with a sentence for the user, for what is no log."""
    text = _flatten(log)
    facts = gather(text, shell)
    found = list(options.of_refused_flags(facts.refused_flags))
    if facts.other_hardware:
        return [*found, finding("not-intel", device=facts.other_hardware)], facts
    # A selector under which the GPU worked is no error, whatever other runtimes make of it.
    chosen = [f for f in options.of_selector(facts.launch, facts.shell) if not (facts.on_intel and f.severity == ERROR)]
    found += chosen + [item for item in faults.of_signatures(text, facts) if item.id not in {f.id for f in chosen}]
    if facts.on_intel or "xpu" in facts.torch:
        found += _of_set_up(text, facts)
    if not any(item.severity == ERROR for item in found):
        found += faults.of_failed_packs(text)
    if all(item.severity == INFO for item in found):
        found.append(finding("nothing-known"))
    return found, facts


def _flatten(log: bytes | str) -> str:
    """One line without colours or the user's workflow: logs then read alike however they came."""
    if len(log) > MAX_BYTES:
        raise ValueError(f"The log is larger than {MAX_BYTES >> 20} MiB. Give only its start and its end.")
    # Signatures are ASCII, which every Windows code page shares with UTF-8.
    text = log if isinstance(log, str) else log.decode(json.detect_encoding(log), errors="replace")
    if NO_TEXT.match(text):
        raise ValueError("This is an archive, a picture or a document. Give the log as plain text.")
    for mangled, plain in PLAIN.items():
        text = text.replace(mangled, plain)
    text = " ".join(COLOUR.sub("", text).split())
    if not text:
        raise ValueError("The log is empty.")
    first, *rest = text.split("## Attached Workflow")
    return " ".join([first, *(part.partition("## Additional Context")[2] for part in rest)])


def _of_set_up(text: str, facts: LogFacts) -> Iterator[Finding]:
    windows = facts.shell.name != POSIX
    yield from options.of_flags(flag for flag in facts.launch.flags if flag not in facts.refused_flags)
    yield from options.of_variables(facts.launch.variables, facts.shell, None, windows)
    yield from examination.of_driver(facts.versions["driver"], windows)
    for name, effect in INTEL_PATCHES.items():
        if name in text:
            yield finding("other-intel-patch", pack=name, effect=effect)
