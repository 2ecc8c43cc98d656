"""Facts about the machine. Only `accelerator` imports torch at the top."""
