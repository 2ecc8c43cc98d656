"""Which attention calls are fragile, on which Intel GPUs and versions of torch, and how that is known."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..device import accelerator, gpus, measured
from ..device.gpus import CAPPED_ALLOCATION, Family
from ..kernels.attention import WORKSPACE
from ..versions import numbers

Version = tuple[int, ...]
ANY = ((0, 0), (999, 0))

# Unfused attention holds the scores and their softmax in fp32. Up to here it takes no more room than safe attention.
MANY_SCORES = WORKSPACE // 8


class Call(NamedTuple):
    query: Sequence[int]  # shapes
    key: Sequence[int]
    value: Sequence[int]
    dtype: torch.dtype
    mask: Sequence[int] = ()
    bool_mask: bool = False
    falls_to_math: bool = False  # by torch's own choice of backend

    @property
    def head(self) -> int:
        return self.query[-1]

    @property
    def scores(self) -> int:
        return max(math.prod(self.query[:-2]), math.prod(self.key[:-2])) * self.query[-2] * self.key[-2]


@dataclass(frozen=True)
class Rule:
    id: str
    reason: str
    source: str
    marks: Callable[[Call], bool]
    versions: tuple[Version, Version] = ANY  # of torch: the first and the last
    on: Callable[[Family], bool] | None = None  # which GPUs, if not all
    # Says that there is no fused kernel at all. It holds only where true, or a forced guard would slow every model.
    blanket: bool = False

    def holds(self, version: Version, gpu: Family | None) -> bool:
        """An unknown GPU gets the worst case."""
        on_gpu = self.on is None or (self.on(gpu) if gpu else not self.blanket)
        return on_gpu and self.versions[0] <= version <= self.versions[1]


RULES = (
    Rule(
        "block2d-load",
        "the fused kernel fails to build for this head size",
        "oneDNN 3.8, micro_sdpa.cl and micro_sdpa_configs.cpp: padded heads on a 64-wide tile; fixed by e6a370c0dc",
        lambda call: 256 < call.head < 512,
        versions=((2, 8), (2, 8)),
        on=lambda gpu: not gpu.capped,
    ),
    Rule(
        "fp32-overflow",
        "over 2^30 scores in fp32 crash the GPU",
        "torch-xpu-ops issue 5224",
        lambda call: call.dtype == torch.float32 and call.scores > 2**30,
    ),
    Rule(
        "masked-head-64",
        "this head size with a 4-D mask crashes the GPU",
        "pytorch issue 195319, seen on an Arc 140T",
        lambda call: call.head == 64 and len(call.mask) == 4 and call.query[-2] >= 17 and call.key[-2] >= 129,
        on=lambda gpu: gpu.capped and gpu.supported,
    ),
    Rule(
        "allocation-cap",
        "torch would turn the mask into one tensor larger than this GPU allows",
        "compute-runtime, device_caps.cpp; pytorch, convert_boolean_attn_mask",
        lambda call: call.bool_mask and math.prod(call.mask) * call.dtype.itemsize > CAPPED_ALLOCATION,
        on=lambda gpu: gpu.capped,
    ),
    Rule(
        "math-fallback",
        "torch would build the whole score matrix",
        "pytorch, mkldnn/xpu/Attention.cpp; torch is asked for each large call",
        lambda call: call.falls_to_math and call.scores > MANY_SCORES,
    ),
    Rule(
        "onednn-fallback",
        "oneDNN may build the whole score matrix",
        "oneDNN, sdpa.md: fused only for fp16 and bf16, and equal head sizes of up to 512",
        lambda call: (
            call.scores > MANY_SCORES and (call.dtype.itemsize > 2 or call.head > 512 or call.head != call.value[-1])
        ),
        versions=((2, 7), ANY[1]),
    ),
    Rule(
        "wide-head",
        "this torch builds the whole score matrix for heads over 256",
        "pytorch, mkldnn/xpu/Attention.cpp before pull request 152091",
        lambda call: call.head > 256 and call.scores > MANY_SCORES,
        versions=((2, 7), (2, 7)),
    ),
    Rule(
        "no-fused-kernel",
        "this torch has no fused attention for Intel GPUs",
        "pytorch pull request 147612",
        lambda call: call.scores > MANY_SCORES,
        versions=(ANY[0], (2, 6)),
        blanket=True,
    ),
    Rule(
        "no-xmx",
        "oneDNN may build the whole score matrix on a GPU without matrix engines",
        "oneDNN, sdpa.md: fused only on XMX hardware",
        lambda call: call.scores > MANY_SCORES,
        on=lambda gpu: not gpu.xmx,
        blanket=True,
    ),
)


def select(version: Version, gpu: Family | None, *, intel: bool, worst_case: bool) -> tuple[Rule, ...]:
    return tuple(rule for rule in RULES if (intel and rule.holds(version, gpu)) or (worst_case and not rule.blanket))


def for_device(device: torch.device, *, worst_case: bool) -> tuple[Rule, ...]:
    """The known rules for this GPU and torch, and what the self-test measured on it."""
    version, gpu = numbers(torch.__version__)[:2], gpus.identify(accelerator.properties(device))
    known = select(version, gpu, intel=device.type == "xpu", worst_case=worst_case)
    return (*known, *(_measured(*failed) for failed in measured.load(accelerator.fingerprint(device)).failed_attention))


def _measured(head: int, dtype: str) -> Rule:
    return Rule(
        f"measured-{head}-{dtype}",
        "fused attention failed the self-test at this head size and precision",
        "the self-test on this machine",
        lambda call: call.head == head and str(call.dtype) == f"torch.{dtype}",
    )
