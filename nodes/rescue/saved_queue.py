"""The waiting queue: mirrored on disk, set aside when the GPU dies, and resumed after a restart."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...xpu import events
from ...xpu.rescue import journal
from ..host import server
from . import crash

needs_restart = False
_failed: server.QueueItem | None = None
_mirrored: dict[int, tuple[server.QueueItem, Path | None]] = {}  # by the item's identity
_resuming = asyncio.Lock()


def _write(item: server.QueueItem, folder: Path | None = None) -> Path | None:
    """The item's credentials stay off the disk."""
    job = dict(zip(("number", "prompt_id", "prompt", "extra_data", "outputs"), item, strict=False))
    try:
        return journal.write_job(folder or crash.this_run().folder, job)
    except (OSError, TypeError, ValueError) as error:
        events.record("rescue-failed", f"A waiting job could not be saved: {getattr(error, 'strerror', error)}.")
        return None


def queue_updated(original: Callable[[Any], None], instance: Any) -> None:
    with instance.prompt_queue.mutex:
        _mirror(instance.prompt_queue.queue)
    original(instance)


def stop_mirroring() -> None:
    _mirror([])


def _mirror(waiting: list[server.QueueItem]) -> None:
    """Keeps one file for each waiting job, for the start after a hard crash."""
    items = {id(item): item for item in waiting}
    for key in _mirrored.keys() - items.keys():
        if path := _mirrored.pop(key)[1]:
            with contextlib.suppress(OSError):
                path.unlink()
    for key in items.keys() - _mirrored.keys():
        _mirrored[key] = items[key], _write(items[key])


def set_aside() -> None:
    """The GPU is dead: moves the waiting jobs to the saved queue. One that the disk refuses stays where it is."""
    global needs_restart, _failed
    item = server.job()
    if needs_restart and item and item is not _failed:  # it was started on the dead GPU, and never had a chance
        _write(item, journal.saved_folder())
    needs_restart, _failed = True, item
    if (instance := server.instance()) is None:
        return
    queue = instance.prompt_queue
    with queue.mutex:
        waiting = sorted(queue.queue, key=lambda item: item[0])  # a sorted list is a heap
        queue.queue[:] = [item for item in waiting if not _write(item, journal.saved_folder())]
        instance.queue_updated()


def announce() -> str:
    """Records that jobs are saved, and returns the sentence; empty where there are none."""
    if not (count := saved()["count"]):
        return ""
    jobs = "1 waiting job is" if count == 1 else f"{count} waiting jobs are"
    message = f"{jobs} saved. Resume the queue from the XPU sidebar{' after the restart' if needs_restart else ''}."
    events.record("queue-saved", message, count=count)
    return message


def saved() -> dict[str, Any]:
    return {"count": len(journal.saved_jobs()), "needs_restart": needs_restart}


def discard() -> None:
    for path in journal.saved_jobs():
        path.unlink(missing_ok=True)


async def resume(client_id: str | None = None) -> dict[str, Any]:
    """Queues the saved jobs in their old order. One that cannot run now stays saved, and is named in `problems`."""
    if needs_restart:
        return {"resumed": 0, "problems": ["The GPU has stopped answering. Restart ComfyUI first."]}
    async with _resuming:
        found, problems = await asyncio.to_thread(_read_saved)
        resumed = 0
        for path, job in found:
            if problem := await server.submit(job, client_id):  # models and packs may have gone since
                problems.append(problem)
            else:
                path.unlink(missing_ok=True)
                resumed += 1
            await asyncio.sleep(0)  # a long queue must not block the server
    if resumed:
        events.record("queue-resumed", f"Resumed {resumed} saved job{'s' * (resumed > 1)}.", count=resumed)
    return {"resumed": resumed, "problems": problems}


def _read_saved() -> tuple[list[tuple[Path, dict[str, Any]]], list[str]]:
    found, problems = [], []
    for path in journal.saved_jobs():
        try:
            found.append((path, journal.read_job(path)))
        except (OSError, TypeError, ValueError) as error:
            problems.append(f"A saved job cannot be read: {error}")
    return sorted(found, key=lambda pair: pair[1]["number"]), problems
