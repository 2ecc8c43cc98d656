"""Serves the nodes' help pages under any folder name.

ComfyUI publishes web/ under the project's name, but its frontend asks for help under the name of the pack's folder.
"""

from __future__ import annotations

import re
from pathlib import Path

from aiohttp import web

PACK = Path(__file__).parent.parent.parent


def serve(app: web.Application) -> None:
    folder = PACK / "web" / "docs"
    pages = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.md")}

    async def page(request: web.Request) -> web.FileResponse:
        return web.FileResponse(pages[request.match_info["page"]])

    app.router.add_get(f"/extensions/{{pack}}/docs/{{page:{'|'.join(map(re.escape, pages))}}}", page)
