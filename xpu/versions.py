"""Version strings as numbers that compare."""

from __future__ import annotations

import re


def numbers(version: str | None) -> tuple[int, ...]:
    """The first dotted number: (2, 8, 0) for "v2.8.0+xpu". Empty where there is none."""
    found = re.search(r"\d{1,18}(?:\.\d{1,18})*", version or "")
    return tuple(map(int, found[0].split("."))) if found else ()
