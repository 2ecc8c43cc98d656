"""Plain Python and torch. Nothing here imports ComfyUI."""
