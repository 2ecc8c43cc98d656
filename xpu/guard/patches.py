"""Wrappers round other code's functions that can be taken off again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self.applied: dict[tuple[int, str], Callable[[], None]] = {}

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of `owner.name` become `wrapper(original, ...)`. Wrapping it again does nothing."""
        if (id(owner), name) in self.applied:
            return
        original, live = getattr(owner, name), True

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if live else original(*args, **kwargs)

        def undo() -> None:
            nonlocal live
            live = False  # under another pack's later wrapper it has to stay, and passes calls on
            if getattr(owner, name) is patched:
                setattr(owner, name, original)

        setattr(owner, name, patched)
        self.applied[id(owner), name] = undo

    def remove(self) -> None:
        while self.applied:
            self.applied.popitem()[1]()
