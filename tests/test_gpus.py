"""The table of GPUs, and the parser of versions."""

from types import SimpleNamespace

import pytest
import torch

from xpu_safe.xpu.device import accelerator, gpus
from xpu_safe.xpu.guard import rules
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


UNKNOWN = 0x9900000000000000 - 2**64  # as torch's int64 holds it


@pytest.mark.parametrize(
    ("properties", "integrated"),
    [
        ({"name": "Intel(R) Arc(TM) Pro B70 Graphics"}, False),  # all that torch 2.8 gives
        ({"name": "Intel(R) Graphics [0xe223]"}, False),
        ({"name": "Intel(R) Graphics", "device_id": 0xE223}, False),
        ({"name": "Intel(R) Graphics", "device_id": 0xFD80}, True),
        ({"name": "Intel(R) Arc(TM) B390 GPU"}, True),
        ({"name": "Intel(R) Graphics", "device_id": 0x1234, "is_integrated_gpu": False}, False),
        ({"name": "Intel(R) Arc(TM) C770 Graphics", "architecture": 40 << 30}, False),
    ],
)
def test_a_gpu_newer_than_torchs_runtime(monkeypatch, properties, integrated):
    found = SimpleNamespace(**{"architecture": UNKNOWN, **properties})
    monkeypatch.setattr(accelerator, "properties", lambda _: found)
    monkeypatch.setattr(torch, "__version__", "2.8.0+xpu")
    in_force = {rule.id for rule in rules.for_device(torch.device("xpu"), worst_case=False)}
    assert "block2d-load" in in_force
    assert not in_force & {"no-xmx", "allocation-cap", "masked-head-64"}
    assert accelerator.shares_ram(torch.device("xpu")) == integrated


def test_another_makers_gpu_has_no_family():
    assert gpus.identify(SimpleNamespace(name="NVIDIA B40")) is gpus.identify(None) is None
