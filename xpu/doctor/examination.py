"""Findings about a machine: its GPUs, drivers and torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..versions import numbers
from . import options, selector
from .catalogue import ERROR, WARNING
from .findings import Finding, finding
from .probes import installation
from .probes.machine import MASK, TORCH_STEPS, Gpu, Machine
from .shell import COMPUTE_RUNTIME, Shell

LTS_BUILDS = (33578, 27642)
NEWEST_USELESS_LOADER = (1, 8)  # Debian 12's


def concerns_intel(machine: Machine) -> bool:
    return any(gpu.supported for gpu in machine.gpus) or machine.torch.get("build") == "xpu"


def examine(machine: Machine, shell: Shell) -> list[Finding]:
    """Causes come before what follows from them."""
    gpu = machine.main_gpu
    if gpu and (other := machine.torch.get("other_gpu")):
        return [finding("other-gpu", other=other, gpu=gpu.name)]
    listed = sum(gpu.index is not None for gpu in machine.gpus)
    found = list(options.of_selector(machine.launch, shell, listed or selector.PLENTY))
    if machine.torch.get("devices"):  # runtimes differ, and this one took the selector
        found = [item for item in found if item.severity != ERROR]
    found += _crashes(machine)
    if not concerns_intel(machine):
        return found + list(_without_intel(machine))
    found += [*_access(machine, shell), *_runtime(machine, shell)]
    found += _torch(machine, shell, next((item for item in found if item.severity == ERROR), None))
    family = gpu.family.name if gpu and gpu.family else None
    found += options.of_variables(machine.launch.variables, shell, family, machine.windows)
    found += options.of_flags(machine.launch.flags)
    if gpu:
        found += [*_choice(machine, gpu, shell), *_limits(machine, gpu, shell)]
    return found


def _crashes(machine: Machine) -> Iterator[Finding]:
    for failure in machine.failures:
        if failure.step not in TORCH_STEPS:
            text = failure.text if failure.crashed else f"failed with {failure.text}"
            yield finding("probe-crashed", evidence=failure.printed, step=failure.step, text=text)


def _evidence(machine: Machine, *steps: str) -> str:
    failure = machine.failure(*steps)
    return f"{failure.printed}\n{'It ' * failure.crashed}{failure.text}" if failure else ""


def _without_intel(machine: Machine) -> Iterator[Finding]:
    if evidence := _evidence(machine, "load"):
        yield finding("torch-broken/other", evidence=evidence)
    if machine.failure("Level Zero"):
        return
    if machine.gpus:
        yield finding("no-intel-gpu/old", gpu=machine.gpus[0].name)
    elif machine.wsl and "other_gpu" not in machine.torch:
        yield finding("wsl/no-gpu", COMPUTE_RUNTIME)
    else:
        yield finding("no-intel-gpu")


def _access(machine: Machine, shell: Shell) -> Iterator[Finding]:
    """Why a GPU that is there is out of Level Zero's reach."""
    listed = [gpu for gpu in machine.gpus if gpu.uuid]
    if listed and all(gpu.index is None for gpu in listed):
        yield finding(
            "affinity-mask",
            shell.assign(MASK, None),
            name=MASK,
            value=options.quoted(machine.launch.variables.get(MASK)),
        )
    for gpu in machine.gpus:
        if gpu.uuid or gpu.in_use or not gpu.supported or not gpu.adapter or machine.failure("Level Zero"):
            continue
        if machine.windows:
            item = finding("driver-missing/windows", gpu=gpu.name)
        elif not gpu.adapter.driver:
            item = finding("driver-missing/kernel", gpu=gpu.name)
        elif gpu.adapter.closed_node:
            item = finding("render-permission", 'sudo usermod -aG render "$USER"', node=gpu.adapter.closed_node)
        else:
            item = finding("driver-missing/linux", COMPUTE_RUNTIME, gpu=gpu.name)
        if not machine.in_use:
            yield item
        elif machine.in_use.integrated and not gpu.integrated:
            yield replace(item, severity=WARNING)
    if machine.wsl:
        yield finding("wsl") if listed else finding("wsl/no-gpu", COMPUTE_RUNTIME)
    loader = machine.versions.get("level_zero_loader")
    if not machine.proved and () < numbers(loader)[:2] <= NEWEST_USELESS_LOADER:
        yield finding("loader-old", version=loader)
    if listed and not (machine.versions.get("opencl_driver") or machine.proved or machine.failure("OpenCL")):
        item = finding("opencl-missing", None if machine.windows else "sudo apt install intel-opencl-icd")
        yield replace(item, severity=ERROR) if machine.failure("matrix product") else item


