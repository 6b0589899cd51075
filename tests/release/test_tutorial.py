"""The tutorial's scripts, run as printed and in its order."""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from engines.testing import run_ranks

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
PLAIN, RESUMING, SHARDED, USING = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.S | re.M)


def play(folder, script, last_step):
    os.chdir(folder)
    names, sleep = {}, time.sleep

    def pause(seconds):
        if sys._getframe(1).f_globals is not names:
            sleep(seconds)
        elif names["step"] == last_step:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    time.sleep = pause
    with open(f"printed-{dist.get_rank()}", "w") as file, contextlib.redirect_stdout(file):
        exec(script, names)


def run(folder, script, ranks=1, killed_at=None):
    folder.mkdir(exist_ok=True)
    run_ranks(play, ranks, folder, script, killed_at, killed=killed_at is not None)
    return (folder / "printed-0").read_text().splitlines()


def losses(lines):
    return [float(line.split()[-1]) for line in lines]


def test_the_killed_job_goes_on_to_the_last_digit(tmp_path):
    expected = run(tmp_path, PLAIN)
    assert run(tmp_path, RESUMING, killed_at=37) == expected[:37]
    assert run(tmp_path, RESUMING) in (expected[30:], expected[20:])


@pytest.mark.slow
def test_three_ranks_go_on_where_two_were_killed(tmp_path):
    expected = losses(run(tmp_path / "unbroken", SHARDED))
    run(tmp_path, SHARDED, ranks=2, killed_at=57)
    found = losses(run(tmp_path, SHARDED, ranks=3))
    assert len(found) in (50, 60)
    assert found == pytest.approx(expected[-len(found) :], rel=1e-3)
    assert losses(run(tmp_path, USING)) == pytest.approx([16], abs=1)
