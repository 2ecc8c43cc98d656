"""Runs the real ComfyUI server on loopback, with the pack in `custom_nodes`."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import workbench

NOT_SHIPPED = shutil.ignore_patterns(".*", "__pycache__", "node_modules", "tests", "demo-output")


class Server:
    """`base` holds its custom_nodes, models, input, output and user folders, and the pack's state."""

    def __init__(
        self,
        base: Path,
        flags: Sequence[str] = ("--cpu",),
        env: Mapping[str, str] | None = None,
        version: str | None = None,
        folder: str | None = "xpu-safe",
    ) -> None:
        self.base, self.flags, self.env, self.version = base, flags, env or {}, version
        for name in ("custom_nodes", "models/vae", "input", "output", "user"):
            (base / name).mkdir(parents=True, exist_ok=True)
        if folder:
            shutil.copytree(workbench.PACK, base / "custom_nodes" / folder, ignore=NOT_SHIPPED, dirs_exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def launch(self) -> None:
        command = [
            *(sys.executable, str(workbench.comfyui(self.version) / "main.py"), "--disable-api-nodes"),
            *("--base-directory", str(self.base), "--port", str(self.port), "--database-url", "sqlite:///:memory:"),
            *self.flags,
        ]
        env = {**os.environ, "XPU_SAFE_HOME": str(self.base / "state"), "PYTHONUNBUFFERED": "1", **self.env}
        with (self.base / "console.log").open("wb") as console:
            self.process = subprocess.Popen(command, cwd=self.base, env=env, stdout=console, stderr=subprocess.STDOUT)

    def start(self, timeout: float = 300) -> Server:
        self.launch()
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("/queue")
                return self
            except OSError:
                time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"ComfyUI did not start:\n{self.console}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Server:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def console(self) -> str:
        return (self.base / "console.log").read_text(encoding="utf-8", errors="replace")

    def request(self, path: str, body: object = None) -> Any:
        """GET, or POST where there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            return json.loads(reply.read() or "null")

    def submit(self, prompt: Mapping[str, Any], **extra: Any) -> str:
        return str(self.request("/prompt", {"prompt": prompt, **extra})["prompt_id"])

    def wait(self, prompt_id: str, timeout: float = 600) -> Any:
        """The job's history entry."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if entry := self.request(f"/history/{prompt_id}").get(prompt_id):
                return entry
            time.sleep(0.02)
        raise TimeoutError(f"The job did not finish:\n{self.console}")

    def run(self, prompt: Mapping[str, Any], **extra: Any) -> Any:
        return self.wait(self.submit(prompt, **extra))
