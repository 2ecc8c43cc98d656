"""A finding: what is wrong, how sure that is, and what to do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from . import privacy
from .catalogue import CONFIDENCES, KINDS, SEVERITIES

LONGEST_EVIDENCE = 600


@dataclass(frozen=True)
class Finding:
    id: str
    severity: str
    title: str
    cause: str
    fix: str  # ends with the command, where there is one
    command: str | None
    confidence: str
    evidence: str | None
    count: int
    key: str  # with `words`, lets the sidebar fill in a translation of the same entry
    words: dict[str, str] = field(hash=False)


def finding(key: str, command: str | None = None, evidence: str = "", count: int = 1, **words: object) -> Finding:
    """The catalogue's entry `key`, with `words` filled in."""
    kind = KINDS[key]
    template = kind.title + kind.cause + kind.fix
    filled = {name: privacy.redact(str(word)) for name, word in words.items() if f"{{{name}}}" in template}
    title, cause, fix = (text.format_map(filled) for text in (kind.title, kind.cause, kind.fix))
    shown = privacy.redact(evidence).strip()[-LONGEST_EVIDENCE:] or None
    fix = f"{fix}\n{command}" if command else fix
    return Finding(
        key.partition("/")[0], kind.severity, title, cause, fix, command, kind.confidence, shown, count, key, filled
    )


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Repeats fold into one. Within a severity, the order given stands, except that guesses go last."""
    folded: dict[tuple[str, str], Finding] = {}
    for item in findings:
        earlier = folded.get((item.id, item.title))
        folded[item.id, item.title] = replace(earlier, count=earlier.count + item.count) if earlier else item
    return sorted(folded.values(), key=lambda f: (SEVERITIES.index(f.severity), f.confidence == CONFIDENCES[-1]))
