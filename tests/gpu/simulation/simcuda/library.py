"""The compiled part of the simulation: its counters, and the races that it reports."""

import collections
import ctypes
import os
import sys
import traceback
from pathlib import Path

native = ctypes.CDLL(os.environ["SIMCUDA_LIBRARY"], ctypes.RTLD_GLOBAL)
native.sim_counts.restype = ctypes.c_char_p
native.sim_has_context.restype = ctypes.c_bool
native.sim_set_capacity.argtypes = [ctypes.c_int64]
native.sim_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
native.sim_unregister.argtypes = [ctypes.c_void_p]

faults = []
"""The races of this process. They also go to the file that SIMCUDA_LOG names, which tests watch."""


def counts():
    """The totals since the process started."""
    lines = (line.rpartition("=") for line in native.sim_counts().decode().splitlines())
    return collections.Counter({key: int(value) for key, _, value in lines})


def reset_peaks():
    native.sim_reset_peaks()


def set_capacity(size):
    """An allocation that takes this process above `size` bytes of device memory raises OutOfMemoryError."""
    native.sim_set_capacity(size)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _report(text):
    frames = [(Path(frame.filename), frame.lineno) for frame in reversed(traceback.extract_stack())]
    places = [
        f"{path.parent.name}/{path.name}:{line}"
        for path, line in frames
        if path.parent.name != "simcuda" and path.name != "contextlib.py"
    ]
    faults.append(f"{text.decode()} [{' < '.join(places[:6])}]")
    if path := os.environ.get("SIMCUDA_LOG"):
        with open(path, "a") as log:
            log.write(f"{faults[-1]}\n")
    else:
        print(faults[-1], file=sys.stderr)


def register_kernels():
    native.sim_install(_report)
