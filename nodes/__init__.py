"""Everything that knows ComfyUI: nodes, routes and hooks."""
