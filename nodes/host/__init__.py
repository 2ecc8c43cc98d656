"""The one seam with ComfyUI. No other package imports its internals, and `contract` lists all that this one uses."""
