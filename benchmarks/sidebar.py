"""What the pack adds to ComfyUI's start, and how quickly the panel and its routes answer. Uses a simulated B580.

python benchmarks/sidebar.py
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

PACK = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(PACK / "scripts"), str(PACK / "tests")]
import rig  # noqa: E402
from comfy_server import Server  # noqa: E402

from support import browser  # noqa: E402

RUNS = 5
# A sitecustomize that times the two places where ComfyUI runs the pack's code at start.
STOPWATCH = """
import importlib.machinery, time
load = importlib.machinery.SourceFileLoader.exec_module
def exec_module(loader, module):
    began = time.perf_counter()
    load(loader, module)
    if loader.path.endswith("prestartup_script.py"):
        print("STOPWATCH", time.perf_counter() - began)
    if module.__name__ == "nodes":
        load_pack = module.load_custom_node
        async def timed(path, *args, **kwargs):
            began = time.perf_counter()
            loaded = await load_pack(path, *args, **kwargs)
            if path.endswith("xpu-safe"):
                print("STOPWATCH", time.perf_counter() - began)
            return loaded
        module.load_custom_node = timed
importlib.machinery.SourceFileLoader.exec_module = exec_module
"""
# From the click on the tab to the frame after the one that holds the verdict.
OPEN = """async (tab) => {
    const frame = () => new Promise(requestAnimationFrame), began = performance.now();
    tab.click();
    do await frame(); while (!document.querySelector('[data-verdict="ready"]'));
    await frame();
    return (performance.now() - began) / 1000;
}"""


def show(name: str, seconds: list[float]) -> None:
    print(f"{name:58} median {1000 * statistics.median(seconds):5.0f} ms, worst {1000 * max(seconds):5.0f} ms")


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def start(base: Path) -> None:
    env = {"PYTHONPATH": str(base), "XPU_SAFE_GUARD": "on", "PYTHONDONTWRITEBYTECODE": ""}
    server = Server(base, ("--cpu", "--quick-test-for-ci"), env)
    (base / "sitecustomize.py").write_text(STOPWATCH)
    seconds = []
    for _ in range(1 + RUNS):
        server.launch()
        server.process.wait()
        before_torch, after = (float(part.split()[0]) for part in server.console.split("STOPWATCH")[1:])
        seconds.append(before_torch + after)
    show("added to the first start, which compiles the pack", seconds[:1])
    show("added to later starts", seconds[1:])


def panel(ui: browser.Frontend, when: str) -> None:
    seconds = []
    for _ in range(RUNS):
        ui.close()
        ui.page.wait_for_timeout(500)
        seconds.append(ui.tab.evaluate(OPEN))
    show(f"panel shows, {when}", seconds)
    for route in ("/xpu_safe/state", "/xpu_safe/report"):
        show(f"GET {route}, {when}", [timed(lambda route=route: ui.server.request(route)) for _ in range(20)])


def long_log(server: Server) -> None:
    log = (
        b"Requested to load AutoencoderKL\nPrompt executed in 1.00 seconds\n" * 160_000 + b"UR_RESULT_ERROR_DEVICE_LOST"
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def explain() -> None:
        show("explain a 10 MB log", [timed(lambda: json.load(opener.open(f"{server.url}/xpu_safe/explain", log)))])

    reader, waits = threading.Thread(target=explain), []
    reader.start()
    while reader.is_alive():
        waits.append(timed(lambda: server.request("/queue")))
    show("ComfyUI's own GET /queue meanwhile", waits)


def main(folder: Path) -> None:
    start(folder / "start")
    server = browser.server_with_props(folder / "panel", (), rig.environment("b580", xpu_torch=True))
    with server, browser.frontend(server) as ui:
        server.request("/xpu_safe/report")
        panel(ui, "idle")
        long_log(server)
        latent = {"class_type": "EmptyLatentImage", "inputs": {"width": 1024, "height": 1024, "batch_size": 64}}
        decode = {**browser.ROUND_TRIP["4"], "class_type": "XPUSafeVAEDecode"}
        server.submit({**browser.ROUND_TRIP, "3": latent, "4": decode})
        while server.request("/xpu_safe/state")["budget_mb"] is None:
            time.sleep(0.1)
        panel(ui, "during a decode on the CPU")
        assert server.request("/xpu_safe/state")["busy"], "The decode ended too soon."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
