"""Notes which node is running, so that the start after a hard crash can name it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from ...xpu import events
from ...xpu.rescue import journal
from ..host import server
from . import rescued_files

_last: dict[str, Any] | None = None


@functools.cache
def this_run() -> journal.Run:
    run = journal.Run()
    atexit.register(_mark, None)  # Ctrl+C is no crash
    return run


def _mark(node: dict[str, Any] | None) -> None:
    with contextlib.suppress(OSError, NotImplementedError):
        this_run().mark(node)  # a full disk, or one without locks, fails no job


@contextlib.contextmanager
def noting(node: server.Node, latent: str | None = None) -> Iterator[None]:
    if node.id is None:
        yield
        return
    _mark({"node_id": node.id, "node_type": node.type, "title": node.title, "time": time.time(), "latent": latent})
    try:
        yield
    finally:
        _mark(None)


def recover() -> None:
    global _last
    for node in journal.recover():
        rescued_files.sweep()
        message = f'ComfyUI last stopped abruptly, in node "{node["title"]}" ({node["node_type"]}, #{node["node_id"]}).'
        if node["latent"]:
            message += f" {rescued_files.advice(node['latent'])}"
        _last = {**node, "message": message}
        events.record("crash", message, node_id=node["node_id"], node_type=node["node_type"], latent=node["latent"])


def last() -> dict[str, Any] | None:
    """The node that was running when the previous process died."""
    return _last
