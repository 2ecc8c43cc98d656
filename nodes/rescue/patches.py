"""Wraps the host's functions so that the wrapping can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._made: dict[str, tuple[object, Any, Any]] = {}

    def wrap(self, owner: object, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Does nothing where the host has no such function, or it is wrapped already."""
        if name not in self._made and (original := getattr(owner, name, None)):
            self._made[name] = owner, original, (ours := wrapper(original))
            setattr(owner, name, ours)

    def undo(self) -> None:
        """Leaves ours in place where another pack has wrapped it since."""
        for name, (owner, original, ours) in list(self._made.items()):
            if getattr(owner, name) is ours:
                setattr(owner, name, original)
                del self._made[name]
