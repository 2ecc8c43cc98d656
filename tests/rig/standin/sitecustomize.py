"""Makes the installed torch pose as an XPU build in the pack's child processes, and keeps ComfyUI on the CPU."""

import importlib.abc
import importlib.util
import sys


class AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name, then):
        self.name, self.then = name, then

    def find_spec(self, name, path, target=None):
        if name != self.name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), self.then(module))
        return spec


sys.meta_path.insert(0, AfterImport("comfy.cli_args", lambda module: setattr(module.args, "cpu", True)))
if any(argument.endswith("child.py") for argument in sys.orig_argv):
    sys.meta_path.insert(0, AfterImport("torch", lambda _: importlib.import_module("posing_torch")))
