"""The selector's parser and repair, held to Intel's real SYCL runtime."""

import pytest
import rig
from hypothesis import given, settings
from hypothesis import strategies as st

from xpu_safe.xpu.doctor import selector

GPUS = ("a770", "uhd770")
REPAIRS = {
    "level_zero:gpu": [
        *("opencl:gpu", "opencl:gpu;level_zero:gpu", "level_zero:gpu;opencl:gpu", '"opencl:gpu;level_zero:gpu"'),
        *(
            '"level_zero:gpu"',
            "'level_zero:gpu'",
            "\u201clevel_zero:gpu\u201d",
            "level_zero\uff1agpu",
            "level_zero:gpu\r",
        ),
        *("level_zero:gpu ", " level_zero:gpu", "level_zero: gpu", "level_zero :gpu", "level_zero:GPU", "OpenCL:GPU"),
        *("level-zero:gpu", "levelzero:gpu", "Level Zero:gpu", "ext_oneapi_level_zero:gpu", "[level_zero:gpu]"),
        *("gpu", ":gpu", "level_zero", "level_zero:", "level_zero::gpu", "level_zero:xpu", "level_zero:gpus"),
    ],
    "level_zero:1": [
        *('"level_zero:1"', "level_zero: 1", 'level_zero:"1"', "level_zero:gpu:1", "[ext_oneapi_level_zero:gpu:1]"),
        *("[level_zero:gpu][level_zero:1]", "opencl:gpu;level_zero:1", "ONEAPI_DEVICE_SELECTOR=level_zero:1"),
    ],
    "opencl:cpu;level_zero:gpu": ["opencl:cpu; level_zero:gpu", "opencl:cpu,level_zero:gpu"],
    "level_zero:gpu;opencl:cpu": ["opencl:cpu,gpu"],
    "*:*": ["*"],
    None: ["", " ", ";", '""'],
}
WORKING = [
    "level_zero:*",
    "LEVEL_ZERO:GPU",
    "level_zero:0 ",
    "level_zero:1,0",
    "*:gpu",
    "!opencl:*",
    ";level_zero:gpu;",
]
DELIBERATE = ["opencl:cpu", "cuda:*", "level_zero:cpu", "!level_zero:*", "opencl:gpu;!level_zero:*", "level_zero:0.0"]
AMBIGUOUS = ["0", "xpu:0", "gpu:1", "opencl:1", "opencl:gpu:1", "level_zero:igpu", "!level_zero:0", '"level_zero:0 1"']

backends = st.sampled_from(["level_zero"] * 4 + ["*", "opencl", "cuda", "LEVEL_ZERO", "level-zero", " level_zero", ""])
devices = st.sampled_from(
    ["gpu", "*", "0", "1"] * 3 + ["cpu", "GPU", "2", " 1", "1 ", "gpu ", "0.0", "*.*", "-1", "1x", ""]
)
terms = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", "", "!"]),
    backends,
    st.sampled_from([":"] * 8 + ["", "::"]),
    st.lists(devices, min_size=1, max_size=2).map(",".join),
)
values = st.builds("{0}{1}{0}".format, st.sampled_from([""] * 5 + ['"']), st.lists(terms, max_size=3).map(";".join))


def remaining(value):
    try:
        return selector.gpus(value, len(GPUS))
    except selector.Invalid:
        return []


@pytest.mark.parametrize("meant", REPAIRS)
def test_a_repair_gives_the_real_runtime_the_gpus_that_were_meant(meant):
    assert {value: selector.repair(value) for value in REPAIRS[meant]} == dict.fromkeys(REPAIRS[meant], meant)
    assert rig.sycl_gpus(meant, *GPUS) == ([1] if meant == "level_zero:1" else [0, 1])


def test_the_parser_agrees_with_the_real_runtime_on_values_that_people_write():
    for value in [*(value for group in REPAIRS.values() for value in group), *WORKING, *DELIBERATE, *AMBIGUOUS]:
        assert remaining(value) == (rig.sycl_gpus(value, *GPUS) or []), value


@pytest.mark.parametrize("value", [None, *WORKING, *DELIBERATE, *AMBIGUOUS])
def test_a_working_deliberate_or_ambiguous_value_is_left_alone(value):
    assert selector.repair(value) == value


@settings(max_examples=150)
@given(values)
def test_parser_and_repair_hold_on_the_real_runtime(value):
    before = rig.sycl_gpus(value, *GPUS) or []
    assert remaining(value) == before
    if (repaired := selector.repair(value)) != value:
        after = rig.sycl_gpus(repaired, *GPUS)
        assert after is not None
        assert after == remaining(repaired)
        assert after == before or not before


@settings(max_examples=500)
@given(values | st.text(max_size=40))
def test_repair_never_raises_and_once_is_enough(value):
    repaired = selector.repair(value)
    assert selector.repair(repaired) == repaired
    assert repaired == value or selector.works(repaired)
