"""A failed save is loud and harmless."""

import contextlib
import errno
import itertools
import os
import subprocess
import time

import pytest
import torch.distributed as dist

import engines
from engines.storage import retry
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import CHANGES, DATA, MANIFEST, Disk
from tests.engines.faults.states import (
    BACKGROUND,
    ENGINES,
    blank,
    contents,
    debris,
    flip,
    folder,
    make,
    rank,
    version_of,
)


def _one_rank_fails(home, writer):
    size = 100_000
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer=writer, keep_last=1) as ckpt:
        ckpt.save(1, make(1, size)).wait()
        for culprit, op, name, code in [
            (1, "pwrite", DATA, errno.ENOSPC),
            (2, "fsync", DATA, errno.EIO),
            (1, "mkdir|create", "step-", errno.EACCES),  # It cannot even leave word in a file.
            (0, "replace", MANIFEST, errno.EROFS),
        ]:
            dist.barrier()
            if rank() == culprit:
                disk.fail(op, name, code)
            with pytest.raises(engines.SaveFailed, match=f"rank {culprit}.*{os.strerror(code)}") as error:
                ckpt.save(2, make(2, size)).wait()
            assert (error.value.rank, error.value.errno) == (culprit, code)
            assert error.value.path.startswith(str(folder(disk.root, 2)))
            dist.barrier()
            disk.mend()
            assert (ckpt.steps(), debris(disk.root)) == ([1], [])
            assert ckpt.resume(state := blank(size)) == version_of(state) == 1
        ckpt.save(2, make(3, size)).wait()
        assert ckpt.resume(state := blank(size)) == 2 and version_of(state) == 3


@pytest.mark.parametrize("writer", ENGINES)
def test_one_ranks_failure_reaches_all(tmp_path, writer):
    run_ranks(_one_rank_fails, 3, tmp_path, writer)


@pytest.mark.parametrize("writer", BACKGROUND)
@pytest.mark.parametrize("then", ["save", "wait", "close"])
def test_a_failure_that_nobody_waited_for_comes_with_the_next_call(disk, writer, then):
    with engines.Checkpointer(disk.root, writer=writer, keep_last=1) as ckpt:
        disk.fail("pwrite", "step-00000002.*" + DATA)
        ckpt.save(1, make(1))
        ckpt.save(2, make(2))
        with pytest.raises(engines.SaveFailed, match="step 2"):
            ckpt.save(3, make(3)) if then == "save" else getattr(ckpt, then)()
        assert contents(disk.root) == {1: 1}
        if then != "close":
            ckpt.save(3, make(3)).wait()
            assert contents(disk.root) == {3: 3}


def _unwaited_on_all_ranks(home):
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="pinned") as ckpt:
        if rank() == 1:
            disk.fail("pwrite", "step-00000001.*" + DATA)
        ckpt.save(1, make(1))
        with pytest.raises(engines.SaveFailed, match="step 1 failed on rank 1"):
            ckpt.save(2, make(2))
        ckpt.save(2, make(2))
    return contents(disk.root)


def test_every_rank_is_told_once(tmp_path):
    assert run_ranks(_unwaited_on_all_ranks, 2, tmp_path) == [{2: 2}] * 2


def _each_operation_fails(home, writer, culprit, times):
    """Saves over step 1, and prunes step 0. Returns whether each attempt was reported as committed."""
    outcomes = []
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer=writer, keep_last=1) as ckpt:
        for skip in itertools.count():
            ckpt.save(1, make(1)).wait()
            dist.barrier()
            rule = rank() == culprit and disk.fail(CHANGES, "step-", errno.EROFS, skip=skip, times=times)
            try:
                ckpt.save(1 + skip % 2, make(2)).wait()
                outcomes.append(True)
            except engines.SaveFailed as error:
                assert (error.rank, error.errno) == (culprit, errno.EROFS)
                outcomes.append(False)
            dist.barrier()
            disk.mend()
            assert ckpt.resume(state := blank()) in (1, 2)
            assert version_of(state) in ((2,) if outcomes[-1] else (1, 2))
            if not ckpt._saver.team.agree("met", bool(rule and disk.hit(rule)), any, bool):
                break
    with engines.Checkpointer(disk.root, keep_last=1) as ckpt:
        ckpt.save(3, make(3))
        dist.barrier()
        assert (contents(disk.root), debris(disk.root)) == ({3: 3}, [])
    return outcomes


