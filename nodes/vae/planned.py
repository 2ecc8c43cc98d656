"""The planned path: ComfyUI's VAE and tensors, through the engine."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...xpu import events
from ...xpu.device import accelerator, errors
from ...xpu.vae import check
from ...xpu.vae.geometry import Shape, channels_last
from ...xpu.vae.network import Network
from ...xpu.vae.plan import Plan, Resources, least_budget, plan
from ...xpu.vae.recognise import Description, Unplanned
from ...xpu.vae.run import Job, run
from ...xpu.vae.weights import Weights
from . import host, memory
from .memory import Allowance, TooLarge, megabytes
from .task import Result, Task

# A plan that leaves the other models loaded may be this much slower: loading them again costs more.
WORTH_STAYING = 1.3
# Under --gpu-only, the output may take this share of the budget.
OUTPUT_SHARE = 0.5


def attempt(task: Task, description: Description) -> Result:
    vae, network, decoding = task.vae, description.network, task.direction == "decode"
    source = channels_last(task.given) if decoding else _pixels(vae, task.given)
    x = Shape(*source.shape)
    y, dtype = network.shape(x), host.output_dtype(vae)
    if y.frames == 1:  # frames too few to make a second latent frame have no effect
        source, x = source[:, :1], x._replace(frames=1)
    _prove(task, description, x, y)
    output = y.size * dtype.itemsize
    memory.require_ram(output, f"The result, {y.batch * y.frames:,} frames of {y.columns}x{y.rows},")

    chosen, stays = _load_and_plan(task, network, x, output, task.limits.admits(y.size, dtype.itemsize))

    def watch(done: float) -> None:
        task.show(done)
        task.gauge.trim()

    task.gauge.start(task.needed)
    place = vae.output_device if stays else "cpu"
    job = Job(Weights(host.source(vae), vae.device, task.dtype), watch=watch)
    if decoding:
        result = torch.empty(y, dtype=dtype, device=place)
        job.finish = lambda block: vae.process_output(block.movedim(-1, 1)).movedim(1, -1)
        finite = run(chosen, job, source, result)
        return Result(result if vae.latent_dim == 3 else result[:, 0], finite)
    latent = torch.empty(y.batch, y.channels, *y[1:4], dtype=dtype, device=place)
    job.begin = vae.process_input
    finite = run(chosen, job, source, channels_last(latent))
    return Result(latent if vae.latent_dim == 3 else latent[:, :, 0], finite)


def _pixels(vae: Any, pixels: Tensor) -> Tensor:
    """A video VAE takes a batch of pictures as one clip."""
    pixels = vae.vae_encode_crop_pixels(pixels)
    return pixels if pixels.ndim == 5 else pixels.unsqueeze(0 if vae.latent_dim == 3 and not vae.not_video else 1)


def _load_and_plan(task: Task, network: Network, x: Shape, output: int, output_admitted: bool) -> tuple[Plan, bool]:
    """Loads the weights with room for the plan. Also tells whether the output stays on the device."""
    vae = task.vae

    def fit(extra: int) -> tuple[Plan | None, Allowance, int]:
        allowed = memory.allowance(vae, task.budget, output, extra)
        stays = vae.output_device.type != "cpu" and output_admitted and output <= OUTPUT_SHARE * allowed.budget
        for kept in (output, 0) if stays else (0,):
            if found := plan(network, x, _room(task, allowed.budget - kept, allowed.host)):
                break
        return found, allowed, kept

    missing, others = host.missing_weights(vae), host.other_models(vae)
    chosen, allowed, kept = fit(-missing)
    if others:
        roomier = fit(others - missing)
        if roomier[0] and (not chosen or chosen.seconds > WORTH_STAYING * roomier[0].seconds):
            chosen, allowed, kept = roomier
    host.load(vae, _request(task, chosen, kept, crowded=others > 0))
    if others or missing:
        chosen, allowed, kept = fit(0)
    if chosen is None:
        if allowed.budget != task.budget:
            host.free_device(vae)
        host.free_host(2 * output + accelerator.free_host_memory())
        chosen, allowed, kept = fit(0)
    if chosen is None:
        raise _refusal(task, network, x, allowed)
    task.allowed, task.needed = allowed.budget, int(chosen.peak / memory.PLANNED) + kept
    return chosen, kept > 0


def _room(task: Task, budget: int, ram: int) -> Resources:
    return Resources(int(budget * memory.PLANNED), ram, task.dtype.itemsize, task.limits)


def _request(task: Task, chosen: Plan | None, kept: int, *, crowded: bool) -> int:
    """The plan's need, plus what other programs hold where ComfyUI counts that as free."""
    device = task.vae.device
    unseen = max(0, host.counted_free(device) - accelerator.free_memory(device)) if crowded else 0
    return unseen + math.ceil((chosen.peak / memory.PLANNED + kept) / memory.HEADROOM) if chosen else 0


def _refusal(task: Task, network: Network, x: Shape, allowed: Allowance) -> TooLarge:
    job = f"This {task.direction} ({x.columns}x{x.rows}{f'x{x.frames}' if x.frames > 1 else ''} going in)"
    least = least_budget(network, x, _room(task, allowed.budget, allowed.host))
    if least is None:
        return TooLarge(
            f"{job} fits no budget: it needs more than the {megabytes(allowed.host)} of RAM that is free, "
            "or one tensor of over 4 GB on the device. Use a smaller size or fewer frames."
        )
    needs = f"{job} needs about {megabytes(least / memory.PLANNED)} of device memory"
    if task.budget == allowed.budget:
        return TooLarge(f"{needs}, and its budget is {megabytes(allowed.budget)}. Raise memory_budget_mb, or set 0.")
    return TooLarge(f"{needs}, and {megabytes(allowed.budget)} is free. Close other programs, or use a smaller size.")


def _prove(task: Task, description: Description, x: Shape, y: Shape) -> None:
    vae = task.vae
    model, grow = vae.first_stage_model, max(1, x.rows // y.rows)
    frames = 1 if x.frames == 1 else 3 if task.direction == "decode" else 9
    tiny = Shape(1, frames, 4 * grow, 3 * grow, x.channels)

    def find_fault() -> str:
        fault = check.structure_fault(model, description, tiny, host.prepare_twin)
        fault = fault or check.kernel_fault(model, description, tiny, vae.device, task.dtype)
        outcome = f"failed: {fault}" if fault else "passed"
        events.record("vae-check", f"The first-use check of the {description.family.NAME} {task.direction} {outcome}.")
        return fault

    try:
        fault = check.verdict((description.identity, vae.device, task.dtype, task.limits, frames), find_fault)
    except Exception as error:
        if errors.is_from_device(error) or host.is_cancel(error):
            raise
        raise Unplanned(f"its first-use check could not run ({type(error).__name__}: {error})") from error
    if fault:
        raise Unplanned(f"it failed its first-use check: {fault}")
