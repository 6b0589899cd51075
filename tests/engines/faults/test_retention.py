"""Retention keeps what the rules say, and one job at a time owns a directory."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

import engines
from engines.catalog import lease, liveness
from engines.runtime.waiting import Ticker
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, MANIFEST, until
from tests.engines.faults.states import (
    BACKGROUND,
    ENGINES,
    blank,
    contents,
    debris,
    folder,
    listed,
    make,
    resumed,
    version_of,
)

LOSSES = {1: 0.9, 2: 0.2, 3: 0.5, 4: float("nan"), 5: 0.3, 6: 0.8, 7: None, 8: 0.7}


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"keep_last": 2}, [7, 8]),
        ({"keep_every": 3}, [3, 6, 8]),
        ({"keep_best": "loss"}, [2, 8]),
        ({"keep_best": {"metric": "loss", "mode": "max", "count": 2}}, [1, 6, 8]),
        ({"keep_last": 2, "keep_every": 4, "keep_best": {"metric": "loss", "count": 2}}, [2, 4, 5, 7, 8]),
    ],
)
def test_the_rules_combine_also_across_jobs(tmp_path, rules, kept):
    for steps in ((1, 2, 3), (4, 5, 6, 7, 8)):
        with engines.Checkpointer(tmp_path, **rules) as ckpt:
            for step in steps:
                ckpt.save(step, make(step), metrics={} if LOSSES[step] is None else {"loss": LOSSES[step]})
    assert contents(tmp_path) == {step: step for step in kept}


def test_newest_means_most_recently_saved(tmp_path):
    foreign = [tmp_path / name / "notes.txt" for name in ("logs", "step-00000001", "step-7", "step-00000900")]
    for file in foreign:
        file.parent.mkdir()
        file.write_text("not ours")
    with engines.Checkpointer(tmp_path, keep_last=2) as ckpt:
        for step in (900, 1000, 1100):
            ckpt.save(step, make(step))
        for path in tmp_path.rglob("step-*/*"):
            os.utime(path, (0, 0))
            os.utime(path.parent, (0, 0))
        ckpt.load(blank(), step=1000)
        ckpt.save(1050, make(1050))
        assert ckpt.steps() == [1100, 1050]
    assert resumed(tmp_path) == (1050, 1050, [])
    assert all(list(file.parent.iterdir()) == [file] for file in foreign)


def test_a_linked_folder_belongs_to_someone_else(tmp_path):
    with engines.Checkpointer(tmp_path / "base") as ckpt:
        ckpt.save(1, make(1))
    (tmp_path / "run").mkdir()
    folder(tmp_path / "run", 1).symlink_to(folder(tmp_path / "base", 1))
    with engines.Checkpointer(tmp_path / "run", keep_last=1) as ckpt:
        assert ckpt.resume(blank()) == 1
        with pytest.raises(engines.SaveFailed, match="link"):
            ckpt.save(1, make(9))
        ckpt.save(2, make(2))
    assert contents(tmp_path / "base") == {1: 1}


@pytest.mark.parametrize("writer", BACKGROUND)
def test_nothing_goes_before_its_successor_commits(disk, writer):
    with engines.Checkpointer(disk.root, writer=writer, keep_last=1) as ckpt:
        ckpt.save(1, make(1)).wait()
        gate = disk.hold("replace", MANIFEST)
        disk.fail("replace", MANIFEST)
        saving = ckpt.save(2, make(2))
        disk.reached(gate)
        assert contents(disk.root) == {1: 1}
        disk.mend()
        with pytest.raises(engines.SaveFailed):
            saving.wait()
        assert contents(disk.root) == {1: 1}
        ckpt.save(2, make(2)).wait()
        assert contents(disk.root) == {2: 2}


@contextlib.contextmanager
def other_job(directory):
    """A process that holds the directory's lease."""
    code = (
        "import sys; from engines.catalog.lease import Lease; from engines.storage.resolve import resolve; "
        "Lease(resolve(sys.argv[1]), '0123abcd', 60); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, directory], **pipes) as job:
        try:
            assert job.stdout.readline()
            yield job
        finally:
            job.kill()


def _second_job(directory):
    with engines.Checkpointer(directory, keep_last=1) as ckpt:
        assert ckpt.resume({"version": 0}) == 1
        with pytest.raises(engines.DirectoryInUse) as error:
            ckpt.save(2, make(2))
    return str(error.value)


def test_a_second_job_may_read_but_not_write_until_the_first_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0.3)
    run, copy = tmp_path / "run", tmp_path / "copy"
    with engines.Checkpointer(run) as ckpt:
        ckpt.save(1, make(1))
    with other_job(run) as job:
        assert all(f"process {job.pid}" in message for message in run_ranks(_second_job, 2, run))
        assert (contents(run), debris(run)) == ({1: 1}, [])
        shutil.copytree(run, copy, ignore=shutil.ignore_patterns("*.tmp"))
        with engines.Checkpointer(copy) as ckpt:
            ckpt.save(2, make(2))
        job.kill()
        with engines.Checkpointer(run) as ckpt:
            ckpt.save(2, make(2))
    assert sorted(os.listdir(run)) == ["step-00000001", "step-00000002"]


