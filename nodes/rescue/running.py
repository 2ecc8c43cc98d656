"""The job and the node that ComfyUI is running now."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

from ...xpu.rescue.graph import Prompt
from ..compatibility import tolerated

QueueItem = tuple[Any, ...]  # number, prompt id, prompt, extra data, outputs to run, credentials


def server() -> Any:
    """ComfyUI's PromptServer; None where a script uses the nodes without one."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def job() -> QueueItem | None:
    found = server()
    return next(iter(list(found.prompt_queue.currently_running.values())), None) if found else None


@dataclass(frozen=True)
class Node:
    id: str | None = None
    type: str | None = None
    title: str | None = None
    prompt: Prompt = field(default_factory=dict)
    workflow: Any = None


def node(node_id: str | None = None) -> Node:
    """That node of the running job, or else the one whose code is calling."""
    with tolerated("rescue-node", "latents are kept without their workflow"):
        return _node(node_id)
    return Node()


def _node(node_id: str | None) -> Node:
    from comfy_execution.progress import get_progress_state
    from comfy_execution.utils import get_executing_context

    if node_id is None and (context := get_executing_context()):
        node_id = context.node_id
    item, expanded = job(), get_progress_state().dynprompt
    if node_id is None or item is None or not expanded.has_node(node_id):
        return Node()
    found = expanded.get_node(node_id)
    title = (found.get("_meta") or {}).get("title") or found["class_type"]
    extra = item[3].get("extra_pnginfo")
    return Node(
        node_id, found["class_type"], title, item[2], extra.get("workflow") if isinstance(extra, dict) else None
    )
