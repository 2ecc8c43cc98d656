"""Runs the tests on the real ComfyUI, and first fetches what they need: `python scripts/test.py [pytest args]`."""

from __future__ import annotations

import subprocess
import sys

import workbench

if __name__ == "__main__":
    # Not `-m pytest`, which would put the pack's `nodes` on the import path, in front of ComfyUI's.
    launcher = "import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())"
    sys.exit(subprocess.call([workbench.python(), "-c", launcher, *sys.argv[1:]], cwd=workbench.PACK))
