"""Picks among forms of one operation by timing them on the device, since libraries differ in what they do well."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..device import accelerator

Form = Callable[[], Tensor]
Chooser = Callable[[Hashable, Tensor, Sequence[Form]], Tensor]

# Below this many pixels the choice matters less than the timing costs.
WORTH_TIMING = 2**15
# Another form must beat the first by this much, so that noise does not decide.
CLEAR_WIN = 0.98

_winners: dict[Hashable, int] = {}


def fastest(kind: Hashable, x: Tensor, forms: Sequence[Form]) -> Tensor:
    """Runs the form that was fastest when this `kind` of operation first met a large `x`."""
    if len(forms) == 1 or x.shape[:-1].numel() < WORTH_TIMING or accelerator.backend(x.device) is None:
        return forms[0]()
    key = (kind, x.device, x.dtype)
    if key not in _winners:
        seconds = [_time(form, x.device) for form in forms]
        seconds[0] *= CLEAR_WIN
        _winners[key] = seconds.index(min(seconds))
    return forms[_winners[key]]()


def _time(form: Form, device: torch.device) -> float:
    """The best of three runs: the first builds the kernel."""
    return min(accelerator.seconds(form, device) for _ in range(3))
