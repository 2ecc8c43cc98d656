"""The table of GPUs, and the parser of versions."""

from types import SimpleNamespace

import pytest

from xpu_safe.xpu.device import gpus
from xpu_safe.xpu.versions import numbers


@pytest.mark.parametrize(
    ("architecture", "pci_id", "name"),
    [
        (0x300800000, 0xA780, "Gen12"),
        (0x30DC00800, 0x56A0, "Alchemist"),
        (0x311C00400, 0x7D55, "Meteor Lake"),
        (0x312800400, 0x7D51, "Arrow Lake"),
        (0x500400400, 0xE20B, "Battlemage"),
        (0x500800000, 0xE223, "Battlemage"),
        (0x501000400, 0x64A0, "Lunar Lake"),
        (0x8C2800000, 0xD750, "Nova Lake"),
    ],
)
def test_sycls_architecture_and_the_pci_id_name_one_family(architecture, pci_id, name):
    assert gpus.identify(SimpleNamespace(architecture=architecture)).name == gpus.by_pci_id(pci_id).name == name


def test_versions():
    given = ("2.8.0+xpu", "v0.3.64", "2.10.0a0+git1", "1.17.39395+13", "unknown", None)
    assert list(map(numbers, given)) == [(2, 8, 0), (0, 3, 64), (2, 10, 0), (1, 17, 39395), (), ()]
