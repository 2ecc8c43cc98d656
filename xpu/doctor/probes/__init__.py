"""Asks the system, Level Zero, OpenCL and torch about the GPUs. Native code runs only in child processes."""
