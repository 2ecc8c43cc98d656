"""The rescued latents. They lie in ComfyUI's input folder, where its own Load Latent looks too."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from ...xpu.rescue import copies, graph, latents
from ..host import server

LOADER = "XPULoadRescuedLatent"
# A decode node that would fail the same way again, the one that takes its place, and the inputs that carry over.
SAFER = {
    "VAEDecode": ("XPUSafeVAEDecode", ("samples", "vae")),
    "VAEDecodeTiled": ("XPUSafeVAEDecode", ("samples", "vae")),
    "WanVideoDecode": ("XPUSafeWanVideoDecode", ("samples", "vae", "normalization")),
}


def folder() -> Path:
    return server.input_directory()


def advice(name: str) -> str:
    return (
        f"Your work is safe: the sampled latent is saved as {name} in ComfyUI's input folder. To finish it without "
        "sampling again, also after a restart, pick it under 'Rescued work' in the XPU sidebar, or connect "
        "the node 'XPU Load Rescued Latent' to a decode node."
    )


def names() -> list[str]:
    """Newest first. Any latent file counts, since users rename them."""
    found = [path for path in folder().glob("*.latent") if path not in copies.in_use]
    return [path.name for path in sorted(found, key=lambda path: (path.match(copies.PATTERN), path), reverse=True)]


def path_of(name: str) -> Path:
    if name not in names():
        raise LookupError(f"There is no rescued latent named {name!r} in ComfyUI's input folder.")
    return folder() / name


def entries() -> list[dict[str, Any]]:
    found = []
    for name in names():
        with contextlib.suppress(OSError, latents.Unreadable):
            record, metadata = latents.describe(folder() / name)
            size = (folder() / name).stat().st_size
            facts = {key: record[key] for key in ("time", "shape", "node_type")}
            found.append({"name": name, "size": size, "has_workflow": "prompt" in metadata, **facts})
    return sorted(found, key=lambda entry: -entry["time"])


def _described(name: str) -> tuple[dict[str, Any], dict[str, str]]:
    try:
        return latents.describe(path_of(name))
    except latents.Unreadable as error:
        raise LookupError(str(error)) from error


def discard(name: str) -> None:
    _described(name)  # only our own files
    (folder() / name).unlink()


def sweep() -> None:
    """Removes what a process that died while writing left behind."""
    for scratch in folder().glob(f".{copies.PATTERN}.*.part"):
        with contextlib.suppress(OSError):
            scratch.unlink()


def finishing(name: str) -> graph.Prompt:
    """The user's own graph from the failed decode on, fed from the file; a plain decode where that is unknown."""
    record, metadata = _described(name)
    prompt, decode, sources = json.loads(metadata.get("prompt", "{}")), record["node_id"], record["sources"]
    if decode not in prompt or not any(sources):
        prompt, decode, sources = _plain_decode(), "decode", [["latent", 0]]
    if safer := SAFER.get(prompt[decode]["class_type"]):
        inputs = {key: value for key, value in prompt[decode]["inputs"].items() if key in safer[1]}
        prompt[decode] = {"class_type": safer[0], "inputs": inputs}
    loaders = defaultdict(list)
    for part, source in enumerate(sources):
        if source:
            loaders[tuple(source)].append({"class_type": LOADER, "inputs": {"latent": name, "part": part}})
    # A link may have carried a list of latents. Each gets its own chain of nodes; a shorter list repeats its last.
    chains = [
        graph.fed(prompt, {link: found[min(index, len(found) - 1)] for link, found in loaders.items()})
        for index in range(max(map(len, loaders.values())))
    ]
    return graph.joined([graph.needed(chain, decode) for chain in chains])


def _plain_decode() -> graph.Prompt:
    vae_name = next(iter(server.vae_names()), "")
    return {
        "vae": {"class_type": "VAELoader", "inputs": {"vae_name": vae_name}, "_meta": {"title": "Choose the VAE"}},
        "decode": {"class_type": "XPUSafeVAEDecode", "inputs": {"samples": ["latent", 0], "vae": ["vae", 0]}},
        "save": {"class_type": "SaveImage", "inputs": {"images": ["decode", 0], "filename_prefix": "rescued"}},
    }
