"""Times whole jobs through the real server, first call included, on sizes that the planner was not tuned to.

python benchmarks/vae_server.py [--cpu]
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import safetensors.torch
import torch

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("scripts", "tests")]
import workbench  # noqa: E402
from comfy_server import Server  # noqa: E402

MiB = 2**20
_variations = itertools.count(1)


class Case(NamedTuple):
    family: str
    width: int
    height: int
    count: int = 1  # pictures or frames
    encode: bool = False
    with_stock: bool = True

    @property
    def name(self) -> str:
        return f"{'encode ' * self.encode}{self.family} {self.width}x{self.height}" + f"x{self.count}" * (
            self.count > 1
        )


CASES = (
    Case("sd", 72, 40),
    Case("sd", 1000, 1496),
    Case("sd", 6144, 512),
    Case("sd", 640, 448, 32),
    Case("sd", 7680, 4320, with_stock=False),
    Case("sd", 1496, 1000, encode=True),
    Case("wan21", 424, 744, 33),
    Case("wan21", 424, 240, 801),
    Case("wan21", 424, 744, 33, encode=True),
)
CPU_CASES = (Case("sd", 72, 40), Case("sd", 72, 40, encode=True), Case("wan21", 72, 40, 5))


def prompt(server: Server, case: Case, way: str) -> dict[str, Any]:
    """`way` is "stock", "node" or "vae". Each prompt differs from the last, so that no result comes from the cache."""
    step = "Encode" if case.encode else "Decode"
    graph: dict[str, tuple[str, dict[str, Any]]] = {"vae": ("VAELoader", {"vae_name": f"{case.family}.safetensors"})}
    if case.encode:
        size = {"width": case.width, "height": case.height, "batch_size": case.count}
        graph["given"] = ("EmptyImage", {**size, "color": next(_variations)})
    else:
        graph["file"] = ("LoadLatent", {"latent": _latent_file(server, case)})
        graph["given"] = ("LatentMultiply", {"samples": ["file", 0], "multiplier": 1 + next(_variations) / 1000})
    if way == "vae":
        graph["safe"] = ("XPUSafeVAE", {"vae": ["vae", 0]})
    given = {"pixels" if case.encode else "samples": ["given", 0], "vae": ["safe" if way == "vae" else "vae", 0]}
    graph["work"] = (f"XPUSafeVAE{step}" if way == "node" else f"VAE{step}", given)
    if not case.encode:
        graph["size"] = ("GetImageSize", {"image": ["work", 0]})
    graph["end"] = ("PreviewAny", {"source": ["work" if case.encode else "size", 0]})
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()}


def _latent_file(server: Server, case: Case) -> str:
    path = server.base / "input" / f"{case.name.replace(' ', '-')}.latent"
    if not path.exists():
        front = (case.count, 4) if case.family == "sd" else (1, 16, (case.count + 3) // 4)
        latent = torch.randn(*front, case.height // 8, case.width // 8)
        safetensors.torch.save_file({"latent_tensor": latent, "latent_format_version_0": torch.empty(0)}, path)
    return path.name


def seconds(server: Server, case: Case, way: str) -> float:
    entry = server.run(prompt(server, case, way))
    stamps = {event: details["timestamp"] for event, details in entry["status"]["messages"]}
    if "execution_success" not in stamps or (way == "node" and "Planned" not in json.dumps(entry["outputs"])):
        raise RuntimeError(f"{case.name}: {entry['status']} {entry['outputs']}")
    return float(stamps["execution_success"] - stamps["execution_start"]) / 1000


def cancel(server: Server, case: Case, after: float) -> float:
    """Seconds from Cancel until the job has ended."""
    job = server.submit(prompt(server, case, "node"))
    time.sleep(after)
    start = time.perf_counter()
    server.request("/interrupt", {})
    server.wait(job)
    return time.perf_counter() - start


def memory(server: Server) -> str:
    device = server.request("/system_stats")["devices"][0]
    held = device["torch_vram_total"] - device["torch_vram_free"]
    resident = psutil.Process(server.process.pid).memory_info().rss
    return f"{resident / MiB:,.0f} MiB of RAM, {held / MiB:,.0f} MiB on the device"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="a few tiny cases")
    options, flags = parser.parse_known_args()
    workbench.import_pack(cpu=True)
    from support import vaes

    cases = CPU_CASES if options.cpu else CASES
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), flags=["--cache-classic", *flags, *["--cpu"] * options.cpu])
        for family in ("sd", "wan21"):
            weights = getattr(vaes, family)(full=True, dtype=torch.bfloat16).get_sd()
            safetensors.torch.save_file(weights, server.base / f"models/vae/{family}.safetensors")
        with server:
            print(server.request("/system_stats")["devices"][0]["name"], "\n")
            print(
                "| Case | ComfyUI: first, again | XPU Safe node: first, again | Through XPU Safe VAE |\n"
                + "|---" * 4
                + "|"
            )
            for case in cases:
                stock, node = (
                    ", ".join(f"{seconds(server, case, way):.3f} s" for _ in range(2)) if way else "-"
                    for way in ("stock" * case.with_stock, "node")
                )
                print(f"| {case.name} | {stock} | {node} | {seconds(server, case, 'vae'):.3f} s |", flush=True)
            print(f"\nCancel ends {cases[-2].name} after {cancel(server, cases[-2], 0.7):.2f} s.")
            for number in range(6 if options.cpu else 120):
                case = Case(
                    "wan21" if number % 4 else "sd", 64 + 40 * (number % 7), 64 + 24 * (number % 5), 1 + number % 9
                )
                cancel(server, case, 0.02) if number % 7 == 3 else seconds(server, case, "node")
                if number % 20 == 19:
                    seconds(server, cases[0], "node")  # the same result is cached each time
                    print(f"After {number + 1} mixed decodes: {memory(server)}.", flush=True)


if __name__ == "__main__":
    main()
