"""Keeps a decode's latent on disk for as long as the decode runs, and for good if it fails."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_management
import torch
from comfy.cli_args import args
from torch.utils.weak import WeakIdKeyDictionary

from ...xpu import events
from ...xpu.rescue import copies, graph, latents
from . import crash, device, running, shelf


class Part(NamedTuple):
    latent: latents.Latent
    source: list[Any] | None  # the link that it came by


_watched: ContextVar[bool] = ContextVar("xpu_safe_watched", default=False)
_rescued = WeakIdKeyDictionary()  # the file of each latent that has failed, so that trying again adds no other


@contextlib.contextmanager
def keeping(samples: latents.Latent) -> Iterator[None]:
    """Goes round a decode node's work. An error passes through, and then says where the latent is."""
    if _watched.get():
        yield
        return
    node = running.node()
    source = graph.links(node.prompt.get(node.id or "", {})).get("samples")
    with watching(node, [Part(samples, source)] if latents.is_latent(samples) else []):
        yield


@contextlib.contextmanager
def watching(node: running.Node, parts: Sequence[Part]) -> Iterator[None]:
    """Goes round any node; `parts` are the latents to keep, if it decodes."""
    kept = _Kept(node, parts)
    token = _watched.set(bool(parts))
    try:
        with crash.noting(node, kept.name):
            yield
    except comfy.model_management.InterruptProcessingException:
        raise
    except Exception as error:
        advice = [kept.rescue()]
        if device.LOST not in str(error) and device.is_dead(error):
            advice.append(device.mourn())
        if any(advice):
            _extend(error, "\n\n".join(filter(None, advice)))
        raise
    finally:
        _watched.reset(token)
        kept.release()


def _extend(error: Exception, advice: str) -> None:
    """The error keeps its type where it can: ComfyUI frees memory after one that means out of memory."""
    message = f"{error}\n\n{advice}"
    given, error.args = error.args, (message,)
    if str(error) != message:
        error.args = given
        raise RuntimeError(f"{type(error).__name__}: {message}") from error


class _Kept:
    def __init__(self, node: running.Node, parts: Sequence[Part]) -> None:
        self.node, self.parts = node, parts
        self.name: str | None = None
        self.copy: Path | None = None  # while it is only a safety copy
        self.problem = ""
        if parts:
            self.name = self._loaded_from()
            if self.name is None:
                self._write()

    def _loaded_from(self) -> str | None:
        source = self.parts[0].source
        origin = self.node.prompt.get(source[0], {}) if source else {}
        name = origin["inputs"]["latent"] if origin.get("class_type") == shelf.LOADER else None
        return name if isinstance(name, str) and (shelf.folder() / name).exists() else None

    def _write(self) -> None:
        node = self.node
        copy = copies.reserve(shelf.folder())
        sources = [part.source for part in self.parts]
        record = {"time": time.time(), "node_id": node.id, "node_type": node.type, "sources": sources}
        graphs = {} if args.disable_metadata else {"prompt": node.prompt, "workflow": node.workflow}
        try:
            metadata = {key: json.dumps(value) for key, value in graphs.items() if value}
            latents.save(copy, [part.latent for part in self.parts], record, metadata)
        except Exception as error:  # a full disk, or anything else, must never fail a good decode
            copies.remove(copy)
            self.problem = str(error)
            events.record("rescue-failed", "A safety copy of the latent could not be written. Is the disk full?")
            return
        copies.flush_soon(copy)
        self.copy, self.name = copy, copy.name

    def rescue(self) -> str:
        """The decode has failed. Returns what the user must know."""
        if self.name is None:
            return self.problem and (
                f"The latent could not be saved ({self.problem}). Free some disk space and run the workflow again "
                "before you restart: ComfyUI usually still has the latent, and will not sample again."
            )
        samples = self.parts[0].latent["samples"]
        if self.copy:
            copies.keep(self.copy)
            self.copy = None
            if earlier := _rescued.get(samples):
                copies.remove(shelf.folder() / earlier)
            _rescued[samples] = self.name
        message = shelf.advice(self.name)
        if _is_spoilt(samples):
            message = f"The latent is saved as {self.name}, but it holds NaN or Inf: only sampling again will help."
        events.record("rescue", message, latent=self.name, node_type=self.node.type)
        return message

    def release(self) -> None:
        if self.copy:
            copies.remove(self.copy)


def _is_spoilt(samples: Any) -> bool:
    """No item of the batch is finite."""
    tensor = samples.unbind()[0] if samples.is_nested else samples
    with contextlib.suppress(RuntimeError):  # the device is dead
        return tensor.ndim > 1 and tensor.numel() > 0 and not torch.isfinite(tensor).flatten(1).all(1).any()
    return False
