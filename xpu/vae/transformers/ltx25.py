"""LTX-2.5: five stages of neighbourhood attention, the last of which turns noise into pixels.

Frames stream through all blocks. A block keeps only the input frames that it will see again, and makes their keys and
values anew in bands of rows. Where even those frames do not fit, the last stage runs in slabs with margins.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..geometry import Shape, channels_last
from ..weights import Part
from .base import Job, Plan, linear, norm
from .neighbourhood import ROWS, Neighbourhood, Tile, frames_at_once

NAME = "LTX-2.5"
SAMPLE = (2, 2, 2)
OPAQUE = ()
# Taller bands would only take memory, and more slabs only time.
MOST_ROWS, MOST_SLABS = 96, 6

# A frame is (rows, columns, channels). An upsampled one travels as a recipe, which holds only the smaller frame.
Recipe = Callable[[], Tensor]
Frames = Iterator[tuple[Tensor, Recipe | None]]


def matches(vae: Part) -> bool:
    if "decoder.conv_in_x_t" not in vae:
        return False
    return vae.module.decoder.model_output_type == "x0" and len(vae.module.decoder.default_inference_timesteps) == 1


def narrow(model: Any) -> Any:
    twin, real, stages = copy.copy(model), model.decoder, _stages(model)
    head, kernels = stages[0][0].attn.head_dim, [blocks[0].attn.kernel_size for blocks in stages]
    decoder = type(real)(
        in_channels=real.conv_in.in_features,
        patch_size=real.patch_size,
        head_dim=head,
        stage_channels=[head] * len(stages),
        stage_depths=[len(blocks) for blocks in stages],
        stage_kernels=kernels,
        stage5_kernel=kernels[-1],
        upsamples=[(layer.stride, 1) for layer in real.upsamples],
        timestep_scale_multiplier=real.timestep_scale_multiplier,
    )
    twin._modules = {"decoder": decoder, "per_channel_statistics": type(model.per_channel_statistics)()}
    return twin


def _stages(model: Any) -> list[Any]:
    return [*model.decoder.det_stages, model.decoder.diff_blocks]


def _sizes(model: Any, z: Shape) -> list[Shape]:
    """Of each stage. All but the last go on into copies of the last latent frame."""
    decoder = model.decoder
    sizes = [Shape(1, z.frames + decoder.trailing_pad_latent_frames, z.rows, z.columns, decoder.conv_in.out_features)]
    for layer in decoder.upsamples:
        (t, y, x), last = layer.stride, sizes[-1]
        sizes.append(Shape(1, last.frames * t - (t == 2), last.rows * y, last.columns * x, layer.out_channels))
    copies = decoder.trailing_pad_latent_frames * decoder.temporal_upscale
    return [*sizes[:-1], sizes[-1]._replace(frames=sizes[-1].frames - copies)]


def shape(model: Any, z: Shape) -> Shape:
    last, patch = _sizes(model, z)[-1], model.decoder.patch_size
    return Shape(z.batch, last.frames, last.rows * patch, last.columns * patch, model.decoder.out_channels)


def _slabs(model: Any, size: Shape, count: int) -> tuple[Shape, int, list[tuple[int, int]]]:
    """Cuts the last stage's longer side. Gives a slab's size, the axis, and each slab's start and its wrong margin."""
    axis, blocks = int(size.columns >= size.rows), model.decoder.diff_blocks
    length, margin = size[2 + axis], len(blocks) * (blocks[0].attn.kernel_size[1 + axis] // 2)
    width = min(length, math.ceil((length - 2 * margin) / count) + 2 * margin)
    starts = sorted({min(index * max(0, width - 2 * margin), length - width) for index in range(count)})
    return size._replace(**{size._fields[2 + axis]: width}), axis, [(at, margin * (at > 0)) for at in starts]


def plans(model: Any, z: Shape, itemsize: int) -> Iterator[Plan]:
    """A step is the rows in a band, and the number of slabs."""
    stages, (*early, last), noise = _stages(model), _sizes(model, z), shape(model, z).size // z.batch
    kernels = [blocks[0].attn.kernel_size for blocks in stages]
    contexts = early[-1].part((len(stages[-1]) + 2) * frames_at_once(kernels[-1]) // 2, early[-1].rows).size
    for count, rows in itertools.product(range(1, MOST_SLABS + 1), range(ROWS, MOST_ROWS + 1, ROWS)):
        slab, kept, window = _slabs(model, last, count)[0], contexts, 0
        for blocks, kernel, size in zip(stages, kernels, (*early, slab), strict=True):
            frames = len(blocks) * (kernel[0] - 1) + 3 * frames_at_once(kernel)
            kept += min(frames, 4 * size.frames) * size.size // size.frames
            window = max(window, size.part(frames_at_once(kernel) + kernel[0] - 1, rows + kernel[1] - 1).size)
        # The earlier stages are an eighth of the work, and each slab runs them again. Bands overlap by their margins.
        work = count * (slab.size / last.size + 1 / 8) * (1 + kernels[-1][1] / 2 / min(rows, slab.rows))
        peak = max(noise, kept + 12 * window) + 3 * z.size + 2**26
        yield Plan(work, peak * itemsize, max(noise, 4 * window), (rows, count))


def decode(model: Any, latent: Tensor, result: Tensor, step: tuple[int, int], job: Job) -> None:
    """One clip. Its noise is one draw, as in the model's own code, and waits in RAM."""
    decoder, stages, patch = model.decoder, _stages(model), model.decoder.patch_size
    *sizes, last = _sizes(model, Shape(*channels_last(latent).shape))
    slab, axis, slabs = _slabs(model, last, step[1])
    noise = torch.empty(result.movedim(-1, 0).shape, dtype=job.dtype, device="cpu")
    generator = torch.Generator(job.device).manual_seed(0)
    job.transfer.copy(noise, torch.randn(noise.shape, dtype=job.dtype, device=job.device, generator=generator))
    job.transfer.settle()
    z = channels_last(model.per_channel_statistics.un_normalize(latent.to(job.device, job.dtype)))[0]
    time = decoder.timestep_scale_multiplier * decoder.default_inference_timesteps.to(job.device)
    modulation = torch.cat(decoder.shared_adaln(decoder.t_embedder(time, dtype=decoder.conv_in.weight.dtype)))

    def run(blocks: Any, size: Shape, frames: Frames, modulation: Tensor | None = None) -> Frames:
        near = Neighbourhood(blocks[0].attn, size[1:4], step[0], job.device, job.dtype)
        share = 0 if modulation is None else 1 / (len(slabs) * len(blocks) * len(near.steps) * len(near.bands))
        for block in blocks:
            frames = _stream(block, frames, near, modulation, functools.partial(job.advance, share))
        return frames

    def enter(frame: Tensor, context: Recipe, at: int, width: int) -> tuple[Tensor, Recipe]:
        frame = frame.narrow(1 + axis, at * patch, width * patch)
        job.transfer.copy(x := torch.empty(frame.shape, dtype=job.dtype, device=job.device), frame)
        x = x.view(-1, slab.rows, patch, slab.columns, patch).permute(1, 3, 0, 4, 2).flatten(2)
        return linear(decoder.conv_in_x_t, x), lambda: context().narrow(axis, at, width).contiguous()

    for at, margin in slabs:  # a margin is wrong: each slab skips its first, and overwrites the last of the one before
        width, latents = slab[2 + axis], (z[min(t, len(z) - 1)] for t in range(sizes[0].frames))
        recipes: Iterator[Recipe] = (functools.partial(linear, decoder.conv_in, x) for x in latents)
        for blocks, size, layer in zip(stages, sizes, decoder.upsamples, strict=False):
            recipes = _upsample(layer, run(blocks, size, ((make(), None) for make in recipes)), job)
        frames = map(functools.partial(enter, at=at, width=width), noise.unbind(1), recipes)
        targets = result.narrow(1 + axis, (at + margin) * patch, (width - margin) * patch)
        for target, (x, _) in zip(targets, run(stages[-1], slab, frames, modulation.flatten(1).to(z)), strict=False):
            x = linear(decoder.conv_out, norm(decoder.norm_out, x)).narrow(axis, margin, width - margin)
            x = x.unflatten(2, (-1, patch, patch)).permute(0, 4, 1, 3, 2).reshape(target.shape)
            job.deliver(target, job.finish(x.float()))


def _upsample(layer: Any, frames: Frames, job: Job) -> Iterator[Recipe]:
    """Its weights are reordered, so that the shuffle moves whole pixels. Of a doubled first frame, one is dropped."""
    t, y, x = layer.stride
    weights, biases = (
        part.to(job.device, job.dtype).unflatten(0, (-1, t, y * x)).movedim(0, 2).flatten(1, 2).contiguous()
        for part in (layer.proj.weight, layer.proj.bias)
    )

    def make(frame: Tensor, phase: int) -> Tensor:
        pixels = F.linear(frame, weights[phase], biases[phase]).unflatten(2, (y, x, -1))
        return pixels.transpose(1, 2).reshape(frame.shape[0] * y, frame.shape[1] * x, -1)

    recipes = (functools.partial(make, frame, phase) for frame, _ in frames for phase in range(t))
    return itertools.islice(recipes, int(t == 2), None)


def _stream(
    block: Any, frames: Frames, near: Neighbourhood, modulation: Tensor | None, tick: Callable[[], None]
) -> Frames:
    held: dict[int, tuple[Tensor, Recipe | None]] = {}
    if modulation is not None:
        modulation = modulation + block.scale_shift_table.to(modulation)
    read = done = 0
    for step, following in itertools.zip_longest(near.steps, near.steps[1:]):
        for t in range(read, step.keys.stop):
            held[t] = x, context = next(frames)
            if context is not None:
                x += linear(block.context_proj, context())
        made = [(torch.empty_like(x), held[t][1]) for t in range(step.queries.start, step.queries.stop)]
        for band in near.bands:
            y = _block(block, [frame[band.keys] for frame, _ in held.values()], near, band, step, modulation)
            for t in range(len(made)):
                made[t][0][band.queries] = y[:, t]
            del y
            tick()
        del made[: done - step.queries.start]
        read, done = step.keys.stop, step.queries.stop
        held = {t: held[t] for t in range(following.keys.start if following else read, read)}
        while made:
            yield made.pop(0)


def _block(
    block: Any, window: list[Tensor], near: Neighbourhood, band: Tile, step: Tile, modulation: Tensor | None
) -> Tensor:
    """The band's rows of the step's frames, as (rows, frames, columns, channels). Shifts go into the biases."""
    attn, mlp, place = block.attn, block.mlp, (band.inside, step.inside)
    scale1, shift1, _, scale2, shift2 = [None] * 5 if modulation is None else modulation[:5]

    def project(x: Tensor, part: int) -> Tensor:
        return linear(attn.qkv, x, part, 3, shift1).unflatten(-1, (-1, attn.head_dim))

    x = torch.stack(window, 1)
    x, normed = x[place].clone(), norm(block.norm1, x, scale1)
    query = near.rotate_(norm(attn.q_norm, project(normed[place].contiguous(), 0)), place)
    key, value = near.rotate_(norm(attn.k_norm, project(normed, 1))), project(normed, 2)
    del normed
    x += linear(attn.proj, near.attend(query, key, value, band, step).flatten(-2))
    del query, key, value
    normed = norm(block.norm2, x, scale2)
    gated = F.silu(linear(mlp.w_gate, normed, shift=shift2), inplace=True).mul_(linear(mlp.w_up, normed, shift=shift2))
    x.flatten(0, 2).addmm_(gated.flatten(0, 2), mlp.w_down.weight.to(x).T)
    return x
