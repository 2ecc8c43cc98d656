"""What the safety copy adds to a decode that succeeds: `python benchmarks/rescue.py [--folder FOLDER]`."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))
import workbench

LATENTS = {
    "SD 1024x1024": (1, 4, 128, 128),
    "Flux 1024x1024": (1, 16, 128, 128),
    "Flux 3840x2160": (1, 16, 270, 480),
    "Wan 2.1 1280x720x81": (1, 16, 21, 90, 160),
}
NODES = 40
ROUNDS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; by default, the one for temporary files")
    options = parser.parse_args()
    workbench.import_pack(cpu=True)
    import folder_paths
    import torch

    from xpu_safe.nodes.host import server
    from xpu_safe.nodes.rescue import safety_copy

    prompt = {
        str(key): {"class_type": "Node", "inputs": {"text": "words " * 20, "before": [str(key - 1), 0], "seed": key}}
        for key in range(NODES)
    }
    slot = {"name": "samples", "type": "LATENT", "link": 7}
    drawn = {"pos": [1234.5, 678.25], "size": [315, 262], "inputs": [slot] * 5, "outputs": [slot] * 2}
    node = server.Node("1", "VAEDecode", "Decode", prompt, {"nodes": [{**drawn, **one} for one in prompt.values()]})
    with tempfile.TemporaryDirectory(dir=options.folder, ignore_cleanup_errors=True) as folder:
        os.environ["XPU_SAFE_HOME"] = folder
        folder_paths.set_input_directory(folder)
        for name, shape in {"any other node": None, **LATENTS}.items():
            parts = [safety_copy.Part({"samples": torch.randn(shape)}, ["0", 0])] if shape else []
            times = []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                with safety_copy.watching(node, parts):
                    pass
                times.append(time.perf_counter() - start)
                time.sleep(0.005)
            print(f"{name:22}{1000 * statistics.median(times):6.2f} ms")


if __name__ == "__main__":
    main()