def _runtime(machine: Machine, shell: Shell) -> Iterator[Finding]:
    """Whether torch gets the runtime that it was built for."""
    pinned, loaded = machine.versions.get("sycl_pinned"), machine.versions.get("sycl_loaded")
    installed = machine.versions.get("sycl_installed")
    item = None
    if machine.foreign_runtime and (pinned or machine.torch.get("build") == "xpu"):
        if not (machine.proved and (not pinned or numbers(loaded)[:2] == numbers(pinned)[:2])):
            evidence = f"torch needs {pinned}, and loaded {loaded}" if pinned and loaded else _evidence(machine, "load")
            item = finding(
                "runtime-mismatch", None, evidence, folder=machine.foreign_runtime, path=installation.SEARCH_PATH
            )
    elif pinned and installed != pinned:
        command = shell.pip(f"install intel-sycl-rt=={pinned}")
        item = finding(
            "runtime-mismatch/pin", command, pinned=pinned, installed=installed or "none", terminal=shell.terminal
        )
    if item:
        yield replace(item, severity=WARNING) if machine.proved else item
    elif machine.oneapi_shell:
        yield finding("oneapi-shell")
    if machine.versions.get("ipex"):
        yield finding("ipex-leftover", shell.remove_ipex(), terminal=shell.terminal)


def _torch(machine: Machine, shell: Shell, cause: Finding | None) -> Iterator[Finding]:
    """`cause` is an error that was found before."""
    build, version = machine.torch.get("build"), machine.versions.get("torch")
    install: dict[str, Any] = {"command": shell.install_torch(), "terminal": shell.terminal, "torch": version}
    if build == "missing":
        yield finding("xpu-missing/no-torch", **install)
    elif evidence := _evidence(machine, "load"):
        if not (cause and cause.id == "runtime-mismatch"):
            yield finding("torch-broken", evidence=evidence, **install)
    elif build not in ("xpu", None):
        yield finding("xpu-missing/wheel", gpu=machine.main_gpu and machine.main_gpu.name, **install)
    elif evidence := _evidence(machine, "start"):
        key = "xpu-missing/explained" if cause else "xpu-missing/unexplained"
        yield finding(key, evidence=evidence, reason=cause and cause.title)
    elif failure := machine.failure(*TORCH_STEPS):
        yield finding("driver-error/operation", evidence=_evidence(machine, failure.step), step=failure.step)
    elif build and not machine.proved:
        yield finding("unproved")
    if build == "xpu" and () < numbers(version) < (2, 7):
        yield finding("torch-old", **install)


def _choice(machine: Machine, gpu: Gpu, shell: Shell) -> Iterator[Finding]:
    """Whether torch has the right GPU."""
    card = next((other for other in machine.gpus if other.supported and other.integrated is False), None)
    if gpu.in_use and gpu.integrated and card:
        if not card.uuid:
            reason = "Level Zero does not list the card."
        elif card.index is None:
            reason = f"{MASK} hides the card."
        else:
            reason = (
                f"The card is level_zero:{card.index}, and the selector is {options.quoted(machine.launch.effective)}."
            )
        yield finding("integrated-gpu-in-use", gpu=gpu.name, card=card.name, reason=reason)
    elif gpu.in_use and not gpu.supported:
        yield finding("gpu-unsupported")
    newer = any(other.family and other.family.xe2 and other.index is not None for other in machine.gpus)
    chosen = any(name.endswith("LEVEL_ZERO_V2") for name in machine.launch.variables)
    if newer and gpu.family and gpu.family.name == "Alchemist" and not chosen:
        yield finding("mixed-generations", shell.assign("SYCL_UR_USE_LEVEL_ZERO_V2", "0"))


def of_driver(version: str | None, windows: bool) -> Iterator[Finding]:
    for build in numbers(version)[2:3]:
        if build in LTS_BUILDS and not windows:
            yield finding("lts-driver", build=build)


def _limits(machine: Machine, gpu: Gpu, shell: Shell) -> Iterator[Finding]:
    """What is known of this GPU with this driver and torch."""
    yield from of_driver(gpu.driver, machine.windows)
    torch = numbers(machine.versions.get("torch"))[:2] if gpu.in_use and gpu.family else ()
    if torch == (2, 8) and gpu.family and gpu.family.xe2:
        yield finding("attention-build-failure/known", shell.install_torch(), terminal=shell.terminal)
    if torch == (2, 13) and gpu.family and gpu.family.name == "Battlemage":
        yield finding("non-finite/known")
    if gpu.allocation_cap and gpu.allocation_cap < 4 * 2**30:
        yield finding("allocation-cap/known", gpu=gpu.name)
    if gpu.fp64 is False:
        yield finding("fp64-unsupported/known", gpu=gpu.name)
    if machine.torch.get("free_memory_unknown"):
        yield finding("free-memory-unknown")
