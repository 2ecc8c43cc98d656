"""Intel's GPU families, by PCI device id. The ids and limits are those in Intel's compute-runtime."""

from __future__ import annotations

from typing import NamedTuple

CAPPED_ALLOCATION = 4 * 2**30 - 8192


class Family(NamedTuple):
    name: str
    ids: str  # hexadecimal, with ranges
    integrated: bool
    fp64: bool
    capped: bool  # no single allocation may reach 4 GiB
    supported: bool = True  # by torch
    xe2: bool = False  # or newer


FAMILIES = (
    Family("Gen12", "9A40-9A78 4C80-4C9A 4626-46D4 A720-A7AD", True, False, True, supported=False),
    Family("DG1", "4905-4909", False, False, True, supported=False),
    Family("Alchemist", "4F80-4F88 5690-5697 56A0-56C2", False, False, True),
    Family("Data Center Max", "0BD0 0BD4-0BDB 0B69 0B6E", False, True, False),
    Family("Meteor Lake", "7D40 7D45 7D55 7DD5", True, True, True),
    Family("Arrow Lake", "7D41 7D51 7D67 7DD1", True, True, True),
    Family("Battlemage", "E202 E209 E20B-E20D E210-E212 E215 E216 E220-E223", False, True, False, xe2=True),
    Family("Lunar Lake", "6420 64A0 64B0", True, True, False, xe2=True),
    Family("Panther Lake", "B080-B087 B08F B090 B0A0 B0B0", True, True, False, xe2=True),
    Family("Wildcat Lake", "FD80 FD81", True, True, False, xe2=True),
    Family("Nova Lake", "D740-D745 D74A D74B D750-D757 D75F", True, True, False, xe2=True),
    Family("Crescent Island", "674C-6750", False, True, False, xe2=True),
)


def of(pci_id: int) -> Family | None:
    for family in FAMILIES:
        spans = (span.split("-") for span in family.ids.split())
        if any(int(span[0], 16) <= pci_id <= int(span[-1], 16) for span in spans):
            return family
    return None
