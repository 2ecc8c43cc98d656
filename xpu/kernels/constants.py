"""What a process works out once, even if it is first needed inside a dry run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Out of sight of every torch mode."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def constant(make: Callable[..., T]) -> Callable[..., T]:
    """Keeps a small result for each set of arguments."""

    @functools.lru_cache(maxsize=128)
    @functools.wraps(make)
    def kept(*args: Any) -> T:
        with for_real():
            return make(*args)

    return kept
