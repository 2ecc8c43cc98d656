"""A ComfyUI that is too old, or too changed for one part. Each case loads a copy through ComfyUI's own loader."""

import asyncio
import importlib
import shutil
import sys

import comfyui_version
import pytest
import torch
import workbench
from comfy_api.latest import io
from comfy_server import NOT_SHIPPED

import nodes
from xpu_safe.nodes.extension import PARTS

A_NODE_OF = {
    "vae": "XPUSafeVAEDecode",
    "sampling": "XPUSafeAttention",
    "rescue": "XPULoadRescuedLatent",
    "panel": "XPUDiagnostics",
}


@pytest.fixture
def pack(tmp_path, monkeypatch):
    for table in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "EXTENSION_WEB_DIRS", "LOADED_MODULE_DIRS"):
        monkeypatch.setattr(nodes, table, {})
    importlib.import_module("xpu_safe.xpu.guard.intercept")
    for step in ("define", "impl"):  # a process defines the guard's operator only once
        monkeypatch.setattr(torch.library.Library, step, lambda *_, **__: None)
    return shutil.copytree(workbench.PACK, tmp_path / "pack", ignore=NOT_SHIPPED)


def load(pack):
    assert asyncio.run(nodes.load_custom_node(str(pack)))
    return set(nodes.NODE_CLASS_MAPPINGS)


def test_an_old_comfyui_gets_one_plain_line_and_no_nodes(pack, monkeypatch, caplog):
    monkeypatch.setattr(comfyui_version, "__version__", "0.3.64")
    assert load(pack) == set()
    (line,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "needs ComfyUI 0.16.3 or newer, and this is 0.3.64" in line


def test_so_does_one_without_the_node_interface(pack, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "comfy_api.latest", None)
    assert load(pack) == set()
    assert "lacks the node interface" in caplog.text


@pytest.mark.parametrize("broken", A_NODE_OF)
def test_a_part_that_cannot_load_takes_no_other_down(pack, broken, caplog):
    (pack / "nodes" / broken / "__init__.py").write_text("from comfy.renamed_upstream import Thing")
    loaded = load(pack)
    assert {part for part, node in A_NODE_OF.items() if node in loaded} == A_NODE_OF.keys() - {broken}
    assert PARTS[broken] in caplog.text


def test_nor_does_a_node_whose_schema_the_host_refuses(pack, monkeypatch, caplog):
    monkeypatch.delattr(io, "Model")
    assert set(A_NODE_OF.values()) - load(pack) == {"XPUSafeAttention"}
    assert "the node XPUSafeAttention is missing" in caplog.text
