"""With this folder on PYTHONPATH, `import torch` brings the simulated GPU, in child processes too."""

import importlib.machinery
import sys


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_with_device(module):
            # torch asks for its CUDA hooks once, while it is imported, so the library must be loaded first.
            import simcuda

            execute(module)
            simcuda.install()

        spec.loader.exec_module = execute_with_device
        return spec


sys.meta_path.insert(0, _Finder())
