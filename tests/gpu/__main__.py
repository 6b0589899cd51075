"""Runs Python on a real GPU if there is one, and on the simulated one otherwise.

    python -m tests.gpu -m pytest tests/gpu
    python -m tests.gpu train.py

On the simulation, a race in the command or in any of its children makes it fail.
"""

import os
import runpy
import subprocess
import sys

from tests.gpu import build
from tests.gpu.races import watching


def _say(text):
    print(text, file=sys.stderr, flush=True)


def _run_on_hardware(command):
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} is built for a GPU and finds none, and the simulation needs a CPU "
            "build. Install one, from PyTorch or from conda-forge."
        )
    count, name = torch.cuda.device_count(), torch.cuda.get_device_name()
    _say(f"Running on a real GPU: {count} x {name}, torch {torch.__version__}.")
    os.execv(sys.executable, command)


def _run_on_simulation(command, version):
    try:
        os.environ["SIMCUDA_LIBRARY"] = str(build.library())
    except build.BuildError as error:
        sys.exit(str(error))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(build.SIMULATION), os.environ.get("PYTHONPATH")])
    )
    _say(f"Running on the simulated GPU, since torch {version} has no CUDA. It checks order, and not speed.")
    with watching() as races:
        status = subprocess.run(command).returncode
    if races:
        _say("\n".join(["The simulated GPU reported races:", *races]))
    # A shell reports death by a signal this way.
    sys.exit(128 - status if status < 0 else status or bool(races))


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    command = [sys.executable, *sys.argv[1:]]
    release = runpy.run_path(str(build.torch_folder() / "version.py"))  # Far quicker than importing torch.
    if release["cuda"] or release["hip"]:
        _run_on_hardware(command)
    else:
        _run_on_simulation(command, release["__version__"])


main()
