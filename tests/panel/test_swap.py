"""Make this workflow safe."""

import copy

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from support.browser import ROUND_TRIP

TILES = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8}


def tiled():
    prompt = copy.deepcopy(ROUND_TRIP)
    for node in prompt["3"], prompt["4"]:
        node["class_type"] += "Tiled"
        node["inputs"] |= TILES
    return prompt


def swap(ui, count):
    ui.button("Make this workflow safe").click()
    expect(ui.toast(f"Nodes swapped: {count}")).to_be_visible()
    ui.clear_toasts()


def undo_and_swap_again(ui, before):
    after = ui.prompt()
    kinds = sorted(node["class_type"] for node in after.values() if "code" in node["class_type"])
    assert kinds == ["XPUSafeVAEDecode", "XPUSafeVAEEncode"]
    ui.page.wait_for_timeout(300)
    ui.panel.locator("h2").click()  # any click makes ComfyUI look for a change to record
    ui.page.keyboard.press("Control+Z")
    ui.page.wait_for_function("app.rootGraph.getNodeById(3)?.type === 'VAEEncodeTiled'")
    ui.page.wait_for_timeout(300)
    assert ui.prompt() == before
    swap(ui, 2)
    assert ui.prompt() == after


def picture(ui):
    (image,) = ui.run()["outputs"]["5"]["images"]
    return np.asarray(Image.open(ui.server.base / "output" / image["filename"]), dtype=int)


def test_the_swapped_workflow_keeps_its_links_and_makes_the_same_picture(ui):
    ui.load(ROUND_TRIP)
    stock = picture(ui)
    swap(ui, 2)
    prompt = ui.prompt()
    for number, name in (("3", "XPUSafeVAEEncode"), ("4", "XPUSafeVAEDecode")):
        assert prompt[number]["class_type"] == name
        assert prompt[number]["inputs"] == {**ROUND_TRIP[number]["inputs"], "memory_budget_mb": 0}
    assert stock.std() > 10
    assert np.abs(picture(ui) - stock).max() <= 1
    ui.button("Make this workflow safe").click()
    expect(ui.toast("no node left to swap")).to_be_visible()


def test_it_reaches_nested_subgraphs_and_is_one_undo_step(ui):
    switch = {"class_type": "ComfySwitchNode", "inputs": {"switch": True, "on_true": ["3", 0], "on_false": ["3", 0]}}
    prompt = tiled() | {"6": switch}  # it finds its type only a frame after a workflow has loaded
    prompt["4"]["inputs"]["samples"] = ["6", 0]
    ui.load(prompt)
    ui.wrap_in_subgraph(ui.wrap_in_subgraph(4))
    ui.page.evaluate("app.rootGraph.getNodeById(2).widgets[0].value = 128")
    before = ui.prompt()
    swap(ui, 2)
    undo_and_swap_again(ui, before)
    assert picture(ui).shape == (64, 128, 3)


def test_it_works_from_inside_a_subgraph_and_drops_a_wire_into_a_tile_setting(ui):
    prompt = tiled() | {"6": {"class_type": "PrimitiveInt", "inputs": {"value": 256}}}
    prompt["4"]["inputs"]["tile_size"] = ["6", 0]
    ui.load(prompt)
    ui.wrap_in_subgraph(4, enter=True)
    before = ui.prompt()
    swap(ui, 2)
    assert "XPUSafeVAEDecode" in ui.page.evaluate("app.canvas.graph.nodes.map((node) => node.type)")
    undo_and_swap_again(ui, before)
    assert picture(ui).shape == (64, 64, 3)


def test_the_wrappers_decode_keeps_its_normalization_title_and_bypass(ui):
    inputs = {"samples": ["3", 0], "normalization": "minmax"}
    ui.load({**ROUND_TRIP, "4": {"class_type": "WanVideoDecode", "inputs": inputs, "_meta": {"title": "Mine"}}})
    ui.page.evaluate("app.rootGraph.getNodeById(3).mode = 4")
    swap(ui, 2)
    assert ui.page.evaluate("app.rootGraph.getNodeById(3).mode") == 4
    ui.page.evaluate("app.rootGraph.getNodeById(3).mode = 0")
    assert ui.prompt()["4"] == {
        "class_type": "XPUSafeWanVideoDecode",
        "inputs": {**inputs, "memory_budget_mb": 0},
        "_meta": {"title": "Mine"},
    }
