"""What the engine needs to know of a device: its memory, its limits and its errors."""
