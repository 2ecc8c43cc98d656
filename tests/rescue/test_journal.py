"""What a process leaves for the next one."""

import asyncio
import gc

import pytest

from xpu_safe.nodes.rescue import saved_queue
from xpu_safe.xpu import storage
from xpu_safe.xpu.rescue import journal


def node(number):
    return {"node_id": "7" * number, "time": number}


def test_a_process_that_lives_is_left_alone_and_one_that_ended_is_recovered_once():
    run = journal.Run()
    run.mark(node(50))
    run.mark(node(1))
    journal.write_job(run.folder, {"number": 3})
    assert (journal.recover(), journal.saved_jobs()) == ([], [])
    del run
    gc.collect()
    assert journal.recover() == [{"format": 1, **node(1)}]
    assert [journal.read_job(path)["number"] for path in journal.saved_jobs()] == [3]
    assert (journal.recover(), list((storage.home() / "runs").iterdir())) == ([], [])


@pytest.mark.parametrize("content", [b"", b"null\n" + b'"7"}\n', b'{"node_id": "7', b"\0" * 40])
def test_an_idle_or_torn_mark_is_no_crash(content):
    folder = storage.home() / "runs" / "old"
    folder.mkdir(parents=True)
    (folder / "node").write_bytes(content)
    assert journal.recover() == []
    assert not folder.exists()


def test_jobs_that_cannot_run_are_named_and_stay_saved_until_discarded():
    prompt = {"1": {"class_type": "FromARemovedPack", "inputs": {}}}
    journal.write_job(journal.saved_folder(), {"number": 1, "prompt_id": "a", "prompt": prompt, "outputs": ["1"]})
    (journal.saved_folder() / "torn.json").write_text('{"format": 1, "num')
    result = asyncio.run(saved_queue.resume())
    assert result["resumed"] == 0
    assert ["cannot be read" in result["problems"][0], "FromARemovedPack" in result["problems"][1]] == [True, True]
    assert saved_queue.saved()["count"] == 2
    saved_queue.discard()
    assert saved_queue.saved()["count"] == 0
