"""The report, inside ComfyUI."""

from __future__ import annotations

import sys
import threading

from comfy_api.latest import io, ui

from .share import apply_settings

WATCH_DELAY = 0.5  # seconds: the rest of this part is imported after ComfyUI has loaded the pack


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
        from . import service

        text = service.markdown(service.report())
        return io.NodeOutput(text, ui=ui.PreviewText(text))


NODES: list[type[io.ComfyNode]] = [XPUDiagnostics]


def _watch() -> None:
    from . import service

    service.watch()


def start() -> None:
    """Runs once, when ComfyUI loads the pack."""
    if startup := sys.modules.get("xpu_safe_startup.doctor.startup"):
        startup.started()
    apply_settings()
    timer = threading.Timer(WATCH_DELAY, _watch)
    timer.daemon = True
    timer.start()
