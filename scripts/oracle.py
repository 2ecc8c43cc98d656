"""Intel's real GPU driver, compiler and oneDNN, without a GPU: they choose and build kernels, and run none.

    python scripts/oracle.py                      asks what tests/support/attention_record.json lacks, and adds it
    python scripts/oracle.py products             writes tests/support/product_record.json anew
    python scripts/oracle.py convolutions FILE    prints the kernels for a JSON list of `Convolution`s

Debian only. It unpacks about 3 GB into the workbench and installs nothing; that needs apt, pip and g++.
"""

from __future__ import annotations

import argparse
import fcntl
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import workbench

HOME = workbench.HOME / "oracle"
LIBRARIES = HOME / "driver" / "usr" / "lib" / "x86_64-linux-gnu"
SOURCE = Path(__file__).with_suffix(".cpp")
RECORD = workbench.PACK / "tests" / "support" / "attention_record.json"
PRODUCT_RECORD = RECORD.with_name("product_record.json")

# Name: the driver's name for the product, its slices x subslices x execution units, and its PCI id.
GPUS = {
    "B580": ("bmg-g21", "5x4x8", 0xE20B),
    "B70": ("bmg-g31", "8x4x8", 0xE223),
    "A770": ("acm-g10", "8x4x16", 0x56A0),
    "Meteor Lake": ("mtl-h", "2x4x16", 0x7D55),
    "Lunar Lake": ("lnl-m", "2x4x8", 0x64A0),
}
# Every oneDNN since 3.7 that Intel's package holds: the versions of that package and of a SYCL runtime for it.
ONEDNNS = {
    "3.7": ("2025.1.1", "2025.2.1"),
    "3.8": ("2025.2.0", "2025.2.1"),
    "3.9": ("2025.3.0", "2025.2.1"),
    "3.11": ("2026.0.2", "2026.1.0"),
    "3.13": ("2026.1.0", "2026.1.0"),
}
FUSED, UNFUSED, BUILD_ERROR, REFUSED = "F", "u", "X", "-"  # after a build error, oneDNN goes on unfused


class Attention(NamedTuple):
    dtype: str
    head: int
    mask: str = "none"  # or "causal", "full", or "row": one row for all queries
    queries: int = 6144  # with as many keys, just large enough for the guard to care
    keys: int = 6144
    value_head: int = 0  # 0: as `head`
    group: int = 1  # query heads to a key head

    def __str__(self) -> str:
        return " ".join(map(str, self))


# Both sides of each edge in oneDNN's tables of kernels. A fused kernel takes over a second to build.
GRID = (
    *(Attention("float16", head) for head in (40, 128, 136, 160, 256, 264, 512, 576)),
    *(Attention("bfloat16", head) for head in (128, 384)),
    *(Attention("float32", head) for head in (64, 128, 256, 384, 512, 576)),
    *(Attention("bfloat16", 128, mask) for mask in ("causal", "row")),
    Attention("float16", 64, "full"),
    *(Attention("float32", head, "full") for head in (64, 128)),  # torch gives causal calls in fp32 such a mask too
    Attention("float16", 64, value_head=128),
    Attention("bfloat16", 128, group=2),
    Attention("float16", 160, queries=256, keys=77),  # SD 1.5's cross-attention
    Attention("bfloat16", 384, queries=16),
)


class Convolution(NamedTuple):
    """Shapes as torch has them."""

    input: Sequence[int]
    weight: Sequence[int]
    output: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dtype: str = "bfloat16"
    channels_last: bool = True
    bias: bool = True
    transposed: bool = False


class Product(NamedTuple):
    """`form` is "plain", "bias", "added" to the result, a "rotation", or "scaled" by one over `divisor`."""

    dtype: str
    rows: int
    inner: int
    columns: int
    form: str = "plain"
    divisor: int = 1


# The products of fast sampling, at Flux's sizes.
PRODUCTS = (
    *(
        Product(dtype, *shape)
        for dtype in ("bfloat16", "float16")
        for shape in (
            (4608, 3072, 21504, "bias"),
            (4608, 15360, 3072),
            (55296, 256, 256, "rotation"),  # ConvRot
            (110592, 128, 128),  # RoPE's swap
            (4608, 3072, 64),  # two LoRAs, down
            (4608, 64, 3072, "added"),  # and up
        )
    ),
    Product("float32", 512, 4096, 2560),
    Product("float32", 1, 32, 18432, "rotation"),  # the sum of digits
    Product("int8", 32, 3072, 18432),
    Product("float8_e4m3fn", 6, 3072, 18432),
)
JIT, REFERENCE = "J", "r"


class Built(NamedTuple):
    kernel: str  # "error" where oneDNN raised one
    scratch: int  # bytes
    seconds: float  # of the CPU, to choose and build it
    printed: str


def convolutions(wanted: Iterable[Convolution], gpu: str = "B580", onednn: str = "3.13") -> list[Built]:
    """Builds them in order in one fresh process, so a repeat comes from oneDNN's cache, as it would in ComfyUI."""
    return build([{"build": "convolution", **item._asdict()} for item in wanted], gpu, onednn)


