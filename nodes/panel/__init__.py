"""The sidebar's side of the server."""

from __future__ import annotations

from comfy_api.latest import io

NODES: list[type[io.ComfyNode]] = []


def start() -> None:
    """Runs once, when ComfyUI loads the pack."""
    from server import PromptServer

    from . import pages, routes

    if server := getattr(PromptServer, "instance", None):  # a script may load the nodes without a server
        for route in routes.table:
            server.routes.route(route.method, route.path)(route.handler)
        pages.serve(server.app.router)
