"""A signal to a job's whole process group spares its data-loader workers, however they were started."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.engines.faults.disk import until
from tests.engines.faults.states import gone

JOB = """
import multiprocessing, os, signal, sys, time

if __name__ == "__main__":
    import torch, engines

    multiprocessing.set_start_method(sys.argv[1])

    def other_child_can_be_stopped():
        child = multiprocessing.Process(target=time.sleep, args=[30])
        child.start()
        while child.is_alive():  # Python drops a signal that comes in the instant of a fork.
            child.terminate()
            child.join(0.1)
        assert child.exitcode == -signal.SIGTERM

    other_child_can_be_stopped()  # Leaves a fork server that is older than the Checkpointer.
    with engines.Checkpointer(sys.argv[2], save_on_signal=True) as ckpt:
        batches = iter(torch.utils.data.DataLoader(range(1000), num_workers=1))
        for step in (1, 2):  # While the worker starts, and while it works.
            print("ready", flush=True)
            input()
            assert len([next(batches) for _ in range(8)]) == 8
            assert ckpt.maybe_save(step, {"w": torch.ones(1)})
        (worker,) = multiprocessing.active_children()
        other_child_can_be_stopped()
        print(worker.pid, flush=True)
        input()
"""


@pytest.mark.parametrize(
    "method", ["forkserver", *(pytest.param(method, marks=pytest.mark.slow) for method in ("fork", "spawn"))]
)
def test_workers_live_to_the_last_save_and_no_longer_than_their_rank(tmp_path, method):
    (tmp_path / "job.py").write_text(JOB)
    command = [sys.executable, tmp_path / "job.py", method, tmp_path / "run"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as job:
        try:
            for number in (signal.SIGTERM, signal.SIGUSR1):
                assert job.stdout.readline() == "ready\n"
                os.killpg(job.pid, number)
                print(file=job.stdin, flush=True)
            worker = int(job.stdout.readline())
            children = [child.pid for child in psutil.Process(job.pid).children(recursive=True)]
        finally:
            job.kill()
    assert worker in children
    until(lambda: all(map(gone, children)))
    assert len(list(tmp_path.glob("run/*/manifest.json"))) == 2
