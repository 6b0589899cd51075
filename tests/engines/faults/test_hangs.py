"""Nothing hangs: not for a stuck writer, nor for a rank that stays away."""

import logging
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist

import engines
from engines.ranks import transport
from engines.saving import run
from engines.storage import retry
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, MANIFEST, Disk, until
from tests.engines.faults.states import (
    BACKGROUND,
    ENGINES,
    blank,
    contents,
    debris,
    gone,
    make,
    rank,
    version_of,
    writer_of,
)


def test_a_frozen_writer_is_timed_out_and_ended(tmp_path):
    with engines.Checkpointer(tmp_path, writer="decoupled", timeout=2) as ckpt:
        os.kill(first := writer_of(ckpt), signal.SIGSTOP)
        with pytest.raises(engines.SaveFailed, match="no progress"):
            ckpt.save(1, make(1) | {"more than a socket holds": "x" * 2_000_000}).wait()
        until(lambda: gone(first), 5)
        ckpt.save(2, make(2)).wait()
    assert contents(tmp_path) == {2: 2}


@pytest.mark.parametrize(
    "writer", ["torch", "fast", "pinned", pytest.param("decoupled", marks=pytest.mark.slow)]
)
def test_storage_that_stops_answering_is_timed_out(disk, writer, monkeypatch):
    monkeypatch.setattr(run, "_STUCK_SECONDS", 0.2)
    with engines.Checkpointer(disk.root, writer=writer, timeout=1.5) as ckpt:
        disk.hold(name="000001-.*" + DATA)
        with pytest.raises(engines.SaveFailed, match=r"no progress for 1\.5 s"):
            ckpt.save(1, make(1)).wait()
        ckpt.save(1, make(2)).wait()
        disk.mend()
        until(lambda: not debris(disk.root))
    assert contents(disk.root) == {1: 2}


def _slow_but_alive(home, writer):
    with Disk(home) as disk:
        options = {"type": writer, "io_threads": 1, "io_buffer_size": 65536}
        with engines.Checkpointer(disk.root, writer=options, timeout=2) as ckpt:
            dist.barrier()
            if rank() == 1:
                disk.slow(0.5)
            (saving := ckpt.save(1, make(1, 100_000))).wait()
    return saving.duration


@pytest.mark.parametrize("writer", [pytest.param("fast", marks=pytest.mark.slow), "decoupled"])
def test_a_writer_that_makes_progress_is_not_timed_out(tmp_path, writer):
    assert min(run_ranks(_slow_but_alive, 2, tmp_path, writer)) > 4


def _misuse(directory):
    with engines.Checkpointer(directory, timeout=2) as ckpt:
        if rank() == 0:
            with pytest.raises(engines.RankMismatch, match=r"ranks 1, 2 did not join save\(step=1\)"):
                ckpt.save(1, make(1))
        dist.barrier()
        with pytest.raises(engines.RankMismatch, match=r"ranks 0, 1 called save\(step=2\); rank 2 .*step=3"):
            ckpt.save(2 + rank() // 2, make(2))
        with pytest.raises(engines.RankMismatch, match=r"rank 1 called resume"):
            ckpt.resume(blank()) if rank() == 1 else ckpt.save(4, make(4))
        if rank() != 0:
            with pytest.raises(engines.RankMismatch, match=r"rank 0 did not join"):
                ckpt.save(5, make(5))
        dist.barrier()
    with engines.Checkpointer(directory) as ckpt:
        ckpt.save(6, make(6))
    return contents(directory)


def test_ranks_that_stay_away_or_differ_are_named(tmp_path):
    assert run_ranks(_misuse, 3, tmp_path) == [{6: 6}] * 3


def _rank_dies(home, culprit):
    with Disk(home) as disk, engines.Checkpointer(disk.root) as ckpt:
        ckpt.save(1, make(1))
        if rank() == culprit:
            disk.kill([0], *(("fsync", DATA) if culprit else ("replace", MANIFEST)))
        with pytest.raises(engines.SaveFailed, match=f"rank {culprit}.*died"):
            ckpt.save(2, make(2))
        return contents(disk.root)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_dies_in_a_save_is_named(tmp_path, culprit):
    results = run_ranks(_rank_dies, 2, tmp_path, culprit, killed=True, timeout=30)
    assert results[1 - culprit] == {1: 1}


def _interleaved(directory, writer):
    delays = random.Random(rank())
    with engines.Checkpointer(directory, writer=writer, keep_last=2) as ckpt:
        for step in range(1, 31):
            total = torch.tensor(step * (rank() + 1))
            work = dist.all_reduce(total, async_op=True)
            time.sleep(delays.random() / 200)
            ckpt.save(step, make(step))
            work.wait()
            time.sleep(delays.random() / 200)
            dist.all_reduce(total)
            assert total == 6 * step
        assert ckpt.resume(state := blank()) == version_of(state) == 30


@pytest.mark.parametrize(
    "writer", [w if w in BACKGROUND else pytest.param(w, marks=pytest.mark.slow) for w in ENGINES]
)
def test_saves_do_not_mix_with_the_users_collectives(tmp_path, writer):
    run_ranks(_interleaved, 2, tmp_path, writer)


def _rank_1_is_late(home):
    transport._WARN_SECONDS = 0.05
    logging.basicConfig(filename=home / "log", force=True)
    with engines.Checkpointer(home / "run") as ckpt:
        ckpt.save(1, make(1))
        if rank() == 1:
            until(lambda: "save(step=2)" in (home / "log").read_text())
        ckpt.save(2, make(2))


def test_a_long_wait_for_a_rank_is_logged_before_the_timeout(tmp_path):
    run_ranks(_rank_1_is_late, 2, tmp_path)
    assert "Still waiting for rank 1 to join" in (tmp_path / "log").read_text()
    assert contents(tmp_path / "run") == {1: 1, 2: 2}


def _rank_1_is_stuck(home):
    retry.WARN_SECONDS = 0.3
    logging.basicConfig(filename=home / "log", force=True)
    told = ("Still waiting for rank 1 to write", "step-00000001 has made no progress")
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="pinned") as ckpt:
        if rank() == 1:
            disk.hold("fsync")
        ckpt.save(1, make(1))
        until(lambda: all(text in (home / "log").read_text() for text in told))
        disk.mend()


def test_storage_that_hangs_is_logged_before_the_timeout(tmp_path):
    run_ranks(_rank_1_is_stuck, 2, tmp_path)
    assert contents(tmp_path / "run") == {1: 1}
