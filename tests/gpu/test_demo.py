"""The job of `make demo`, under torchrun: it is killed on the device, and resumes."""

import os
import subprocess
import sys
from pathlib import Path

from tests.gpu.support import up_to

DEMO = Path(__file__).parents[2] / "docs/examples/demo.py"


def demo(*arguments, **environment):
    command = [sys.executable, DEMO, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_killed_job_resumes_bit_equal():
    output = demo("--ranks", up_to(2), up_to(2))
    assert f"Resuming on {up_to(2)} GPU rank" in output
    assert "the largest difference is 0.0e+00" in output
    assert "equal, bit for bit" in output


def test_with_one_gpu_its_three_ranks_run_on_the_cpu():
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    output = demo(CUDA_VISIBLE_DEVICES=first)
    assert "Resuming on 3 CPU ranks" in output
    assert "The losses agree" in output
