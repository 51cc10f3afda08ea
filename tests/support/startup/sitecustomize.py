"""Spares a test job the garbage collections that are about a quarter of the cost of its start and end.

Importing torch makes a great many objects that live for good, and Python looks through them again and again: while they
are made, and at exit. In between, the collector runs as always.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

_LARGE_PACKAGES = {"torch", "torch._dynamo", "transformers", "lightning"}


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        import atexit
        import gc

        if not gc.isenabled():
            return super().exec_module(module)
        if module.__name__ == "torch":
            atexit.register(gc.freeze)
        gc.disable()
        try:
            return super().exec_module(module)
        finally:
            # This pair moves every object to the oldest generation without looking at it.
            gc.freeze()
            gc.unfreeze()
            gc.enable()


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in _LARGE_PACKAGES else None
        if spec is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
