"""Takes user names, home folders and host names out of text that may be shared."""

from __future__ import annotations

import functools
import platform
import re
from pathlib import Path

from .. import environment

NAME = r"[^\\/\n\"<>|:]"
ANY_HOME = re.compile(
    rf"(?:(?:\b[a-z]:|/mnt/[a-z])[\\/]+users[\\/]+|(?<![\w.])(?:/var)?/(?:home|users|(?:run/)?media)/)"
    rf"(?:{NAME}{{1,64}}(?=[\\/])|[^\s\\/\"]+)|(?<![\w.])/root\b",
    re.IGNORECASE,
)
NETWORK_HOST = re.compile(r"(?<![\w:\\])\\\\[\w.-]+(?=\\)")


@functools.cache
def _own(home: str, user: str, host: str) -> list[tuple[re.Pattern[str], str]]:
    """A name counts only in a path or beside an @, unless it is long: a user may be called arc."""
    patterns = [(re.compile(re.escape(home) + r"(?![\w.-])", re.IGNORECASE), "~")] if len(home) > 3 else []
    for name, stand_in in ((user, "USER"), (host, "HOST"), (host.partition(".")[0], "HOST")):
        word = re.escape(name)
        if len(name) > 7:
            patterns.append(
                (re.compile(rf"(?<![^\W_]){word}(?![^\W_])", re.IGNORECASE if stand_in == "HOST" else 0), stand_in)
            )
        elif name:
            patterns.append((re.compile(rf"(?<=[\\/@]){word}(?![^\W_])|\b{word}(?=@)"), stand_in))
    return patterns


def redact(text: str) -> str:
    user = environment.get("USERNAME") or environment.get("USER") or environment.get("LOGNAME") or ""
    text = NETWORK_HOST.sub(r"\\\\HOST", ANY_HOME.sub("~", text))
    for pattern, stand_in in _own(str(Path("~").expanduser()), user, platform.node()):
        text = pattern.sub(stand_in, text)
    return text
