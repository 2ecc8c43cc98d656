"""Which calls are marked, on which GPU and torch."""

import pytest
import torch

from xpu_safe.xpu.device import accelerator, gpus, measured
from xpu_safe.xpu.guard import rules

A770, B580, METEOR_LAKE, ARC_140T = map(gpus.by_pci_id, (0x56A0, 0xE20B, 0x7D55, 0x7D51))


def call(batch, heads, tokens, head, dtype=torch.bfloat16, keys=None, **facts):
    shape = (batch, heads, keys or tokens, head)
    return rules.Call((batch, heads, tokens, head), shape, shape, dtype, **facts)


def marked(chosen, case):
    return next((rule.id for rule in chosen if rule.marks(case)), None)


def masked(queries, keys, head=64):
    return call(1, 4, queries, head, keys=keys, mask=(1, 1, queries, keys))


WAN_VAE, FLUX = call(1, 1, 1024, 384), call(1, 24, 4608, 128)
HUGE_MASK = call(1, 24, 16384, 128, mask=(1, 24, 16384, 16384), bool_mask=True)


@pytest.mark.parametrize(
    ("version", "gpu", "case", "rule"),
    [
        ((2, 8), B580, WAN_VAE, "block2d-load"),
        ((2, 8), None, WAN_VAE, "block2d-load"),
        ((2, 9), B580, WAN_VAE, None),
        ((2, 8), A770, WAN_VAE, None),
        ((2, 8), B580, call(1, 1, 1024, 512), None),
        ((2, 14), B580, call(1, 1, 32769, 64, torch.float32), "fp32-overflow"),
        ((2, 14), B580, call(1, 1, 32768, 64, torch.float32), "onednn-fallback"),
        ((2, 14), B580, call(1, 1, 16384, 576), "onednn-fallback"),
        ((2, 14), B580, call(1, 12, 77, 64, torch.float32), None),
        ((2, 14), ARC_140T, masked(17, 129), "masked-head-64"),
        ((2, 14), A770, masked(17, 129), "masked-head-64"),
        ((2, 14), ARC_140T, masked(16, 129), None),
        ((2, 14), ARC_140T, masked(17, 128), None),
        ((2, 14), ARC_140T, masked(17, 129, head=128), None),
        ((2, 14), B580, masked(17, 129), None),
        ((2, 14), A770, HUGE_MASK, "allocation-cap"),
        ((2, 14), B580, HUGE_MASK, None),
        ((2, 14), B580, FLUX._replace(falls_to_math=True), "math-fallback"),
        ((2, 7), B580, call(1, 1, 16384, 512), "wide-head"),
        ((2, 6), B580, FLUX, "no-fused-kernel"),
        ((2, 6), None, FLUX, "no-fused-kernel"),
        ((2, 14), METEOR_LAKE, FLUX, "no-xmx"),
        ((2, 14), None, FLUX, None),
    ],
)
def test_a_rule_holds_only_where_its_source_says(version, gpu, case, rule):
    assert marked(rules.select(version, gpu, intel=True, worst_case=False), case) == rule


def test_the_worst_case_has_every_fault_but_leaves_ordinary_models_fused():
    chosen = rules.for_device(torch.device("cpu"), worst_case=True)
    assert all(marked(chosen, case) for case in (WAN_VAE, masked(17, 129), HUGE_MASK, call(1, 1, 16384, 512)))
    sd15 = [call(2, 8, tokens, head, torch.float16) for tokens, head in ((4096, 40), (1024, 80), (256, 160))]
    assert not any(marked(chosen, case) for case in (*sd15, call(2, 10, 4096, 64), FLUX, call(1, 40, 75600, 128)))


def test_other_devices_have_only_the_rules_measured_on_them():
    cpu = torch.device("cpu")
    measured.save("another GPU|1.0|2.8.0", measured.Measured(failed_attention=((64, "bfloat16"),)))
    assert rules.for_device(cpu, worst_case=False) == ()
    measured.save(accelerator.fingerprint(cpu), measured.Measured(failed_attention=((40, "float16"),)))
    chosen = rules.for_device(cpu, worst_case=False)
    assert marked(chosen, call(1, 1, 8, 40, torch.float16)) == "measured-40-float16"
    assert marked(chosen, call(1, 1, 8, 40, torch.bfloat16)) is None


def test_the_manual_lists_every_rule(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "guard.md").read_text(encoding="utf-8")
    assert [rule.id for rule in rules.RULES if f"`{rule.id}`" not in manual] == []
