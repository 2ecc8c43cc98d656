"""The self-test, on a simulated B580 whose arithmetic the CPU does, with defects acted out."""

import psutil
import pytest

from support.machines import examine, ids, install
from xpu_safe.xpu import storage
from xpu_safe.xpu.device import measured
from xpu_safe.xpu.doctor import report, self_test
from xpu_safe.xpu.doctor.launch import Launch
from xpu_safe.xpu.doctor.probes.machine import Machine


def run(monkeypatch, fault, facts=None, validation=False):
    install(monkeypatch, "b580", xpu_torch=True, fault=fault, variables={"RIG_DRIVER_BUILD": "33578"})
    facts, steps = facts or examine()[0], []
    self_test.Run(facts, validation, lambda *step: steps.append(step)).finish()
    found = report.of_machine(facts)
    outcomes = {check["name"]: check["status"] for check in found["self_test"]["checks"] if check["status"] != "pass"}
    return facts, found, outcomes, steps


def test_defects_become_rules_which_expire_and_a_passing_run_lifts(monkeypatch):
    facts, found, outcomes, _ = run(monkeypatch, "block2d,nan-once,full,bf16,strided,fp8,lost-work")
    dtypes = ("float32", "float16", "bfloat16")
    assert outcomes == {
        **{f"attention, head size 384, {dtype}": "fail" for dtype in dtypes[1:]},
        **{f"attention, head size 64, {dtype}": "fail" for dtype in dtypes},
        **{f"attention, head size 512, {dtype}": "out-of-memory" for dtype in dtypes},
        **{f"safe attention, {dtype}": "fail" for dtype in dtypes},  # it meets the lost work
        **dict.fromkeys(["elementwise, bfloat16", "strided reduction, float32", "queued work, float32"], "fail"),
        **dict.fromkeys(["fp8 cast of -0.0, float16", "attention, many times over, float16"], "fail"),
        "stock and safe decode": "skipped",
    }
    fingerprint = facts.torch["fingerprint"]
    assert measured.load(fingerprint) == measured.Measured(((384, "float16"), (384, "bfloat16")), True, True, True)
    assert (ids(found, "warning"), len(found["rules"])) == (["self-test-failed"], 5)

    monkeypatch.setenv("RIG_DRIVER_BUILD", "39395")
    _, updated = examine()
    assert (updated["rules"], updated["self_test"]) == ([], None)

    _, found, outcomes, steps = run(monkeypatch, "", facts)
    assert outcomes == {"stock and safe decode": "skipped"}
    assert (measured.load(fingerprint), ids(found)) == (measured.Measured(), ["lts-driver"])
    assert sum(check["name"].startswith("safe attention") for check in found["self_test"]["checks"]) == 3
    assert [done for done, _, _ in steps] == list(range(steps[0][1]))


def test_a_crash_is_a_result_and_the_rest_still_runs(monkeypatch):
    facts, found, outcomes, _ = run(monkeypatch, "attention-crash")
    assert outcomes == {"attention, head size 40, float16": "crash", "stock and safe decode": "skipped"}
    assert found["rules"] == ["Attention with head size 40 in float16 takes the safe kernel."]
    self_test.reset()
    assert (self_test.rules(facts), self_test.stored(facts)) == ([], None)


def test_a_gpu_that_cannot_compute_teaches_no_rules(monkeypatch):
    _, found, outcomes, _ = run(monkeypatch, "no-opencl")
    assert outcomes.pop("matrix product, float32") == "fail"
    assert (set(outcomes.values()), found["rules"]) == ({"skipped"}, [])
    assert "self-test-failed" in ids(found, "error")


@pytest.mark.parametrize("validation", [False, True])
def test_the_option_loads_intels_validation_layer(monkeypatch, validation):
    install(monkeypatch, "b580", xpu_torch=True)
    loaded = []

    def look(done, *_):
        if done == 1:
            (child,) = (
                child for child in psutil.Process().children() if "xpu.doctor.self_test.operations" in child.cmdline()
            )
            loaded.extend(mapped.path for mapped in child.memory_maps())
            test.cancel()

    test = self_test.Run(Machine(Launch()), validation, look)
    with pytest.raises(self_test.Cancelled):
        test.finish()
    assert any("libze_validation_layer" in path for path in loaded) == validation
    assert storage.read("self-test") == {}
