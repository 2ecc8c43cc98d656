"""The words of every finding. A key is the finding's public id, with a slash and a variant where it has several.

No text here may hold a signature from `signatures.py`: these words end up in consoles, which are read as logs.
"""

from __future__ import annotations

from typing import NamedTuple

ERROR, WARNING, INFO = SEVERITIES = ("error", "warning", "info")
CONFIRMED, LIKELY, POSSIBLE = CONFIDENCES = ("confirmed", "likely", "possible")


class Kind(NamedTuple):
    severity: str
    confidence: str
    title: str
    cause: str
    fix: str


NOTHING = "Nothing needs doing."
RUN = "Close ComfyUI, open {terminal} and run:"
NEW_DRIVER = "Install the newest Arc graphics driver from Intel, and restart the computer."
USE_DOCTOR = "Run this pack's doctor on that computer (doctor.bat on Windows, python doctor.py on Linux)"
REMOVE_FLAG = "Remove {flag} from the command or script that starts ComfyUI."
UNSET = "Remove {name} from where it is set. Or put this at the top of the script that starts ComfyUI:"
SET_SELECTOR = "Write this instead, in {where}:"
UPDATE_PACK = (
    "Update {pack}. If that does not help, take its nodes out of the workflow and show its author this report."
)

FAULTS = {
    "device-lost": Kind(
        ERROR, LIKELY, "The GPU stopped answering",
        "The driver reset the GPU, and ComfyUI cannot use it again until it restarts. Some drivers do this when memory "
        "runs out, most often in VAE Decode. It has other causes too.",
        "Restart ComfyUI and close other programs that use the GPU. Decode with XPU Safe VAE Decode, which stays "
        "within a budget. If XPU Safe rescued your latent, finish it from the XPU sidebar.",
    ),
    "out-of-memory": Kind(
        ERROR, CONFIRMED, "The GPU ran out of memory",
        "The job asked for more than was free. ComfyUI does not count what the desktop and other programs hold on an "
        "Intel GPU.",
        "Close other programs that use the GPU, and decode with XPU Safe VAE Decode. If sampling failed, lower the "
        "size or the frame count, or add this to the command that starts ComfyUI:",
    ),
    "out-of-memory/resources": Kind(
        ERROR, LIKELY, "The GPU's driver ran out of resources",
        "This nearly always means memory. The GPU may be unusable afterwards, and ComfyUI does not retry in tiles.",
        "Restart ComfyUI, and decode with XPU Safe VAE Decode. If sampling failed, lower the size or the frame count, "
        "or add this to the command that starts ComfyUI:",
    ),
    "out-of-memory/host": Kind(
        ERROR, LIKELY, "The computer ran out of RAM",
        "Main memory ran out. Some Intel drivers also take as much RAM as is used on the GPU.",
        "Close other programs, use a smaller model or fewer frames, or enlarge the page file (on Linux, swap).",
    ),
    "non-finite": Kind(
        ERROR, LIKELY, "The picture held invalid numbers, and came out black",
        "NaN arose in sampling or decoding. On Arc, fused attention now and then gives NaN, and some builds of torch "
        "make it when they convert to fp8. A VAE that runs in fp16 can overflow too.",
        "Keep the XPU Safe guard on, which redoes bad steps, and decode with XPU Safe VAE Decode, which tells where "
        "the fault arose. If it goes on, use a model file that is not fp8.",
    ),
    "allocation-cap": Kind(
        ERROR, CONFIRMED, "One block of memory was larger than this GPU allows",
        "Alchemist (A-series), Meteor Lake and Arrow Lake GPUs refuse any single block of 4 GiB or more, however much "
        "memory is free.",
        "Keep the XPU Safe guard on and decode with XPU Safe VAE Decode; both split the work. For other nodes, lower "
        "the size, batch or frame count.",
    ),
    "allocation-cap/known": Kind(
        INFO, CONFIRMED, "This GPU takes no single block of 4 GiB",
        "{gpu} refuses such a block however much memory is free. XPU Safe keeps its decode and attention below that.",
        NOTHING,
    ),
    "index-limit": Kind(
        ERROR, LIKELY, "A tensor was too large for one of torch's Intel kernels",
        "Several of them count elements in 32 bits. Most were mended between torch 2.10 and 2.13.",
        "Decode with XPU Safe VAE Decode, or lower the size or the frame count. A newer torch may help. " + RUN,
    ),
    "cuda-only-code": Kind(
        ERROR, CONFIRMED, "Code in {pack} needs an NVIDIA GPU",
        "It calls CUDA, which Intel GPUs do not have. Your GPU and its driver are not at fault.",
        "If its node has a device option, choose xpu or cpu. " + UPDATE_PACK,
    ),
    "fp64-unsupported": Kind(
        ERROR, CONFIRMED, "Code in {pack} needs 64-bit arithmetic, which this GPU lacks",
        "A-series cards have no fp64. The code must use float32 there.",
        UPDATE_PACK,
    ),
    "fp64-unsupported/known": Kind(
        INFO, CONFIRMED, "This GPU has no 64-bit arithmetic",
        "{gpu} has no fp64, so the few node packs that compute in float64 fail on it.",
        NOTHING,
    ),
    "operator-missing": Kind(
        ERROR, CONFIRMED, "Code in {pack} uses an operation that torch lacks on Intel GPUs",
        "torch can run most such operations on the processor instead, more slowly.",
        "Put this at the top of the script that starts ComfyUI:",
    ),
    "driver-error": Kind(
        ERROR, POSSIBLE, "Intel's driver reported an error",
        "The message does not name its cause. Reports trace it to a driver update, a missing OpenCL driver, or the "
        "long-term support driver on Linux.",
        "Restart the computer. If it began after a driver update, go back to the driver that worked; if not, install "
        "the newest. Then run the self-test in the XPU sidebar.",
    ),
    "driver-error/operation": Kind(
        ERROR, CONFIRMED, "The GPU is found, but cannot compute",
        "A tiny test ({step}) failed on it in a fresh process.",
        "Restart the computer. If the test still fails, install the newest Arc graphics driver from Intel; or, if this "
        "began with a driver update, the one before it.",
    ),
    "gpu-crash": Kind(
        ERROR, LIKELY, "A kernel crashed on the GPU",
        "Two shapes of attention are known to do this: fp32 with over a billion scores, and head size 64 with a mask "
        "on an Arc 140T.",
        "Restart ComfyUI and keep the XPU Safe guard on, which avoids those shapes. Do not force fp32.",
    ),
    "gpu-timeout": Kind(
        ERROR, LIKELY, "The system reset a GPU that seemed stuck",
        "One piece of work held the GPU for too long, often because memory had spilled into RAM.",
        "Restart the computer, decode with XPU Safe VAE Decode, and lower the size or the frame count. Leave Windows' "
        "TDR registry keys alone.",
    ),
    "attention-build-failure": Kind(
        ERROR, LIKELY, "Intel's attention kernel failed to build",
        "oneDNN 3.8, which is part of torch 2.8, cannot build fused attention on B-series and other Xe2 GPUs for head "
        "sizes from 129 to 511 but 256, such as the Wan 2.1 VAE's 384 and SD 1.5's 160. It prints this and goes on in "
        "a slow way that takes far more memory. The error has been reproduced on Intel's driver, without hardware. The "
        "device selector is not its cause.",
        "Upgrade torch to 2.9 or newer. Until then the XPU Safe guard keeps such attention off that kernel. " + RUN,
    ),
    "attention-build-failure/other": Kind(
        ERROR, POSSIBLE, "A GPU kernel failed to build",
        "Intel's compiler refused a kernel. The best-known case is fused attention in torch 2.8, but this log does not "
        "show which kernel it was.",
        "Install the newest Arc graphics driver, and upgrade torch. " + RUN,
    ),
    "attention-build-failure/known": Kind(
        WARNING, LIKELY, "torch 2.8 cannot build attention for some models on this GPU",
        "Its oneDNN fails at the head sizes of the Wan 2.1 VAE and SD 1.5. The XPU Safe guard works round that; torch "
        "2.9 mends it.",
        "Upgrade torch. " + RUN,
    ),
    "non-finite/known": Kind(
        INFO, LIKELY, "Attention in torch 2.13 now and then gives NaN on this GPU",
        "It is reported in up to 1 of 1000 calls on a B580, and makes a black picture. The XPU Safe guard redoes such "
        "steps.",
        "Keep the guard on.",
    ),
    "compiler-missing": Kind(
        ERROR, CONFIRMED, "A node needs a C++ compiler, and none is set up",
        "Triton, which torch.compile and some attention options use, builds code as it runs. It needs a compiler and "
        "the Level Zero headers.",
        "Take Torch Compile nodes out of the workflow, and switch off Triton and Sage attention options. ComfyUI does "
        "not need them.",
    ),
    "free-memory-unknown": Kind(
        INFO, CONFIRMED, "The driver does not say how much GPU memory is free",
        "XPU Safe leaves a margin instead. A node pack that asks for the figure will fail.",
        "If a node fails on this, update its pack and the graphics driver.",
    ),
    "free-memory-unknown/raised": Kind(
        ERROR, CONFIRMED, "Code in {pack} asked for a figure that this driver does not give",
        "torch.xpu.mem_get_info fails on many Intel GPUs.",
        "Install the newest Arc graphics driver. " + UPDATE_PACK,
    ),
    "crash": Kind(
        ERROR, POSSIBLE, "ComfyUI crashed in native code",
        "A library or the driver took the process down, and the log does not say why.",
        "Install the newest Arc graphics driver, restart, and run the self-test in the XPU sidebar.",
    ),
    "pack-error": Kind(
        WARNING, POSSIBLE, "An error arose in {pack}",
        "It is none of the known faults of Intel GPUs.",
        UPDATE_PACK,
    ),
}  # fmt: skip

