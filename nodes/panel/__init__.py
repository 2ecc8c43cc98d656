"""The report and the sidebar's side of the server."""

from __future__ import annotations

import sys
import threading

from comfy_api.latest import io, ui

from ..host import contract, patches, server
from . import routes

WATCH_DELAY = 0.5  # seconds: the doctor is imported after ComfyUI has loaded the pack


class XPUDiagnostics(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="XPUDiagnostics",
            display_name="XPU Diagnostics",
            category="XPU Safe",
            description="Checks the Intel GPU, its driver and torch, and explains the last failed job.",
            search_aliases=["intel arc doctor", "xpu report", "gpu info", "level zero", "troubleshoot"],
            outputs=[io.String.Output("report", tooltip="Markdown for a bug report, without private details.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls) -> float:
        return float("nan")  # never cached

    @classmethod
    def execute(cls) -> io.NodeOutput:
        from . import doctor

        text = doctor.markdown()
        return io.NodeOutput(text, ui=ui.PreviewText(text))


NODES: list[type[io.ComfyNode]] = [XPUDiagnostics]


def start() -> None:
    """Runs once, when ComfyUI loads the pack."""
    if startup := sys.modules.get("xpu_safe_startup.doctor.startup"):
        startup.started()
    if instance := server.instance():  # a script may load the nodes without a server
        routes.serve(instance)
        contract.check("panel")
        timer = threading.Timer(WATCH_DELAY, lambda: patches.function("panel.doctor:watch")())
        timer.daemon = True
        timer.start()
