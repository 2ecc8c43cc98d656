"""Hooks in ComfyUI's executor, so that every pack's nodes get what ours get. They go in only with the guard."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ...xpu import events
from ...xpu.guard.patches import Patches
from ...xpu.rescue import graph, latents
from ..compatibility import tolerated
from . import device, jobs, running, safety

MEDIA = {"IMAGE", "AUDIO", "VIDEO"}
NODE_ARGUMENTS = ["prompt_id", "unique_id", "obj", "input_data_all"]

_patches = Patches()
_executor: ContextVar[Any] = ContextVar("xpu_safe_executor", default=None)


def install() -> None:
    execution, server = sys.modules.get("execution"), running.server()
    if execution is None or server is None:
        return
    device.shield()
    _patches.wrap(server, "queue_updated", _mirror_queue)
    call_node = getattr(execution, "get_output_data", None)
    if call_node is None or list(inspect.signature(call_node).parameters)[:4] != NODE_ARGUMENTS:
        events.record("rescue-failed", "This ComfyUI runs nodes in a new way. Only XPU Safe's own keep their latent.")
        return
    _patches.wrap(execution, "get_output_data", _watch_node)
    _patches.wrap(execution.PromptExecutor, "execute", _note_executor)


def remove() -> None:
    _patches.remove()
    device.shields.remove()
    jobs.mirror([])


def decodes(node_type: str | None) -> bool:
    """Whether a latent that goes into such a node is finished work. One that goes into a sampler is not."""
    import nodes

    kind = nodes.NODE_CLASS_MAPPINGS.get(node_type)
    outputs = {str(output) for output in getattr(kind, "RETURN_TYPES", ())}
    return "decode" in str(node_type).lower() or (bool(outputs & MEDIA) and "LATENT" not in outputs)


def _mirror_queue(original: Callable[[], None]) -> None:
    queue = running.server().prompt_queue
    with queue.mutex:
        jobs.mirror(queue.queue)
    original()


def _note_executor(original: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any) -> Any:
    _executor.set(executor)
    return original(executor, *args, **kwargs)


async def _watch_node(
    original: Callable[..., Any],
    prompt_id: str,
    unique_id: str,
    obj: Any,
    input_data_all: dict[str, list[Any]],
    *args: Any,
    **kwargs: Any,
) -> Any:
    node = running.node(unique_id)
    with safety.watching(node, await _parts(node, input_data_all)):
        return await original(prompt_id, unique_id, obj, input_data_all, *args, **kwargs)


async def _parts(node: running.Node, inputs: dict[str, list[Any]]) -> list[safety.Part]:
    """A decode node's latents, then those of the decodes that its result is joined with, such as a video's sound."""
    links = graph.links(node.prompt.get(node.id or "", {}))
    parts = [part for name, values in inputs.items() for part in _latents_in(values, links.get(name))]
    if not parts or not decodes(node.type):
        return []
    with tolerated("rescue-cache", "a rescued video's sound may have to be sampled again"):
        others = [other for other in graph.needed(node.prompt, node.id or "").values() if decodes(other["class_type"])]
        sources = {tuple(link) for other in others for link in graph.links(other).values()}
        for source, slot in sorted(sources - {tuple(link) for link in links.values()}):
            parts += _latents_in(await _cached(source, slot), [source, slot])
    return parts


def _latents_in(values: list[Any], source: list[Any] | None) -> list[safety.Part]:
    return [safety.Part(value, source) for value in values if latents.is_latent(value)]


async def _cached(node_id: str, slot: int) -> list[Any]:
    executor = _executor.get()
    entry = executor and executor.caches.outputs.get(node_id)
    if inspect.isawaitable(entry):  # it is not in ComfyUI 0.16
        entry = await entry
    return entry.outputs[slot] if entry and slot < len(entry.outputs) else []
