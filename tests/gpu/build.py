"""Compiles the simulated device against the torch that is installed, once."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SIMULATION = Path(__file__).with_name("simulation")
SOURCES = SIMULATION / "native"


class BuildError(Exception):
    """The simulated device cannot be compiled on this machine."""


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).resolve().parent


def library():
    """The path of the compiled device. Checkouts that share a torch and these sources share the file."""
    torch = torch_folder()
    digest = hashlib.sha256(bytes(torch))
    for source in (torch / "version.py", *sorted(SOURCES.iterdir())):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zero-ckpt")
    cache.mkdir(parents=True, exist_ok=True)
    path = cache / f"simcuda-{digest.hexdigest()[:16]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _compile(torch, path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


def _compile(torch, output):
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise BuildError(
            f"The simulated GPU needs a C++20 compiler, and {compiler} was not found. "
            "Install g++, or name another compiler in CXX."
        )
    print("Compiling the simulated GPU. This is done once, and takes about a minute.", file=sys.stderr)
    # conda's torch keeps its headers and libraries in the environment's own folders.
    headers = [torch / "include", torch / "include/torch/csrc/api/include", Path(sys.base_prefix, "include")]
    libraries = [torch / "lib", Path(sys.base_prefix, "lib")]
    command = [compiler, "-std=c++20", "-O0", "-shared", "-fPIC", "-w", SOURCES / "device.cpp", "-o", output]
    command += [f"-I{folder}" for folder in headers]
    command += [flag for folder in libraries for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    if subprocess.run([*command, "-lc10", "-ltorch_cpu"]).returncode:
        raise BuildError(f"{compiler} could not compile the simulated GPU against the torch in {torch}.")
