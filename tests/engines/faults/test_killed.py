"""Killed at any instant, or cut off from power, the directory holds only whole checkpoints."""

import os
import random
import signal

import pytest
import torch.distributed as dist

import engines
from engines.catalog.entries import list_entries
from engines.storage.resolve import resolve
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import Disk
from tests.engines.faults.images import kills, power_cuts, restored
from tests.engines.faults.states import ENGINES, contents, debris, folder, make, rank, resumed, version_of

# A first save, a second, a save to that name again, and one that prunes the first.
STEPS = {1: 10, 2: 20, 3: 20, 4: 30}
AFTER = [{}, {10: 1}, {10: 1, 20: 2}, {10: 1, 20: 3}, {20: 3, 30: 4}]


def _recorded_job(home, writer):
    with Disk(home) as disk:
        disk.record()
        with engines.Checkpointer(disk.root, writer=writer, keep_last=2) as ckpt:
            for version, step in STEPS.items():
                ckpt.save(step, make(version, 40)).wait()
                disk.note(version)


def _recorded_folder(home, writer):
    with Disk(home) as disk:
        disk.record()
        for version in (1, 2):
            engines.save(make(version, 40), disk.root, writer=writer)
            disk.note(version)


def check_directory(root, promised):
    assert all(entry.problem is None for entry in list_entries(resolve(root)))
    found = contents(root)
    unpruned = AFTER[3] | AFTER[4]
    assert found in [*AFTER[promised : promised + 2], *([unpruned] if promised >= 3 else [])]
    newest = max(found, key=found.get, default=0)
    assert resumed(root, 40, own=False) == (newest, found.get(newest, -1), [])
    for home in [root, *root.glob("step-*")][: 2 * root.exists()]:
        (home / "notes.txt").write_text("not ours")
    foreign = sorted(root.rglob("notes.txt"))
    with engines.Checkpointer(root) as ckpt:
        ckpt.save(99, make(9, 40))
        assert ckpt.steps() == [*found, 99]
    for file in foreign:
        file.unlink()
        if not os.listdir(file.parent):
            file.parent.rmdir()
    assert debris(root) == []


def _slow_unless(*quick):
    cases = [(writer, world) for writer in ENGINES for world in (1, 2, 3)]
    return [case if case in quick else pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(("writer", "world"), _slow_unless(("torch", 1), ("decoupled", 2)))
def test_stopped_at_every_operation(tmp_path, scratch, writer, world):
    run_ranks(_recorded_job, world, tmp_path, writer)
    promises = []
    for root, promised in restored(kills(Disk(tmp_path).journal()), scratch):
        check_directory(root, promised)
        promises.append(promised)
    assert set(promises) == {0, 1, 2, 3, 4} and len(promises) > 40


@pytest.mark.parametrize(("writer", "world"), _slow_unless(("fast", 1)))
def test_power_cut_at_every_operation(tmp_path, scratch, writer, world):
    run_ranks(_recorded_job, world, tmp_path, writer)
    promises = []
    for root, promised in restored(power_cuts(Disk(tmp_path).journal(), random.Random(0)), scratch):
        check_directory(root, promised)
        promises.append(promised)
    assert set(promises) == {0, 1, 2, 3, 4} and len(promises) > 40


@pytest.mark.parametrize("unsynced", [".safetensors", "manifest.json.", "step-00000010$", "run$"])
def test_the_power_cut_notices_a_missing_sync(tmp_path, scratch, unsynced):
    _recorded_job(tmp_path, "fast")
    journal = [
        (op, path, tree)
        for op, path, tree in Disk(tmp_path).journal()
        if not (op == "fsync" and unsynced in f"{path}$")
    ]
    with pytest.raises((AssertionError, engines.CorruptCheckpoint)):
        for root, promised in restored(power_cuts(journal, random.Random(0)), scratch):
            check_directory(root, promised)


@pytest.mark.parametrize("writer", ENGINES)
def test_saving_to_a_name_again_gives_the_old_or_the_new(tmp_path, scratch, writer):
    run_ranks(_recorded_folder, 1, tmp_path, writer)
    journal, seen = list(Disk(tmp_path).journal()), set()
    for root, promised in restored([*kills(journal), *power_cuts(journal, random.Random(0))], scratch):
        try:
            version = version_of(engines.load(root))
        except engines.CheckpointNotFound:
            version = 0
        assert version in (promised, promised + 1)
        seen.add(version)
        engines.save(make(9, 40), root)
        assert debris(root.parent) == []
    assert seen == {0, 1, 2}


def _killed_with_one_rank_behind(home, writer):
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer=writer) as ckpt:
        ckpt.save(2, make(2)).wait()
        if rank() == 1:
            disk.slow(0.1)  # Rank 0 finishes its files meanwhile.
            disk.kill([*pids, 0], "pwrite", r"\.(safetensors|pt)$")
        ckpt.save(4, make(4)).wait()
        signal.pause()


@pytest.mark.parametrize("writer", ENGINES)
def test_nothing_commits_without_every_rank(tmp_path, writer):
    assert run_ranks(_killed_with_one_rank_behind, 2, tmp_path, writer, killed=True) == [None, None]
    assert folder(tmp_path / "run", 4).exists()
    assert resumed(tmp_path / "run", own=False) == (2, 2, [])


@pytest.mark.parametrize("writer", ["pinned", "decoupled"])
def test_a_live_save_is_not_taken_for_debris(disk, writer):
    with engines.FolderWriter(writer=writer) as folders:
        gate = disk.hold(name=r"000001-.*safetensors$", times=1)
        handle = folders.save(make(1), disk.root)
        disk.reached(gate)
        engines.save(make(2), disk.root, writer="torch")
        assert version_of(engines.load(disk.root)) == 2
        disk.mend()
        handle.wait()
    assert version_of(engines.load(disk.root)) == 1
    assert len(os.listdir(disk.root)) == 3
