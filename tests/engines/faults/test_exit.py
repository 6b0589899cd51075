"""However a job ends, its saves are finished, or its exit status says that they were not."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import Disk, until
from tests.engines.faults.launching import REPOSITORY, reports, torchrun
from tests.engines.faults.states import BACKGROUND, contents, debris, gone, make, rank, resumed, writer_of

OWN, FULL = "ValueError: the user's own", "No space left on device"
# The exit status, whether step 1 is there, and what stderr says.
ENDINGS = {
    "falls_off": (0, True, []),
    "raises": (1, True, [OWN]),
    "exits": (3, True, []),
    "ctrl_c": (-signal.SIGINT, True, ["KeyboardInterrupt"]),
    "destroys_the_group": (0, True, []),
    "fails": (1, False, [FULL, "an earlier exit handler ran"]),
    "ctrl_c_in_the_save": (-signal.SIGINT, True, ["KeyboardInterrupt"]),
    "ctrl_c_in_the_exit": (0, True, ["Ctrl-C again"]),
    "ctrl_c_until_it_gives_up": (1, False, ["interrupted"]),
    "dropped": (0, True, []),
    "saves_in_an_exit_handler": (0, True, []),
    "saves_on_a_thread": (0, True, []),
    "in_a_child_process": (0, True, []),
    "fails_and_exits_with_zero": (1, False, [FULL]),
    "fails_and_raises": (1, False, [OWN, FULL]),
    "fails_dropped": (1, False, [FULL]),
    "fails_in_a_child_process": (1, False, [FULL]),
    "fails_on_the_other_rank": (1, False, [FULL, "rank 1"]),
    "fails_and_is_handled": (0, False, [FULL]),
}
CASES = [
    *(f"{ending}-pinned" for ending in ENDINGS),
    *(f"{ending}-decoupled" for ending in list(ENDINGS)[:6]),
    "ctrl_c_in_the_save-fast",
    "ctrl_c_in_the_save-torch",
]


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    home = tmp_path_factory.mktemp("endings")
    command = [sys.executable, "-m", "tests.engines.faults.endings", home, *CASES]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    return home


@pytest.mark.parametrize("case", CASES)
def test_ending(endings, case):
    home, (status, saved, said) = endings / case, ENDINGS[case.split("-")[0]]
    for number, found in enumerate(reports(home, "status")):
        stderr = (home / f"stderr-{number}").read_text()
        assert found == status, stderr
        assert all(text in stderr for text in said) if said else not stderr, stderr
    assert contents(home / "run") == ({1: 1} if saved else {})
    assert not saved or os.listdir(home / "run") == ["step-00000001"]


def _trainers_killed(home, unstaged=None):
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="decoupled", keep_last=1) as ckpt:
        ckpt.save(1, make(1)).wait()
        (home / f"writer-{rank()}").write_text(str(writer_of(ckpt)))
        dist.barrier()
        if rank() == unstaged:
            ckpt._saver.choice.engine.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        if unstaged is None:
            disk.hold()
        ckpt.save(2, make(2)).wait_staged()
        os.kill(os.getpid(), signal.SIGKILL)


def release_later(home, world):
    timer = threading.Timer(0.4, lambda: [Disk(home, number).mend() for number in range(world)])
    timer.start()
    return timer


@pytest.mark.parametrize("restart", ["resumes", "saves"])
def test_a_staged_save_outlives_all_trainers(tmp_path, restart):
    assert run_ranks(_trainers_killed, 2, tmp_path, killed=True) == [None, None]
    writers = reports(tmp_path, "writer")
    assert contents(tmp_path / "run") == {1: 1} and not any(map(gone, writers))
    timer = release_later(tmp_path, 2)
    if restart == "resumes":
        assert resumed(tmp_path / "run", own=False) == (2, 2, [])
    with engines.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(0, make(3))
        assert (ckpt.steps(), debris(tmp_path / "run")) == ([2, 0], [])
    timer.join()
    until(lambda: all(map(gone, writers)))


@pytest.mark.parametrize("unstaged", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_restart_waits_only_seconds_for_a_save_that_cannot_finish(tmp_path, unstaged):
    assert run_ranks(_trainers_killed, 2, tmp_path, unstaged, killed=True) == [None, None]
    started = time.monotonic()
    assert resumed(tmp_path / "run", own=False) == (1, 1, [])
    assert time.monotonic() - started < 15
    until(lambda: all(map(gone, reports(tmp_path, "writer"))))


def _stuck_writer_is_orphaned(home):
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="decoupled", timeout=2) as ckpt:
        gate = disk.hold()
        ckpt.save(1, make(1))
        (home / "writer-0").write_text(str(disk.reached(gate)))
        os.kill(os.getpid(), signal.SIGKILL)


def test_an_orphaned_writer_that_is_stuck_exits(tmp_path):
    run_ranks(_stuck_writer_is_orphaned, 1, tmp_path, killed=True)
    (writer,) = reports(tmp_path, "writer")
    try:
        until(lambda: gone(writer), 10)
    finally:
        Disk(tmp_path).mend()


@pytest.mark.slow
def test_torchrun_restarts_from_the_save_that_its_workers_left_staged(tmp_path):
    with torchrun("killed_and_restarted", tmp_path, "--max-restarts=1") as agent:
        assert agent.wait(200) == 0
    assert reports(tmp_path, "resumed") == [[2, 2], [2, 2]]
    assert (contents(tmp_path / "run"), debris(tmp_path / "run")) == ({1: 1, 2: 2, 3: 3}, [])
    # A writer with no trainer looks for the commit only once a second.
    until(lambda: all(map(gone, reports(tmp_path, "writer"))), 10)


@pytest.mark.parametrize("writer", BACKGROUND)
def test_leaving_the_block_flushes(disk, writer):
    disk.slow(0.1)
    with pytest.raises(KeyboardInterrupt), engines.Checkpointer(disk.root, writer=writer) as ckpt:
        ckpt.save(1, make(1))
        raise KeyboardInterrupt
    assert contents(disk.root) == {1: 1}
