"""The waiting queue: mirrored on disk, set aside when the GPU dies, and resumed after a restart."""

from __future__ import annotations

import asyncio
import contextlib
from pathlib import Path
from typing import Any

from ...xpu import events
from ...xpu.rescue import journal
from . import crash, running

needs_restart = False
_failed: running.QueueItem | None = None
_mirrored: dict[int, tuple[running.QueueItem, Path | None]] = {}  # by the item's identity
_resuming = asyncio.Lock()


def _write(item: running.QueueItem, folder: Path | None = None) -> Path | None:
    """The item's credentials stay off the disk."""
    job = dict(zip(("number", "prompt_id", "prompt", "extra_data", "outputs"), item, strict=False))
    try:
        return journal.write_job(folder or crash.this_run().folder, job)
    except (OSError, TypeError, ValueError) as error:
        events.record("rescue-failed", f"A waiting job could not be saved: {getattr(error, 'strerror', error)}.")
        return None


def mirror(waiting: list[running.QueueItem]) -> None:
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
    item = running.job()
    if needs_restart and item and item is not _failed:  # it was started on the dead GPU, and never had a chance
        _write(item, journal.saved_folder())
    needs_restart, _failed = True, item
    if (server := running.server()) is None:
        return
    queue = server.prompt_queue
    with queue.mutex:
        waiting = sorted(queue.queue, key=lambda item: item[0])  # a sorted list is a heap
        queue.queue[:] = [item for item in waiting if not _write(item, journal.saved_folder())]
        server.queue_updated()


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
            if problem := await _submit(job, client_id):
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


async def _submit(job: dict[str, Any], client_id: str | None) -> str | None:
    """Models, inputs and node packs may have gone since, so the job is validated again."""
    import execution

    valid, error, outputs, node_errors = await execution.validate_prompt(
        job["prompt_id"], job["prompt"], job["outputs"]
    )
    if not valid:
        details = [reason["details"] for node in node_errors.values() for reason in node["errors"]]
        return f"{error['message']}: {'; '.join(details) or error['details']}"
    server = running.server()
    extra_data = {**job["extra_data"], **({"client_id": client_id} if client_id else {})}
    server.prompt_queue.put((server.number, job["prompt_id"], job["prompt"], extra_data, outputs, {}))
    server.number += 1
    return None
