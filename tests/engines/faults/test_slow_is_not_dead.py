"""Between machines, where no process table helps: a pause is waited out, and a death is still found."""

import ctypes
import errno
import json
import os
import signal
import subprocess
import time

import pytest
import torch.distributed as dist

import engines
from engines.builtin.decoupled import engine as decoupled
from engines.catalog import liveness
from engines.commit import lifeline
from engines.saving import run
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, MANIFEST, Disk, until
from tests.engines.faults.launching import reports
from tests.engines.faults.states import contents, debris, folder, gone, make, rank, resumed, writer_of
from tests.rigs.machines import become_machine

slow = pytest.mark.slow
PAUSE = 4
_IMPATIENT = "import engines.catalog.liveness as l; l.BEAT_SECONDS, l.SILENCE_SECONDS = 1, 2"


def own_machine():
    """Silence counts after 3 s here, so a pause of `PAUSE` stands for one of well over 10 s."""
    exec(_IMPATIENT, {})
    decoupled._START = f"{_IMPATIENT}; {decoupled._START}"
    become_machine(f"node{rank()}")


def _pauses(home, writer, how, victim):
    own_machine()
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer=writer, keep_last=1) as ckpt:
        ckpt.save(1, make(1)).wait()
        gate = rank() == victim and disk.hold("fsync")
        saving = ckpt.save(2, make(2))
        if gate:
            disk.reached(gate)
            if how == "gil":
                ctypes.PyDLL(None).sleep(PAUSE)
            elif how == "stop":
                pids = f"{os.getpid()} {writer_of(ckpt) if writer == 'decoupled' else ''}"
                subprocess.run(f"kill -STOP {pids}; sleep {PAUSE}; kill -CONT {pids}", shell=True, check=True)
            disk.mend()
        saving.wait()
        return ckpt.steps(), debris(disk.root)


@pytest.mark.parametrize(
    ("writer", "how", "victim"),
    [
        ("pinned", "gil", 1),
        pytest.param("pinned", "stop", 0, marks=slow),
        pytest.param("decoupled", "stop", 1, marks=slow),
        pytest.param("decoupled", "gil", 0, marks=slow),
    ],
)
def test_a_paused_rank_is_waited_for(tmp_path, writer, how, victim):
    assert run_ranks(_pauses, 2, tmp_path, writer, how, victim) == [([2], [])] * 2


def meet_again_over_tcp():
    """As without torchrun: rank 0 serves the store."""
    own = rank()
    server = None if own else dist.TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
    dist.broadcast_object_list(port := [server and server.port])
    dist.barrier()
    dist.destroy_process_group()
    store = server or dist.TCPStore("127.0.0.1", port[0], 2)
    dist.init_process_group("gloo", store=store, rank=own, world_size=2)


def _waits_in_the_store(home):
    meet_again_over_tcp()
    with engines.Checkpointer(home, writer="pinned") as ckpt:
        for waiter in range(2):
            saving = ckpt.save(waiter, make(1))
            if rank() == waiter:
                saving.wait(20)
            dist.new_group()
        ckpt.wait()
        dist.barrier()
        return ckpt.steps()


def test_a_save_goes_on_while_its_trainer_is_blocked_in_a_call_to_the_store(tmp_path):
    assert run_ranks(_waits_in_the_store, 2, tmp_path, timeout=60) == [[0, 1]] * 2


def _store_is_frozen(home):
    meet_again_over_tcp()
    dist.broadcast_object_list(pids := [os.getpid()])
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="pinned") as ckpt:
        ckpt.save(1, make(1)).wait()
        ckpt._saver.team.timeout = 2
        gate = disk.hold("fsync")
        saving = ckpt.save(2, make(2))
        disk.reached(gate)
        dist.barrier()
        if rank() == 0:
            time.sleep(60)
        os.kill(pids[0], signal.SIGSTOP)
        disk.mend()
        try:
            with pytest.raises(engines.SaveFailed, match="store gave no answer"):
                saving.wait(30)
            ckpt.close()
        finally:
            os.kill(pids[0], signal.SIGKILL)
        return ckpt.steps()


@slow
def test_a_save_ends_after_the_timeout_though_the_store_never_answers(tmp_path):
    assert run_ranks(_store_is_frozen, 2, tmp_path, killed=True) == [None, [1]]


def _dies(home, culprit):
    own_machine()
    with Disk(home) as disk, engines.Checkpointer(disk.root) as ckpt:
        ckpt.save(1, make(1))
        if rank() == culprit:
            if os.fork() == 0:  # As a loader's worker, which outlives its rank for a while.
                until(lambda: (home / "told").exists(), 60)
                os._exit(0)
            disk.kill([0], "fsync", DATA)
        with pytest.raises(engines.SaveFailed, match=f"rank {culprit}.*died"):
            ckpt.save(2, make(2))
        (home / "told").touch()
        return contents(disk.root)


@pytest.mark.parametrize("culprit", [pytest.param(0, marks=slow), 1])
def test_a_rank_that_dies_on_another_machine_is_named_long_before_the_timeout(tmp_path, culprit):
    assert run_ranks(_dies, 2, tmp_path, culprit, killed=True, timeout=50)[1 - culprit] == {1: 1}


