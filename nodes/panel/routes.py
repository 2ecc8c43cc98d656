"""The routes under /xpu_safe. Only POST changes anything, and whatever may wait runs off the server's loop.

The other parts are imported at first use, so that the sidebar still opens when one of them has failed.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from . import state

Handler = Callable[[web.Request], Awaitable[Any]]

log = logging.getLogger(__name__)

table: list[web.RouteDef] = []
# A first report waits seconds for its probes. It gets threads of its own, for ComfyUI serves files from the loop's.
_threads = ThreadPoolExecutor(4, "xpu-safe-panel")


def route(method: str, path: str) -> Callable[[Handler], None]:
    """The handler returns JSON or text. An error becomes {"error": sentence}."""

    def register(handler: Handler) -> None:
        @functools.wraps(handler)
        async def respond(request: web.Request) -> web.Response:
            try:
                result = await handler(request)
            except web.HTTPException as refusal:
                return web.json_response({"error": refusal.text}, status=refusal.status)
            except Exception as error:
                log.exception("XPU Safe: %s failed", path)
                return web.json_response({"error": f"{type(error).__name__}: {error}"}, status=500)
            headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
            if isinstance(result, str):
                return web.Response(text=result, headers=headers)
            return web.json_response(result or {}, headers=headers)

        table.append(web.route(method, f"/xpu_safe/{path}", respond))

    return register


async def part(name: str) -> Any:
    return await asyncio.to_thread(importlib.import_module, f"..{name}", __package__)


async def slowly(function: Callable[..., Any], *arguments: Any) -> Any:
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)


async def diagnostics(function: str, *arguments: Any) -> Any:
    service = await part("diagnostics.service")
    try:
        return await slowly(getattr(service, function), *arguments)
    except service.Busy as error:
        raise web.HTTPConflict(text=str(error)) from error


async def on_latent(function: str, request: web.Request) -> Any:
    """The shelf looks the name up among its own entries, and never opens it as a path."""
    try:
        return await asyncio.to_thread(getattr(await part("rescue.shelf"), function), request.match_info["name"])
    except LookupError as error:
        raise web.HTTPNotFound(text=str(error)) from error


@route("GET", "state")
async def current_state(_: web.Request) -> Any:
    return await asyncio.to_thread(state.snapshot)


@route("GET", "report")
async def report(_: web.Request) -> Any:
    return await diagnostics("report")


@route("GET", "report.md")
async def markdown(_: web.Request) -> Any:
    return await diagnostics("markdown", await diagnostics("report"))


@route("POST", "report/refresh")
async def refresh(_: web.Request) -> Any:
    return await diagnostics("report", True)


@route("POST", "explain")
async def explain(request: web.Request) -> Any:
    from ...xpu.doctor.logs import MAX_BYTES

    size, received = request.content_length or 0, bytearray()
    while size <= MAX_BYTES and (chunk := await request.content.readany()):
        received += chunk
        size = len(received)
    if size > MAX_BYTES:
        sentence = f"This log is larger than {MAX_BYTES // 2**20} MB. Use only its end, where the error is."
        raise web.HTTPRequestEntityTooLarge(MAX_BYTES, size, text=sentence)
    try:
        return await diagnostics("explain", bytes(received))
    except ValueError as error:
        raise web.HTTPBadRequest(text=str(error)) from error


@route("POST", "self-test/start")
async def start_self_test(_: web.Request) -> None:
    await diagnostics("start_self_test")


@route("POST", "self-test/cancel")
async def cancel_self_test(_: web.Request) -> None:
    await diagnostics("cancel_self_test")


@route("POST", "rules/reset")
async def reset_rules(_: web.Request) -> None:
    await diagnostics("reset_rules")


@route("POST", "settings/apply")
async def apply_settings(_: web.Request) -> None:
    await diagnostics("apply_settings")


@route("GET", "latents/{name}/workflow")
async def finishing_workflow(request: web.Request) -> Any:
    return await on_latent("finishing", request)


@route("POST", "latents/{name}/discard")
async def discard_latent(request: web.Request) -> None:
    await on_latent("discard", request)


@route("POST", "queue/resume")
async def resume_queue(request: web.Request) -> Any:
    return await (await part("rescue.jobs")).resume(request.query.get("client_id"))


@route("POST", "queue/discard")
async def discard_queue(_: web.Request) -> None:
    await asyncio.to_thread((await part("rescue.jobs")).discard)
