"""Whether this ComfyUI can carry the pack, and which parts it could not. Imports on any ComfyUI."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from ...xpu.versions import numbers

OLDEST = "0.16.3"

log = logging.getLogger(__name__)

# Part name to its error, for the sidebar.
failures: dict[str, str] = {}


def host_version() -> str | None:
    try:
        from comfyui_version import __version__
    except ImportError:
        return None
    return str(__version__)


def refusal() -> str | None:
    """Why the pack must stay off altogether, if it must."""
    version = host_version()
    if version and numbers(version) < numbers(OLDEST):
        cause = f"it needs ComfyUI {OLDEST} or newer, and this is {version}. Update ComfyUI"
    else:
        try:
            from comfy_api.latest import ComfyExtension, io  # noqa: F401
        except ImportError:
            cause = f"this ComfyUI lacks the node interface of {OLDEST}. Update both ComfyUI and XPU Safe"
        else:
            return None
    return f"XPU Safe is off: {cause}. Until then ComfyUI runs as it does without the pack, and doctor.py still works."


@contextlib.contextmanager
def tolerated(part: str, consequence: str) -> Iterator[None]:
    """Reports an error in one part, and lets the others go on."""
    try:
        yield
    except Exception as error:
        if part not in failures:
            log.warning(
                "XPU Safe: one part does not work on ComfyUI %s, so %s. The rest of the pack works. "
                "Update XPU Safe and install its requirements.txt.",
                host_version(),
                consequence,
                exc_info=True,
            )
        failures[part] = f"{type(error).__name__}: {error}"