SET_UP = {
    "no-intel-gpu": Kind(INFO, CONFIRMED, "No Intel GPU was found, so there is nothing to check", "", NOTHING),
    "no-intel-gpu/old": Kind(INFO, CONFIRMED, "{gpu} is older than Arc, so there is nothing to check", "", NOTHING),
    "other-gpu": Kind(
        INFO, CONFIRMED, "ComfyUI uses another maker's GPU",
        "This torch is built for {other}, and leaves {gpu} alone.",
        "Nothing needs doing. To use the Intel GPU, make a second installation of ComfyUI with torch's XPU build.",
    ),
    "xpu-missing/wheel": Kind(
        ERROR, CONFIRMED, "This torch cannot use Intel GPUs",
        "torch {torch} is not the XPU build, so ComfyUI cannot use {gpu}. Its complaints about CUDA or NVIDIA are "
        "misleading. Installing a node pack or updating ComfyUI can swap torch like this.",
        "Install the XPU build. " + RUN,
    ),
    "xpu-missing/maybe-wheel": Kind(
        ERROR, LIKELY, "torch found no GPU, and is probably the wrong build",
        "ComfyUI asks for CUDA whenever torch offers no Intel GPU, so its complaint is misleading. The usual cause is "
        "a CPU or CUDA build of torch.",
        "If that computer's GPU is Intel's, install torch's XPU build. " + RUN,
    ),
    "xpu-missing/no-torch": Kind(
        ERROR, CONFIRMED, "torch is not installed in this Python",
        "Either this is not the Python that runs ComfyUI, or its installation is unfinished.",
        "Run the doctor with ComfyUI's own Python. If this is the one, install torch. " + RUN,
    ),
    "xpu-missing/no-device": Kind(
        ERROR, CONFIRMED, "torch sees no Intel GPU",
        "The GPU is hidden by a device selector, or its driver is missing, or on Linux this user may not open it.",
        USE_DOCTOR + ": it tells these apart.",
    ),
    "xpu-missing/explained": Kind(
        ERROR, CONFIRMED, "torch sees no Intel GPU",
        "This follows from another finding: {reason}.",
        "Follow that finding's fix, and start ComfyUI again.",
    ),
    "xpu-missing/unexplained": Kind(
        ERROR, POSSIBLE, "torch cannot start the Intel GPU",
        "This is the XPU build of torch, and no setting hides a GPU. The driver may be missing, or older than torch "
        "needs.",
        NEW_DRIVER,
    ),
    "torch-broken": Kind(
        ERROR, CONFIRMED, "torch does not load",
        "Importing it in a fresh process failed, so ComfyUI cannot start.",
        "Reinstall it. " + RUN,
    ),
    "torch-broken/dll": Kind(
        ERROR, POSSIBLE, "torch does not load",
        "Windows could not load one of its libraries. The installation may be damaged, or Microsoft's Visual C++ "
        "runtime may be missing. The log does not show which GPU that computer has.",
        "Install the newest Visual C++ Redistributable. If that fails, and the GPU is Intel's, reinstall torch. " + RUN,
    ),
    "torch-broken/other": Kind(
        ERROR, CONFIRMED, "torch does not load",
        "Importing it in a fresh process failed, so ComfyUI cannot start. No Intel GPU is involved.",
        "Reinstall torch as ComfyUI's README describes for your hardware.",
    ),
    "torch-old": Kind(
        WARNING, CONFIRMED, "torch {torch} is too old for Intel GPUs",
        "Before 2.7 it has no fused attention there, and can fail where an integrated GPU sits beside a card.",
        "Upgrade it. " + RUN,
    ),
    "probe-crashed": Kind(
        ERROR, CONFIRMED, "Intel's {step} driver crashes or hangs",
        "Asked for its GPUs in a separate process, it {text}. It would do the same to ComfyUI.",
        "Restart the computer. If that does not help, reinstall Intel's graphics driver.",
    ),
    "runtime-mismatch": Kind(
        ERROR, LIKELY, "torch loads another copy of Intel's runtime than its own",
        "The copy in {folder} comes first. A oneAPI shell (setvars) does this. torch brings its own runtime, and needs "
        "no oneAPI installation.",
        "Remove any line with setvars or oneapi-vars from the script that starts ComfyUI and from your shell's "
        "profile, take that folder out of {path}, and start ComfyUI from a new window.",
    ),
    "runtime-mismatch/pin": Kind(
        ERROR, CONFIRMED, "Intel's runtime is not the version that torch needs",
        "torch was built for SYCL runtime {pinned}, and this Python holds {installed}.",
        RUN,
    ),
    "oneapi-shell": Kind(
        INFO, CONFIRMED, "This is a oneAPI shell",
        "torch brings its own runtime. The shell's can take its place after the next update of either.",
        "Remove any line with setvars or oneapi-vars from the script that starts ComfyUI.",
    ),
    "ipex-leftover": Kind(
        WARNING, LIKELY, "Intel Extension for PyTorch is still installed",
        "ComfyUI no longer uses it. It fits just one version of torch, and can stop any other from starting.",
        "Remove it. " + RUN,
    ),
    "driver-missing/windows": Kind(
        ERROR, CONFIRMED, "{gpu} has no working compute driver",
        "Windows lists the GPU, and Level Zero, which torch needs, does not.",
        NEW_DRIVER,
    ),
    "driver-missing/linux": Kind(
        ERROR, LIKELY, "{gpu} has no working compute driver",
        "Linux lists the GPU, and Level Zero, which torch needs, does not. Its driver is missing or older than the "
        "GPU.",
        "Install Intel's compute runtime and the Level Zero loader. On Ubuntu, with Intel's graphics packages "
        "enabled, run:",
    ),
    "driver-missing/kernel": Kind(
        ERROR, LIKELY, "Linux has no kernel driver for {gpu}",
        "Neither xe nor i915 holds it. The kernel may be older than the GPU, or the GPU is set aside for a virtual "
        "machine.",
        "Update to your distribution's newest kernel and firmware, and restart the computer.",
    ),
    "render-permission": Kind(
        ERROR, CONFIRMED, "This user may not open the GPU",
        "{node} is closed to this user, or missing in this container.",
        "In Docker, add --device /dev/dri. Otherwise run this, then log out and in again:",
    ),
    "wsl": Kind(
        INFO, CONFIRMED, "This is WSL",
        "The GPU comes through Windows' driver, and needs Intel's compute runtime inside Linux as well.",
        "Keep both up to date.",
    ),
    "wsl/no-gpu": Kind(
        INFO, POSSIBLE, "No Intel GPU is visible in WSL",
        "WSL shows one only with Intel's driver in Windows and Intel's compute runtime inside Linux.",
        "If this computer has one, update its Windows driver. Then, on Ubuntu with Intel's graphics packages enabled, "
        "run:",
    ),
    "loader-old": Kind(
        WARNING, LIKELY, "The Level Zero loader is too old",
        "Version {version} lacks calls that torch's runtime makes.",
        "Install a current Level Zero loader (libze1) from Intel's graphics packages.",
    ),
    "opencl-missing": Kind(
        WARNING, LIKELY, "Intel's OpenCL driver is missing",
        "oneDNN, which does torch's matrix products and convolutions, compiles through OpenCL even on Level Zero.",
        "On Windows, reinstall Intel's graphics driver. On Ubuntu or Debian, install the package intel-opencl-icd.",
    ),
    "lts-driver": Kind(
        INFO, LIKELY, "This is probably Intel's long-term support driver",
        "Build {build} belongs to that branch. Other software has met wrong sums, missing bf16 and lost work on it. "
        "None of that has been shown for torch.",
        "Run the self-test in the XPU sidebar. XPU Safe works round any of these defects that it finds.",
    ),
    "gpu-unsupported": Kind(
        WARNING, CONFIRMED, "torch does not support this GPU",
        "It is older than Arc. Some operations may fail or be very slow.",
        "Use an Arc GPU, or add --cpu to the command that starts ComfyUI.",
    ),
    "integrated-gpu-in-use": Kind(
        WARNING, CONFIRMED, "ComfyUI uses the integrated GPU, not the Arc card",
        "torch runs on {gpu}, though {card} is far faster. {reason}",
        "Unless you meant this, remove ZE_AFFINITY_MASK and the device selector from the script that starts ComfyUI. "
        "torch then picks the card by itself, once the card's driver works.",
    ),
    "mixed-generations": Kind(
        INFO, CONFIRMED, "An A-series card runs beside a newer GPU",
        "The runtime then drives both through its newer adapter, which is not the A-series default.",
        "If the A-series card misbehaves, put this in the script that starts ComfyUI:",
    ),
    "unproved": Kind(
        INFO, CONFIRMED, "The GPU was not tested, because it was in use",
        "torch lists it, but only a real operation proves a GPU.",
        "Check again when no job is running.",
    ),
    "other-intel-patch": Kind(
        INFO, CONFIRMED, "{pack} also changes how ComfyUI uses the Intel GPU",
        "{effect}",
        "If a fault has no other explanation, try once without it.",
    ),
}  # fmt: skip

