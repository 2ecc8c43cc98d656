"""The versions under which a job last finished well, and what has changed since."""

from __future__ import annotations

import datetime
from collections.abc import Iterator

from .. import storage
from .findings import Finding, finding
from .probes.machine import Machine

# One small job can succeed on a bad driver, so the set-up before it is blamed for this long too.
DAYS_OF_DOUBT = 14
LABELS = {"os": "system", "comfyui": "ComfyUI", "xpu_safe": "XPU Safe", "python": "Python", "gpu": "GPU"}


def _state(machine: Machine) -> dict[str, str]:
    gpu = machine.main_gpu
    state = (
        machine.versions | machine.launch.variables | {"selector": machine.launch.effective, "gpu": gpu and gpu.name}
    )
    return {name: value for name, value in state.items() if value}


def remember_good(machine: Machine) -> None:
    today, state = datetime.date.today().isoformat(), _state(machine)
    good = storage.read("runs").get("good", [])
    if good and good[-1]["state"] == state:
        good[-1]["last"] = today
    else:
        good = [*good[-1:], {"first": today, "last": today, "state": state}]
    storage.write("runs", {"good": good})


def changes(machine: Machine) -> Iterator[Finding]:
    state = _state(machine)
    doubted_since = (datetime.date.today() - datetime.timedelta(DAYS_OF_DOUBT)).isoformat()
    for run in reversed(storage.read("runs").get("good", [])):
        before = run["state"]
        names = [name for name in before | state if before.get(name) != state.get(name)]
        if not machine.launch.comfyui:
            names = [name for name in names if name != "comfyui"]
        if names:
            said = (
                f"{LABELS.get(name, name if name.isupper() else name.replace('_', ' '))} went from "
                f"{before.get(name, 'none')} to {state.get(name, 'none')}"
                for name in names
            )
            yield finding("changed", date=run["last"], changes="; ".join(said))
        if names or run["first"] < doubted_since:
            return
