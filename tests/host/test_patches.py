"""Patches beside other packs that save and restore the same names."""

import comfy.model_management as management

from xpu_safe.nodes.host import memory, patches


def test_a_patch_that_another_pack_took_off_goes_on_again_and_stays_the_only_one(monkeypatch):
    original, calls = management.get_free_memory, []
    monkeypatch.setattr(management, "get_free_memory", original)
    monkeypatch.setattr(memory, "count_free", lambda original: calls.append("ours"))
    patches.apply("memory")
    saved, management.get_free_memory = management.get_free_memory, original
    patches.apply("memory")
    management.get_free_memory()
    patches.remove("memory")
    assert management.get_free_memory is original
    assert saved() > 0 and calls == ["ours"]
