"""What is installed, read from files alone: nothing here loads torch."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import re
import sys
from pathlib import Path

from ... import environment
from ..launch import PACK

RUNTIME_FILES = ("sycl[0-9]*.dll", "ur_loader.dll") if sys.platform == "win32" else ("libsycl.so*", "libur_loader.so*")
SEARCH_PATH, SEPARATOR = ("PATH", ";") if sys.platform == "win32" else ("LD_LIBRARY_PATH", ":")
RUNTIME_PACKAGES = ("intel-sycl-rt", "intel-cmplr-lib-ur")


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _assigned_version(path: Path) -> str | None:
    try:
        match = re.search(rb"^_*version_* = ['\"](.+)['\"]", path.read_bytes(), re.MULTILINE)
    except OSError:
        return None
    return match[1].decode(errors="replace") if match else None


def versions(comfyui: str | None) -> dict[str, str | None]:
    torch = importlib.util.find_spec("torch")
    requirements = importlib.metadata.requires("torch") if package_version("torch") else None
    pin = re.search(r"intel[-_]sycl[-_]rt ?\(?== ?([\d.]+)", " ".join(requirements or ()))
    return {
        "os": platform.platform(),
        "python": platform.python_version(),
        "comfyui": _assigned_version(Path(comfyui, "comfyui_version.py")) if comfyui else None,
        "xpu_safe": _assigned_version(PACK / "pyproject.toml") or package_version("xpu-safe"),
        "torch": _assigned_version(Path(torch.origin).with_name("version.py")) if torch and torch.origin else None,
        "sycl_pinned": pin[1] if pin else None,
        "sycl_installed": package_version("intel-sycl-rt") if pin else None,
        "ipex": package_version("intel-extension-for-pytorch"),
    }


def _runtime_folders() -> set[Path]:
    """Where this Python's own copy of Intel's runtime lies."""
    packages = (importlib.metadata.distribution(name) for name in RUNTIME_PACKAGES if package_version(name))
    files = ((package, file) for package in packages for file in package.files or ())
    return {Path(str(p.locate_file(file))).resolve().parent for p, file in files if any(map(file.match, RUNTIME_FILES))}


def foreign_runtime(loaded: list[str] | None) -> str | None:
    """A folder whose Intel runtime torch loaded in place of its own; or would load, where `loaded` is not known."""
    if loaded is None:
        listed = (Path(entry) for entry in (environment.get(SEARCH_PATH) or "").split(SEPARATOR) if entry)
        folders = [folder for folder in listed if any(any(folder.glob(name)) for name in RUNTIME_FILES)]
    else:
        folders = [Path(library).parent for library in loaded]
    own = _runtime_folders() if folders else set()
    foreign = (
        f for f in folders if f.resolve() not in own and not f.resolve().is_relative_to(Path(sys.prefix).resolve())
    )
    return next(map(str, foreign), None)


def runtime_version(foreign_folder: str | None) -> str | None:
    """The version of the SYCL runtime in that folder, such as .../compiler/2025.1/lib, or else of this Python's."""
    if foreign_folder is None:
        return package_version("intel-sycl-rt")
    match = re.search(r"\b20\d\d\.\d+(?:\.\d+)?", str(Path(foreign_folder).resolve()))
    return match[0] if match else "unknown"
