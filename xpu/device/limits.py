"""What a device may be asked to do, as one small value."""

from __future__ import annotations

from dataclasses import dataclass

from . import measured
from .gpus import CAPPED_ALLOCATION


@dataclass(frozen=True)
class Limits:
    """The caps are Alchemist's. They hold on every device, so that tests run the code that an Arc runs."""

    tensor_bytes: int = CAPPED_ALLOCATION
    tensor_elements: int = 2**31 - 1
    no_bf16: bool = False
    contiguous_reductions: bool = False
    sync_each_submission: bool = False

    def admits(self, elements: int, itemsize: int) -> bool:
        return elements <= self.tensor_elements and elements * itemsize <= self.tensor_bytes


def for_device(fingerprint: str) -> Limits:
    """Adds the work-rounds that the self-test found this driver to need."""
    found = measured.load(fingerprint)
    return Limits(**{name: value for name, value in vars(found).items() if hasattr(Limits, name)})
