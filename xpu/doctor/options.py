"""Findings about what the user has set: the device selector, environment variables and launch flags."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from . import selector
from .findings import Finding, finding
from .launch import FLAG, Launch
from .shell import Shell

UNFUSED = "It takes every model off fused attention, which is several times faster. XPU Safe needs no such flag."
FP32 = "It doubles memory use, and large fp32 attention is known to crash Intel GPUs."
CUDA_LIBRARY = "That library is made for NVIDIA GPUs. It works here only if you have installed a build for Intel's."
STAYS_LOADED = "It keeps models on the GPU. Intel's drivers may stall or lose the GPU when memory fills up."
NOT_FOR_INTEL = f"It does not choose among Intel GPUs. {FLAG} level_zero:N does."
HARMFUL_FLAGS = {
    "--use-quad-cross-attention": UNFUSED,
    "--use-split-cross-attention": UNFUSED,
    "--force-fp32": FP32,
    "--fp32-unet": FP32,
    "--fp64-unet": "A-series cards have no fp64, and on the others it is very slow.",
    "--cpu": "ComfyUI computes everything on the processor, and leaves the GPU idle.",
    "--directml": "It goes round torch's own support for Intel GPUs, and XPU Safe's guard with it.",
}
NEEDLESS_FLAGS = {
    "--use-sage-attention": CUDA_LIBRARY,
    "--use-flash-attention": CUDA_LIBRARY,
    "--gpu-only": STAYS_LOADED,
    "--highvram": STAYS_LOADED,
    "--cuda-device": NOT_FOR_INTEL,
    "--default-device": NOT_FOR_INTEL,
    "--fp16-vae": "Some VAEs overflow in fp16, and give a black picture.",
    "--cpu-vae": "Decoding on the processor is slow. XPU Safe decodes on the GPU within a memory budget.",
    "--deterministic": "The newest torch refuses fused attention in this mode, and builds the whole score matrix.",
}
DROPPED_FLAGS = ("--normalvram", "--disable-ipex-optimize", "--disable-assets-autoscan")

ON = r"(?!0?$).*"
SLOW = "It is for debugging, and slows every call to the GPU."
NEWER_ADAPTER = "It overrides the runtime's own choice of adapter for this GPU."
RELAXED = "UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS"
HIERARCHIES = "It must be FLAT, COMPOSITE or COMBINED, in capitals, and matters only on cards with several tiles."
# (name, the values that matter, whether it does harm, why)
VARIABLES = (
    ("SYCL_CACHE_PERSISTENT", ON, True, "The kernel cache that it turns on is known to crash programs."),
    (RELAXED, r"(?!\d+$).+", True, "It must be a number; anything else aborts the runtime."),
    (RELAXED, r"0*[1-9]\d*", True, "Kernels that were not built for blocks over 4 GiB give garbage on them."),
    ("UR_L0_USE_RELAXED_ALLOCATION_LIMITS", ".*", False, "The runtime reads no variable of this name."),
    ("SYCL_DEVICE_FILTER", ".*", False, "It is obsolete, and no longer chooses a GPU."),
    ("ONEAPI_LTS", ".*", False, "It belongs to Julia's oneAPI package, and means nothing to torch."),
    ("ZE_FLAT_DEVICE_HIERARCHY", "(?!(?:FLAT|COMPOSITE|COMBINED)$).*", False, HIERARCHIES),
    ("SYCL_UR_USE_LEVEL_ZERO_V2", "1", False, NEWER_ADAPTER),
    ("UR_LOADER_USE_LEVEL_ZERO_V2", "1", False, NEWER_ADAPTER),
    ("ZE_ENABLE_VALIDATION_LAYER", ON, True, SLOW),
    ("SYCL_UR_TRACE", ON, True, SLOW),
)
IMMEDIATE_LISTS = ("UR_L0_USE_IMMEDIATE_COMMANDLISTS", "SYCL_PI_LEVEL_ZERO_USE_IMMEDIATE_COMMANDLISTS")


def of_flags(flags: Iterable[str]) -> Iterator[Finding]:
    for flag in flags:
        if flag in HARMFUL_FLAGS:
            yield finding("flag-harmful", flag=flag, effect=HARMFUL_FLAGS[flag])
        elif flag in NEEDLESS_FLAGS:
            yield finding("flag-needless", flag=flag, effect=NEEDLESS_FLAGS[flag])
        elif flag in DROPPED_FLAGS:
            yield finding("flag-dropped/soon", flag=flag)


def of_refused_flags(flags: Iterable[str]) -> Iterator[Finding]:
    for flag in flags:
        dropped = flag in DROPPED_FLAGS
        effect = "ComfyUI has dropped this flag." if dropped else "It is misspelt, or not in this version of ComfyUI."
        yield finding("flag-dropped", flag=flag, effect=effect)


def of_variables(variables: Mapping[str, str], shell: Shell, family: str | None, windows: bool) -> Iterator[Finding]:
    rules = list(VARIABLES)
    if family in (("Alchemist",) if windows else ("Meteor Lake", "Arrow Lake")):
        effect = "Intel leaves immediate command lists off for this GPU on this system, because of driver limits."
        rules += [(name, ON, True, effect) for name in IMMEDIATE_LISTS]
    for name, values, harmful, effect in rules:
        if name in variables and re.fullmatch(values, variables[name].strip()):
            key = "variable-harmful" if harmful else "variable-needless"
            yield finding(key, shell.assign(name, None), name=name, effect=effect)


def quoted(value: str | None) -> str:
    """Shows stray spaces and quotes, on one line."""
    return "no selector" if value is None else repr(value[:200])


def lasting_fix(launch: Launch, value: str | None, shell: Shell) -> tuple[str, str]:
    """Where the selector was set, and what sets `value` there."""
    if launch.from_flag:
        return "the command that starts ComfyUI", f'{FLAG} "{value or selector.ANY_GPU}"'
    return "the script or settings that set the variable", shell.assign(selector.VARIABLE, value)


def of_selector(launch: Launch, shell: Shell, count: int = selector.PLENTY) -> Iterator[Finding]:
    """`count` is how many GPUs Level Zero lists, where that is known."""
    given, meant = launch.given, selector.repair(launch.given)
    if given is None or (meant == given and selector.works(given, count)):
        return
    where, command = lasting_fix(launch, meant if selector.works(meant, count) else selector.ANY_GPU, shell)
    if selector.works(given, count):
        key = "selector-opencl"
    else:
        key = "selector-invalid/repaired" if selector.works(launch.effective, count) else "selector-invalid"
    yield finding(key, command, given=quoted(given), effective=quoted(meant), reason=_fault(given, count), where=where)


def _fault(value: str, count: int) -> str:
    try:
        targets = selector.parse(value)
    except selector.Invalid as error:
        return f"the runtime rejects it, because {error}"
    if selector.works(value):
        return f"it names no GPU here, where the last is number {count - 1}"
    if any(target.discard and isinstance(target.device, int) for target in targets):
        return "the runtime takes ! before one Level Zero GPU to mean all of them"
    if selector.works(value.lower().replace(" ", "")):
        return "the runtime minds spaces and capitals there"
    return "it leaves no Level Zero GPU, and torch uses no others"
