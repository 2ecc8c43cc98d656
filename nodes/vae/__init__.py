"""Safe decode and encode."""

from __future__ import annotations

from comfy_api.latest import io

from .nodes import XPUSafeVAE, XPUSafeVAEDecode, XPUSafeVAEEncode
from .wan_wrapper import XPUSafeWanVideoDecode

NODES: list[type[io.ComfyNode]] = [XPUSafeVAEDecode, XPUSafeVAEEncode, XPUSafeVAE, XPUSafeWanVideoDecode]
