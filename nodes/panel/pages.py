"""Serves the help pages and the example workflows, whatever the pack's folder is called.

ComfyUI publishes web/ under the project's name, while its frontend asks for help under the folder's. And its route for
a pack's examples answers 404 when that folder's name holds a space.
"""

from __future__ import annotations

import re
from pathlib import Path

from aiohttp import web

PACK = Path(__file__).parent.parent.parent


def serve(router: web.UrlDispatcher) -> None:
    _publish(router, "/extensions/{pack}/docs", PACK / "web" / "docs")
    _publish(router, "/api/workflow_templates/{pack}", PACK / "example_workflows")


def _publish(router: web.UrlDispatcher, prefix: str, folder: Path) -> None:
    """The route matches only the names of the files that are there now."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.*")}

    async def send(request: web.Request) -> web.FileResponse:
        return web.FileResponse(files[request.match_info["name"]])

    if files:
        router.add_get(f"{prefix}/{{name:{'|'.join(map(re.escape, files))}}}", send)
