"""Builds dist/xpu-safe.zip, the files that the ComfyUI registry would ship. Unpack it into a folder in custom_nodes."""

from __future__ import annotations

import subprocess
import zipfile
from pathlib import Path

import workbench


def tracked(checkout: Path, *options: str) -> set[str]:
    listing = subprocess.check_output(("git", "ls-files", "-z", *options), cwd=checkout, encoding="utf-8")
    return set(listing.split("\0")) - {""}


def build(checkout: Path, target: Path) -> Path:
    """What git tracks, less what .comfyignore names."""
    shipped = tracked(checkout) - tracked(checkout, "--cached", "--ignored", "--exclude-from=.comfyignore")
    target.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted(shipped):
            archive.write(checkout / name, name)
    return target


if __name__ == "__main__":
    print(build(workbench.PACK, workbench.PACK / "dist" / "xpu-safe.zip"))