SETTINGS = {
    "selector-invalid": Kind(
        ERROR, CONFIRMED, "The device selector leaves torch no GPU",
        "ONEAPI_DEVICE_SELECTOR is {given}: {reason}. torch then blames the driver, or CUDA.",
        SET_SELECTOR,
    ),
    "selector-invalid/repaired": Kind(
        WARNING, CONFIRMED, "The device selector is wrong, and XPU Safe repairs it at each start",
        "ONEAPI_DEVICE_SELECTOR is {given}: {reason}. ComfyUI runs with {effective} instead; other programs do not.",
        SET_SELECTOR,
    ),
    "selector-opencl": Kind(
        INFO, CONFIRMED, "The device selector names OpenCL, to no effect",
        "It is {given}. torch uses Level Zero alone, so this gives it the same GPUs as {effective}.",
        "It is harmless. " + SET_SELECTOR,
    ),
    "affinity-mask": Kind(
        ERROR, CONFIRMED, "ZE_AFFINITY_MASK hides every GPU",
        "It is {value}, which names no GPU here. They count from 0.",
        UNSET,
    ),
    "variable-harmful": Kind(WARNING, LIKELY, "{name} is set, and can do harm", "{effect}", UNSET),
    "variable-needless": Kind(INFO, CONFIRMED, "{name} is set, and is not needed", "{effect}", UNSET),
    "flag-harmful": Kind(WARNING, CONFIRMED, "{flag} hurts on an Intel GPU", "{effect}", REMOVE_FLAG),
    "flag-needless": Kind(INFO, LIKELY, "{flag} may not do what you want on an Intel GPU", "{effect}", REMOVE_FLAG),
    "flag-dropped": Kind(
        ERROR, CONFIRMED, "ComfyUI does not know {flag}",
        "{effect} It refuses to start with a flag that it does not know.",
        REMOVE_FLAG,
    ),
    "flag-dropped/soon": Kind(
        INFO, CONFIRMED, "Newer versions of ComfyUI have dropped {flag}",
        "After an update, ComfyUI will refuse to start with it.",
        REMOVE_FLAG,
    ),
    "last-start": Kind(
        INFO, CONFIRMED, "This report includes the settings of ComfyUI's last start",
        "Its flags and variables differ from this window's.",
        "After you change the start script, start ComfyUI once before you check again.",
    ),
}  # fmt: skip