@pytest.mark.parametrize(
    ("writer", "world", "culprit", "times"),
    [
        ("torch", 1, 0, 1000),
        ("pinned", 1, 0, 1),
        ("fast", 2, 0, 1),
        *(
            pytest.param(writer, 2, culprit, times, marks=pytest.mark.slow)
            for writer in ENGINES
            for culprit, times in [(1, 1), (0, 1000), (1, 1000)]
        ),
    ],
)
def test_each_operation_fails_in_turn(tmp_path, writer, world, culprit, times):
    first, *others = run_ranks(_each_operation_fails, world, tmp_path, writer, culprit, times)
    assert all(outcomes == first for outcomes in others)
    assert first.count(False) >= 14 and first[-1]


@pytest.mark.parametrize("writer", ENGINES)
def test_errors_that_may_pass_are_retried(disk, writer):
    for op in ("mkdir", "create", "pwrite", "ftruncate", "replace", "unlink", "listdir"):
        disk.fail(op, "step-", errno.ESTALE, times=1)
    with engines.Checkpointer(disk.root, writer=writer) as ckpt:
        ckpt.save(1, make(1))
    assert contents(disk.root) == {1: 1}


def test_retries_end(disk, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0.001,) * 4)
    disk.fail("pwrite", DATA, errno.EIO)
    with pytest.raises(engines.SaveFailed, match="Input/output error"):
        engines.save(make(1), disk.root)
    assert not disk.root.exists()


def test_a_failed_save_over_a_damaged_manifest_leaves_nothing(disk):
    engines.save(make(1), disk.root)
    flip(disk.root / "manifest.json", 100)
    before = sorted(os.listdir(disk.root))
    disk.fail("pwrite", DATA)
    with pytest.raises(engines.SaveFailed):
        engines.save(make(2), disk.root)
    assert sorted(os.listdir(disk.root)) == before


def test_a_directory_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with engines.Checkpointer(tmp_path / "file" / "run") as ckpt, pytest.raises(engines.SaveFailed) as error:
        ckpt.save(1, make(1))
    assert error.value.errno == errno.ENOTDIR


def _stale_answers(home):
    with Disk(home) as disk, engines.Checkpointer(disk.root) as ckpt:
        renames = disk.slow(0, "replace", MANIFEST)
        if rank() == 2:
            disk.slow(0.02, "listdir|mkdir|pwrite", "")
            for op, name in [("lstat", "site-"), ("open", "site-"), ("open", MANIFEST), ("open", "beat")]:
                disk.fail(op, name, errno.ENOENT, times=3)
        for step in (1, 2):
            ckpt.save(step, make(step))
        assert ckpt.resume(state := blank()) == version_of(state) == 2
        return bool(disk.hit(renames))


def test_one_rank_commits_whatever_another_is_told(tmp_path):
    assert run_ranks(_stale_answers, 3, tmp_path) == [True, False, False]


@contextlib.contextmanager
def small_filesystem(kind, home):
    point, image = home / "small", home / "image"
    point.mkdir()
    commands = [["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", point]]
    if kind == "ext4":
        commands = [["mkfs.ext4", "-q", "-m0", image, "14M"], ["mount", "-o", "loop", image, point]]
    try:
        for command in commands:
            subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot mount a filesystem here: {error}")
    try:
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)


def _fill_the_disk(directory):
    for number, writer in enumerate(ENGINES):
        with engines.Checkpointer(directory, writer=writer, keep_last=1) as ckpt:
            ckpt.save(1, make(number, 200_000)).wait()
            with pytest.raises(engines.SaveFailed, match="No space left") as error:
                ckpt.save(2, make(9, 1_200_000)).wait()
            assert error.value.errno == errno.ENOSPC and error.value.path.startswith(str(directory))
            dist.barrier()
            assert debris(directory) == []
            dist.barrier()
            if rank() == 0:  # Now not one byte is free, not even for a marker.
                with contextlib.suppress(OSError), open(directory.parent / "ballast", "wb", 0) as file:
                    for size in (1 << 16, 512):
                        with contextlib.suppress(OSError):
                            while file.write(bytes(size)):
                                pass
            started = time.monotonic()
            with pytest.raises(engines.SaveFailed, match="No space left"):
                ckpt.save(2, make(9, 200_000)).wait()
            assert time.monotonic() - started < 60
            assert ckpt.resume(state := blank(200_000)) == 1 and version_of(state) == number
            if rank() == 0:
                os.unlink(directory.parent / "ballast")
            ckpt.save(3, make(8, 200_000)).wait()
            assert contents(directory) == {3: 8}


@pytest.mark.parametrize("kind", ["ext4", "tmpfs"])
@pytest.mark.slow
def test_a_real_disk_fills_up(tmp_path, kind):
    with small_filesystem(kind, tmp_path) as point:
        run_ranks(_fill_the_disk, 2, point / "run")
