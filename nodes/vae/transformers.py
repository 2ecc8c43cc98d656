"""The planned path of the decoders that are transformers."""

from __future__ import annotations

import functools
import math

import torch

from ...xpu.device import accelerator
from ...xpu.vae import transformers
from ...xpu.vae.geometry import Shape, channels_last
from ...xpu.vae.transformers.base import Job, Plan
from ..host import memory, vaes
from .planned import HEADROOM, WORTH_STAYING, allowance, require_proof
from .task import Declined, Result, Task, megabytes


def takes(task: Task) -> bool:
    return task.direction == "decode" and transformers.family_of(task.vae.first_stage_model) is not None


def run(task: Task) -> Result:
    vae, model = task.vae, task.vae.first_stage_model
    family, z, dtype = transformers.family_of(model), Shape(*channels_last(task.given).shape), vaes.output_dtype(vae)
    task.family = family.NAME
    if task.dtype != vae.vae_dtype:  # some of its own layers run, and they take no other
        raise Declined(f"it has to run in {task.precision}")
    new_job = functools.partial(Job, vae.device, task.dtype, vae.process_output, task.show)
    identity = transformers.identity(family, model)
    require_proof(task, identity, lambda: transformers.fault(family, model, z.channels, new_job(), vaes.prepare_twin))
    y = family.shape(model, z)
    plans = [
        x for x in family.plans(model, z, task.dtype.itemsize) if task.limits.admits(x.largest, task.dtype.itemsize)
    ]
    if not plans:
        raise Declined("the planned path would need a tensor of over 4 GB")
    chosen, result = _load_and_plan(task, plans, y.size * dtype.itemsize), torch.empty(y, dtype=dtype, device="cpu")
    return Result(result, transformers.run(family, model, task.given, result, chosen.step, new_job()))


def _load_and_plan(task: Task, plans: list[Plan], output: int) -> Plan:
    """Other models stay unless that is much slower. Where the weights do not fit either, ComfyUI loads a part."""
    vae, least = task.vae, min(plan.peak for plan in plans)

    def fit(extra: int) -> Plan | None:
        budget = allowance(vae.device, task.limit, output, extra).budget
        return min((plan for plan in plans if plan.peak <= budget), default=None)

    if task.budget and task.budget < least:
        raise task.over_budget(least)
    missing, others = memory.missing_weights(vae), memory.other_models(vae)
    staying, chosen = fit(-missing), fit(others - missing) or fit(others)
    if staying and chosen and staying.work <= WORTH_STAYING * chosen.work:
        chosen = staying
    memory.load(vae, math.ceil(chosen.peak / HEADROOM) if chosen else 0)
    if chosen and not fit(0):
        memory.unload(vae, others=True)
    chosen, budget = fit(0), allowance(vae.device, task.limit, output).budget
    if chosen is None:
        raise Declined(f"no plan fits the {megabytes(budget)} of GPU memory that it may use")
    if backend := accelerator.backend(vae.device):
        backend.empty_cache()  # the budget counts the cache as free, and its blocks may be of no use
    task.begin(budget, chosen.peak)
    return chosen