HISTORY = {
    "changed": Kind(
        INFO, POSSIBLE, "Something has changed since a job last finished well",
        "Since {date}: {changes}.",
        "If the trouble began then, undo that change first.",
    ),
    "self-test-failed": Kind(
        WARNING, CONFIRMED, "The self-test found operations that fail on {device}",
        "{checks}.",
        "XPU Safe works round those that it lists as rules. Install the newest Arc graphics driver and torch, and test "
        "again.",
    ),
    "self-test-failed/device": Kind(
        ERROR, CONFIRMED, "The self-test could not compute on {device}",
        "Its simplest checks failed, so the rest were not run.",
        "Mend the other findings first. If there are none, restart the computer and reinstall the graphics driver.",
    ),
    "not-intel": Kind(
        INFO, CONFIRMED, "This log is not from an Intel GPU",
        "ComfyUI ran on {device}, so no fault of Intel's applies.",
        "Look for help with that hardware, or with the node that failed.",
    ),
    "nothing-known": Kind(
        INFO, CONFIRMED, "The log shows no known fault of Intel GPUs",
        "A freeze can leave no line at all. It usually means that memory ran out.",
        "Give the whole console, from ComfyUI's start to the failure. " + USE_DOCTOR + ".",
    ),
}  # fmt: skip

KINDS = FAULTS | SET_UP | SETTINGS | HISTORY
