"""The Intel GPUs that the operating system sees, with or without a driver. This calls no GPU code."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
DISPLAY_CLASS = "{4d36e968-e325-11ce-bfc1-08002be10318}"


class Adapter(NamedTuple):
    pci_id: int
    name: str | None = None
    driver: str | None = None  # Linux: the kernel's driver; Windows: the version of Intel's. None: there is none.
    closed_node: str | None = None  # a render node that this user may not open


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in os.uname().release.lower()


if sys.platform == "win32":
    import ctypes
    import winreg

    def _registry(key: str, name: str) -> str:
        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"SYSTEM\CurrentControlSet\{key}") as opened:
                return str(winreg.QueryValueEx(opened, name)[0])
        except OSError:
            return ""

    def intel() -> list[Adapter]:
        present_in_class = 0x100 | 0x200  # CM_GETIDLIST_FILTER_PRESENT, CM_GETIDLIST_FILTER_CLASS
        listed = ctypes.create_unicode_buffer(16384)
        ctypes.WinDLL("cfgmgr32").CM_Get_Device_ID_ListW(DISPLAY_CLASS, listed, len(listed), present_in_class)
        found = []
        for device in re.finditer(r"PCI\\VEN_8086&DEV_([0-9A-F]{4})[^\0]*", "".join(listed[:]), re.IGNORECASE):
            key = "Control\\Class\\" + _registry(f"Enum\\{device[0]}", "Driver")
            if "intel" in _registry(key, "ProviderName").lower():
                found.append(Adapter(int(device[1], 16), _registry(key, "DriverDesc"), _registry(key, "DriverVersion")))
            else:  # Microsoft Basic Display Adapter
                found.append(Adapter(int(device[1], 16)))
        return found

else:

    def intel() -> list[Adapter]:
        found = []
        for device in sorted(ROOT.glob("sys/bus/pci/devices/*")):
            event = (device / "uevent").read_text()
            identity = re.search(r"^PCI_ID=8086:(\w{4})", event, re.MULTILINE)
            if identity and re.search(r"^PCI_CLASS=3\w{4}$", event, re.MULTILINE):
                driver = re.search(r"^DRIVER=(i915|xe)$", event, re.MULTILINE)
                nodes = [f"dev/dri/{node.name}" for node in device.glob("drm/renderD*")]
                closed = [f"/{node}" for node in nodes if not os.access(ROOT / node, os.R_OK | os.W_OK)]
                found.append(Adapter(int(identity[1], 16), None, driver and driver[1], next(iter(closed), None)))
        return found
