"""A failed run, its rescued latent, and a server that dies and comes back."""

import pytest
import rig
from playwright.sync_api import expect

from support import browser
from support.browser import ROUND_TRIP


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    env = rig.environment("b580", xpu_torch=True, fault="strided") | {"XPU_SAFE_GUARD": "on"}
    server = browser.server_with_props(tmp_path_factory.mktemp("recovery"), (), env)
    with server, browser.frontend(server) as opened:
        yield opened


def fail(ui):
    assert ui.run()["status"]["status_str"] == "error"
    ui.page.wait_for_timeout(300)
    ui.close_dialogs()


def test_an_unknown_fault_gets_no_toast(ui):
    ui.load({"1": {"class_type": "Raise", "inputs": {"message": "no such file"}}})
    with ui.page.expect_response("**/xpu_safe/explain"):
        fail(ui)
    ui.verdict_is("ready")
    ui.page.wait_for_timeout(500)
    expect(ui.toast("")).to_have_count(0)


def test_a_known_fault_gets_a_toast_that_leads_to_its_fix_and_a_badge(ui):
    ui.close()
    ui.load({"1": {"class_type": "Raise", "inputs": {"message": "XPU out of memory. Tried to allocate 2.00 GiB."}}})
    fail(ui)
    expect(ui.badge).to_have_text("1")
    ui.follow_toast("ran out of memory", "See the cause and the fix")
    finding = ui.panel.locator('[data-finding="out-of-memory"]')
    expect(finding).to_be_focused()
    finding.get_by_role("button", name="Copy the command").click()
    assert ui.clipboard().startswith("--reserve-vram")
    ui.close()
    ui.load(ROUND_TRIP)
    ui.run()
    expect(ui.badge).to_have_count(0)


def test_the_toast_still_leads_to_the_explanation_after_a_later_job_has_succeeded(ui):
    ui.load({"1": {"class_type": "Raise", "inputs": {"message": "UR_RESULT_ERROR_OUT_OF_RESOURCES"}}})
    fail(ui)
    ui.server.run(ROUND_TRIP)
    ui.follow_toast("ran out of resources", "See the cause and the fix")
    expect(ui.panel.locator('[data-section="explain"] [data-finding="out-of-memory"]')).to_be_focused()


def test_a_toast_names_the_pictures_that_comfyuis_own_decode_left_black(ui):
    spoil = {"class_type": "SpoilSecond", "inputs": {"samples": ["3", 0]}}
    decode = {"class_type": "VAEDecode", "inputs": {"samples": ["6", 0], "vae": ["1", 0]}}
    ui.load(ROUND_TRIP | {"6": spoil, "4": decode})
    assert len(ui.run()["outputs"]["5"]["images"]) == 3
    expect(ui.toast("Black in the result: number 2 of the batch of 3")).to_be_visible()
    ui.clear_toasts()


def test_the_rescue_button_opens_a_workflow_that_finishes_the_picture(ui):
    broken = {"class_type": "BreakOnce", "inputs": {"samples": ["3", 0], "message": "it broke"}}
    decode = {"class_type": "VAEDecode", "inputs": {"samples": ["6", 0], "vae": ["1", 0]}}
    ui.load({**ROUND_TRIP, "6": broken, "4": decode})
    ui.wrap_in_subgraph(4, enter=True)
    own, tabs = ui.prompt(), ui.page.locator(".workflow-tab")
    open_tabs = tabs.count()
    fail(ui)
    ui.follow_toast("Your work is safe", "Show in the XPU tab")
    expect(ui.section("rescue")).to_be_focused()
    ui.button("Rescued work is waiting (1)").click()
    expect(ui.section("rescue")).to_be_focused()
    ui.button("Open a workflow to finish it").click()
    expect(ui.toast("Press Run")).to_be_visible()
    kinds = {node["class_type"] for node in ui.prompt().values()}
    assert kinds == {"XPULoadRescuedLatent", "SeededVAE", "XPUSafeVAEDecode", "SaveImage"}
    assert ui.page.evaluate("app.canvas.graph === app.rootGraph")
    assert ui.run()["status"]["status_str"] == "success"
    expect(tabs).to_have_count(open_tabs + 1)
    ui.command("Workspace.PreviousOpenedWorkflow")
    assert ui.prompt() == own

    ui.button("Delete").click()
    ui.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(ui.panel.locator("[data-latent]")).to_have_count(0)
    assert not list((ui.server.base / "input").glob("*.latent"))


def test_a_finished_self_test_shows_its_results_and_rules_that_can_be_reset(ui):
    ui.button("Run the self-test").click()
    expect(ui.section("selfTest")).to_contain_text("checks passed", timeout=300_000)
    ui.verdict_is("attention")
    ui.button("Reset these rules").click()
    expect(ui.section("selfTest")).not_to_contain_text("Rules measured")


def test_after_a_restart_the_panel_returns_and_the_saved_queue_resumes(ui):
    ui.server.submit({"1": {"class_type": "Wait", "inputs": {}}})
    waiting = ui.server.submit(ROUND_TRIP)
    expect(ui.button("Run the self-test")).to_be_disabled()
    ui.server.stop()
    ui.verdict_is("unavailable")
    expect(ui.section("memory")).not_to_contain_text("°C")
    ui.server.start()
    ui.follow_toast("ComfyUI was interrupted", "Show in the XPU tab")
    expect(ui.section("rescue")).to_contain_text("in the node “Wait”")
    expect(ui.section("memory")).to_contain_text("°C")
    expect(ui.section("verdict")).not_to_contain_text("No answer")
    ui.button("Resume the queue").click()
    assert ui.server.wait(waiting)["status"]["status_str"] == "success"
    expect(ui.section("rescue")).not_to_contain_text("saved queue")
