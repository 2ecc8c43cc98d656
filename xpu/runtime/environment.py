"""The pack's only access to environment variables."""

from __future__ import annotations

import os


def get(name: str) -> str | None:
    return os.environ.get(name)