def test_a_lease_from_another_machine_holds_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0.5)

    def renew():
        (tmp_path / "new").write_text(json.dumps([["far", "far/1/2", 7, "9"], "0123abcd", time.time(), 0]))
        (tmp_path / "new").rename(tmp_path / ".zero-ckpt-lease-0")

    renew()
    ticker = Ticker(renew, 0.02)
    with engines.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(engines.DirectoryInUse, match="process 7 on far"):
            ckpt.save(1, make(1))
        ticker.stop()
        ckpt.save(1, make(1))
    assert os.listdir(tmp_path) == ["step-00000001"]


def test_a_job_that_lost_its_lease_commits_nothing(disk, monkeypatch):
    monkeypatch.setattr(lease, "_DYING_SECONDS", 0.05)
    with engines.Checkpointer(disk.root, keep_last=1) as ckpt:
        ckpt.save(1, make(1))
        (disk.root / ".zero-ckpt-lease-0").unlink()  # As if it had been suspended, and taken for dead.
        with other_job(disk.root) as job:
            job.send_signal(signal.SIGSTOP)
            for step in (2, 3):
                with pytest.raises(engines.DirectoryInUse):
                    ckpt.save(step, make(step))
    assert contents(disk.root) == {1: 1}


@pytest.mark.parametrize("writer", ENGINES)
def test_a_notebook_cell_can_be_run_again(disk, writer):
    disk.slow(0.1, "mkdir", "step-")
    kept = []
    for run in range(3):
        kept.append(ckpt := engines.Checkpointer(disk.root, writer=writer, keep_last=2))
        assert ckpt.resume(blank()) == run
        ckpt.save(run + 1, make(run + 1))
    kept[0].save(4, make(4))  # Even the object of an earlier run still works.
    for ckpt in kept:
        ckpt.close()
    assert (contents(disk.root), listed(disk.root)[0]) == ({3: 3, 4: 4}, "step-00000003")


def test_a_notebook_cell_that_first_removes_the_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_ANSWER_SECONDS", 0.02)
    monkeypatch.setattr(lease, "_CHECK_SECONDS", 0.05)
    with engines.Checkpointer(tmp_path / "run") as first, engines.Checkpointer(tmp_path / "run") as second:
        first.save(1, make(1))
        until(lambda: shutil.rmtree(tmp_path / "run", ignore_errors=True) or not (tmp_path / "run").exists())
        for step in range(20):
            second.save(step, make(step))
            time.sleep(0.005)
        assert second.steps() == list(range(20))


def test_a_reader_beside_a_pruning_job_sees_no_damage(disk):
    disk.slow(0.002, "open", DATA)
    stop = threading.Event()

    def train():
        for step in range(1, 1 << 30):
            writer.save(step, make(step))
            if stop.wait(0.03 * (step % 3 == 0)):
                return

    with engines.Checkpointer(disk.root, keep_last=1) as writer:
        writer.save(0, make(0))
        thread = threading.Thread(target=train)
        thread.start()
        try:
            seen = run_ranks(_read_on, 1, disk.root)[0]
        finally:
            stop.set()
            thread.join()
    assert seen == sorted(seen) and len(set(seen)) > 3


def _read_on(directory):
    seen = []
    while len(set(seen)) < 20:
        step, version, told = resumed(directory)
        assert (step, told) == (version, [])
        seen.append(step)
    with engines.Checkpointer(directory) as ckpt:
        assert ckpt.load(state := blank()).step == version_of(state)
    return seen