def test_a_refusal_is_evidence_only_from_a_host_that_has_answered(monkeypatch):
    monkeypatch.setattr(lifeline, "_reachable", {})
    own = lifeline.own(None)
    assert own.host == "127.0.0.1" and lifeline.usable({1: own._replace(network="another kernel")}) == {}
    with monkeypatch.context() as firewall:
        firewall.setattr(lifeline.Lifeline, "answers", lambda *_: False)
        assert lifeline.usable({1: own}) == {}
    lifeline._reachable.clear()
    assert lifeline.usable({1: own}) == {1: own}


def _frozen(home):
    own_machine()
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="pinned") as ckpt:
        ckpt.save(1, make(1)).wait()
        ckpt._saver.team.timeout = 2
        dist.barrier()
        gate = rank() == 1 and disk.hold("fsync")
        saving = ckpt.save(2, make(2))
        if gate:
            disk.reached(gate)
            wait = f"for n in $(seq 600); do [ -e {home}/told ] && break; sleep 0.1; done"
            subprocess.run(
                f"kill -STOP {os.getpid()}; {wait}; kill -CONT {os.getpid()}", shell=True, check=True
            )
            disk.mend()
        with pytest.raises(engines.SaveFailed, match=r"rank 1.*no progress for 2 s"):
            saving.wait()
        (home / "told").touch()
        dist.barrier()
        return contents(disk.root), debris(disk.root)


@slow
def test_a_rank_that_stays_frozen_is_timed_out_and_agrees_when_it_wakes(tmp_path):
    assert run_ranks(_frozen, 2, tmp_path) == [({1: 1}, [])] * 2


def _pruning_hangs(home):
    run._STUCK_SECONDS = 0.2
    with Disk(home) as disk, engines.Checkpointer(disk.root, keep_last=1) as ckpt:
        ckpt.save(1, make(1))
        ckpt._saver.team.timeout = 1.5
        disk.hold("unlink", "step-00000001/" + MANIFEST)
        dist.barrier()
        ckpt.save(2, make(2))
        return ckpt.steps()


@slow
def test_storage_that_hangs_after_the_commit_fails_the_save_on_no_rank(tmp_path):
    assert run_ranks(_pruning_hangs, 2, tmp_path) == [[1, 2]] * 2


def _loses_the_storage_after_its_receipt(home):
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="pinned") as ckpt:
        gate = rank() == 0 and disk.hold("replace", MANIFEST)
        saving = ckpt.save(1, make(1))
        if gate:
            disk.reached(gate)
        dist.barrier()
        if rank() == 1:
            disk.fail(".*", "step-", errno.EACCES)
        dist.barrier()
        if gate:
            disk.mend()
        saving.wait()


def test_a_rank_that_loses_the_storage_after_its_receipt_learns_of_the_commit(tmp_path):
    run_ranks(_loses_the_storage_after_its_receipt, 2, tmp_path)
    assert contents(tmp_path / "run") == {1: 1}


def _trainers_killed(home, victims, held, lifelines=True):
    own_machine()
    if not lifelines:
        lifeline.own = lambda host: None
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="decoupled", keep_last=1) as ckpt:
        ckpt.save(1, make(1)).wait()
        (home / f"writer-{rank()}").write_text(str(writer_of(ckpt)))
        if rank() == held:
            disk.hold("fsync")
        (saving := ckpt.save(2, make(2))).wait_staged()
        dist.barrier()
        if rank() in victims:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(PAUSE)
        Disk(home, held).mend()
        saving.wait()
        return "committed"


@slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_save_commits_on_the_living_rank_when_the_others_writer_carries_on(tmp_path, victim):
    assert run_ranks(_trainers_killed, 2, tmp_path, [victim], victim, killed=True)[1 - victim] == "committed"
    until(lambda: all(map(gone, reports(tmp_path, "writer"))))
    assert (contents(tmp_path / "run"), debris(tmp_path / "run")) == ({2: 2}, [])


@slow
def test_a_restart_does_not_wait_for_a_lost_machine_whose_save_stays_open(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 3)
    run_ranks(_trainers_killed, 2, tmp_path, [0, 1], 1, False, killed=True)
    writers = reports(tmp_path, "writer")
    os.kill(writers[1], signal.SIGSTOP)
    try:
        started = time.monotonic()
        assert resumed(tmp_path / "run", own=False) == (1, 1, [])
        assert time.monotonic() - started < 30 and not gone(writers[0])
    finally:
        Disk(tmp_path, 1).mend()
        os.kill(writers[1], signal.SIGCONT)
    until(lambda: all(map(gone, writers)))
    assert (contents(tmp_path / "run"), debris(tmp_path / "run")) == ({2: 2}, [])


def test_what_a_crashed_job_of_version_0_1_left_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0.2)
    with engines.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, make(1))
    save, beat = "000002-0123abcd", json.dumps([["far", "far/1/2", 7, "9"], "0123abcd", time.time(), 0])
    (tmp_path / ".zero-ckpt-lease-0").write_text(beat)
    (tmp_path / ".zero-ckpt-site-0123abcd").write_text("0")
    for step in (1, 2):
        folder(tmp_path, step).mkdir(exist_ok=True)
        for name in (".pending", ".beat-0", ".beat-1", ".receipt-1", ".left-2", "-rank00001.json"):
            (folder(tmp_path, step) / f"{save}{name}").write_text(beat)
    assert resumed(tmp_path) == (1, 1, [])
    with engines.Checkpointer(tmp_path) as ckpt:
        ckpt.save(3, make(3))
    assert (contents(tmp_path), debris(tmp_path)) == ({1: 1, 3: 3}, [])
    assert len(os.listdir(tmp_path)) == 2