def attention(wanted: Iterable[Attention], gpu: str, onednn: str) -> list[Built]:
    requests = [{"build": "attention", **case._asdict(), "value_head": case.value_head or case.head} for case in wanted]
    return build(requests, gpu, onednn, verbose="profile_create,error")


def outcome(built: Built) -> str:
    if "Error during the build of OpenCL program" in built.printed:
        return BUILD_ERROR
    if built.kernel == "error":
        return REFUSED
    (kernel,) = re.findall(r"sdp_primitive|larger_partition", built.printed)
    return FUSED if kernel == "sdp_primitive" else UNFUSED


def build(requests: Sequence[Mapping[str, Any]], gpu: str, onednn: str, verbose: str = "error") -> list[Built]:
    """See oracle.cpp for the requests."""
    product, layout, pci_id = GPUS[gpu]
    variables = {
        "NEOReadDebugKeys": "1",
        "SetCommandStreamReceiver": "5",  # the one that discards all work
        "UseAubStream": "0",
        "UseBindlessMode": "0",
        "UseExternalAllocatorForSshAndDsh": "0",
        "ProductFamilyOverride": product,
        "HardwareInfoOverride": layout,
        "ForceDeviceId": f"{pci_id:x}",
        "NEO_CACHE_PERSISTENT": "0",
        "OCL_ICD_VENDORS": str(HOME / "vendors"),
        "ONEAPI_DEVICE_SELECTOR": "opencl:gpu",  # oneDNN 3.13 finds this driver's device in no other way
        "ONEDNN_VERBOSE": verbose,
    }
    search = os.pathsep.join(map(str, (LIBRARIES, *set_up(onednn), "/usr/lib/x86_64-linux-gnu")))
    command = (str(LIBRARIES / "ld-linux-x86-64.so.2"), "--library-path", search, str(HOME / "probe"))
    lines = "".join(" ".join(f"{name}={_word(value)}" for name, value in item.items()) + "\n" for item in requests)
    ran = subprocess.run(command, input=lines, env=variables, capture_output=True, text=True, errors="replace")
    answers = re.findall(r"(.*?)^answer (\S+) (\d+) (\S+)$", ran.stdout, re.DOTALL | re.MULTILINE)
    if len(answers) != len(requests):
        raise RuntimeError(f"The probe ended with {ran.returncode} at request {len(answers)}: {ran.stderr[-2000:]}")
    return [Built(kernel, int(scratch), float(seconds), printed) for printed, kernel, scratch, seconds in answers]


def _word(value: Any) -> str:
    if isinstance(value, str):
        return value
    return ",".join(map(_word, value)) if isinstance(value, Sequence) else str(int(value))


@functools.cache
def set_up(onednn: str) -> tuple[Path, Path]:
    """Fetches what is missing. Returns the library folders of that oneDNN and of its SYCL runtime."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (HOME / "vendors").exists():
            _unpack_driver()
        stamp, digest = HOME / "probe.done", hashlib.sha256(SOURCE.read_bytes()).hexdigest()
        if not stamp.exists() or stamp.read_text() != digest:
            _compile()
            stamp.write_text(digest)
        package, runtime = ONEDNNS[onednn]
        return _fetch("onednn", package, "--no-deps") / "lib", _fetch("intel-sycl-rt", runtime, "tbb") / "lib"


def _fetch(package: str, version: str, *more: str) -> Path:
    folder = HOME / f"{package}-{version}"
    if not (folder / "done").exists():
        pip = (sys.executable, "-m", "pip", "install", "-q", "--ignore-installed", "--no-warn-script-location")
        subprocess.run((*pip, "--prefix", str(folder), f"{package}=={version}", *more), check=True)
        (folder / "done").touch()
    return folder


def _unpack_driver() -> None:
    """From Debian's unstable suite, with the C library that it needs. apt keeps its state for that in the workbench."""
    state = HOME / "apt"
    for folder in ("lists/partial", "archives/partial", "no-sources"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    known = subprocess.check_output(("apt-get", "indextargets", "--format", "$(REPO_URI)"), text=True).split()
    mirror = next((uri for uri in known if uri.rstrip("/").endswith("debian")), None)
    if mirror is None:
        sys.exit("apt knows no Debian mirror. Run `apt-get update` on a Debian machine.")
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (state / "sources.list").write_text(f"deb [signed-by={keys}] {mirror} unstable main\n")
    (state / "status").touch()
    places = {
        "Etc::SourceList": "sources.list",
        "Etc::SourceParts": "no-sources",
        "State::Lists": "lists",
        "State::Status": "status",
        "Cache": "",
    }
    apt = ("apt-get", "-qq", *(f"-oDir::{name}={state / place}" for name, place in places.items()))
    subprocess.run((*apt, "update"), check=True)
    subprocess.run((*apt, "install", "--download-only", "--no-install-recommends", "intel-opencl-icd"), check=True)
    for archive in (state / "archives").glob("*.deb"):
        subprocess.run(("dpkg", "-x", archive, HOME / "driver"), check=True)
    (HOME / "vendors").mkdir()
    (HOME / "vendors" / "intel.icd").write_text(f"{LIBRARIES / 'intel-opencl' / 'libigdrcl.so'}\n")


def _driver() -> str:
    """The versions of the driver and its compiler, as Debian's files name them."""
    archives = HOME / "apt" / "archives"
    files = (*archives.glob("intel-opencl-icd_*"), *archives.glob("libigc2_*"))
    return ", ".join(" ".join(file.name.split("_")[:2]) for file in files)


def _compile() -> None:
    """Against oneDNN 3.8. Its C interface is that of the others too."""
    package, runtime = ONEDNNS["3.8"]
    headers = (_fetch("onednn-devel", package, "--no-deps"), _fetch("intel-sycl-rt", runtime, "tbb"))
    library = _fetch("onednn", package, "--no-deps") / "lib" / "libdnnl.so.3"
    includes = (f"-isystem{folder / 'include'}" for folder in headers)
    files = map(str, (SOURCE, library, "-o", HOME / "probe"))
    subprocess.run(["g++", "-std=c++17", "-w", *includes, *files, "-Wl,--allow-shlib-undefined"], check=True)


def record(onednns: Iterable[str], gpus: Sequence[str]) -> None:
    """For each oneDNN and `Attention`, one letter a GPU. What is there stays; delete the file to ask a new driver."""
    stored: dict[str, Any] = json.loads(RECORD.read_text()) if RECORD.exists() else {"gpus": list(GPUS), "onednn": {}}
    for onednn in onednns:
        entry = stored["onednn"].setdefault(onednn, {"version": "", "attention": {}})
        rows = entry["attention"] = {str(case): entry["attention"].get(str(case), "?" * len(GPUS)) for case in GRID}
        for gpu in gpus:
            column = stored["gpus"].index(gpu)
            if not (missing := [case for case in GRID if rows[str(case)][column] == "?"]):
                continue
            answers = attention(missing, gpu, onednn)
            entry["version"], driver = re.findall(r"^oneDNN (\S+)$", answers[0].printed, re.MULTILINE)[0], _driver()
            if stored.setdefault("driver", driver) != driver:
                sys.exit(f"The record is of driver {stored['driver']}, and this is {driver}. Delete it to begin anew.")
            for case, built in zip(missing, answers, strict=True):
                rows[str(case)] = rows[str(case)][:column] + outcome(built) + rows[str(case)][column + 1 :]
            RECORD.write_text(json.dumps(stored, indent=1) + "\n")
            print(f"oneDNN {onednn}, {gpu}: {''.join(map(outcome, answers))}", flush=True)


def record_products() -> None:
    """For each oneDNN and `Product`, one letter a GPU. It also prints what a scale as `alpha` would cost."""
    stored: dict[str, Any] = {"gpus": list(GPUS), "onednn": {}}
    wanted = (*PRODUCTS, *(Product("bfloat16", 4096, 3072, 3072, "scaled", divisor) for divisor in (700, 701, 701)))
    for onednn in ("3.8", "3.9", "3.13"):
        rows = stored["onednn"][onednn] = dict.fromkeys((" ".join(map(str, case[:5])) for case in PRODUCTS), "")
        for gpu in GPUS:
            *answers, _, new, repeated = build([{"build": "product", **case._asdict()} for case in wanted], gpu, onednn)
            for name, built in zip(rows, answers, strict=True):
                rows[name] += JIT if "jit" in built.kernel else REFUSED if built.kernel == "error" else REFERENCE
            print(
                f"oneDNN {onednn}, {gpu}: a new alpha takes {new.seconds:.3f} s, and a known one {repeated.seconds:.3f}"
            )
    PRODUCT_RECORD.write_text(json.dumps({"driver": _driver(), **stored}, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", nargs="?", choices=("attention", "products", "convolutions"), default="attention")
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--gpu", action="append", choices=GPUS, help="default: all, or for convolutions the B580")
    parser.add_argument("--onednn", action="append", choices=ONEDNNS, help="default: all, or for convolutions 3.13")
    args = parser.parse_args()
    if args.what == "attention":
        record(args.onednn or ONEDNNS, args.gpu or list(GPUS))
        return
    if args.what == "products":
        record_products()
        return
    if args.file is None:
        parser.error("convolutions needs a file")
    wanted = [Convolution(**fields) for fields in json.loads(args.file.read_text())]
    for gpu in args.gpu or ["B580"]:
        for onednn in args.onednn or ["3.13"]:
            answers = convolutions(wanted, gpu, onednn)
            print(f"{gpu}, oneDNN {onednn}: {sum(built.seconds for built in answers):.2f} s")
            for item, built in zip(wanted, answers, strict=True):
                scratch, shapes = built.scratch / 2**20, f"{_word(item.input)} * {_word(item.weight)}"
                print(f"  {shapes}: {built.kernel}, {scratch:.1f} MiB of scratch, {built.seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
