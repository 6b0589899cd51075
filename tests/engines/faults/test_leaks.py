"""Nothing leaks, shared memory cannot run out into a bus error, and forked workers do no harm."""

import ctypes
import errno
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, Disk, until
from tests.engines.faults.states import BACKGROUND, ENGINES, contents, gone, make, rank, resumed, writer_of

_NEW_MOUNTS = 0x20000


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def open_files():
    links = []
    for process in family():
        for name in os.listdir(f"/proc/{process.pid}/fd"):
            if os.path.islink(path := f"/proc/{process.pid}/fd/{name}"):
                links.append(os.readlink(path))
    return links


def usage():
    """Counts at their lowest over a moment, since the lease's heartbeat opens a file now and then."""
    samples = [
        (len(open_files()), sum(process.num_threads() for process in family()), len(family()))
        for _ in range(3)
        if not time.sleep(0.01)
    ]
    return tuple(map(min, zip(*samples, strict=True)))


def memory():
    return sum(process.memory_info().rss for process in family())


def _many_saves(home, writer):
    logging.disable()
    home.mkdir(exist_ok=True)
    gc.freeze()
    before, marks = usage(), []
    with engines.Checkpointer(home / "run", writer=writer, keep_last=2) as ckpt:
        for step in range(1, 501):
            ckpt.save(step, make(step), metrics={"loss": step})
            if step in (50, 500):
                ckpt.resume(make(0))
                gc.collect()
                keys = ckpt._saver.team.transport.store.num_keys() if dist.get_world_size() > 1 else 0
                marks.append((usage(), memory(), sys.getallocatedblocks(), keys))
        assert not [link for link in open_files() if "(deleted)" in link and str(home) in link]
    early, late = marks
    after = usage()
    dist.barrier()  # A rank that exits closes a socket of the other's.
    assert late[0] == early[0] and after == before, (before, after, marks)
    assert late[1] - early[1] < 2 << 20 and late[2] - early[2] < 450 and late[3] - early[3] < 10, marks
    assert not [line for line in open("/proc/self/maps") if "zero-ckpt" in line]  # noqa: SIM115


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("writer", ENGINES)
def test_all_is_flat_over_500_saves(scratch, writer, world):
    run_ranks(_many_saves, world, scratch, writer, timeout=250)


def _large_saves(home, writer):
    logging.disable()
    gc.disable()
    home.mkdir()
    if writer == "fast":
        # Enough blocks for every thread, since one that got its first late would look like a leak.
        writer = {"type": writer, "io_buffer_size": "1MiB"}
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer=writer, keep_last=1) as ckpt:
        disk.fail("pwrite", r"step-\d+5/.*" + DATA)
        errors, marks = [], []
        for step in range(1, 31):
            try:
                ckpt.save(step, {"fresh": torch.full([5 << 20], 1.0 * step)}).wait()
            except engines.SaveFailed as error:
                errors.append(error.with_traceback(None))  # The caller's own frames hold its arguments.
            ctypes.CDLL(None).malloc_trim(0)
            marks.append(memory())
        assert len(errors) == 3 and min(marks[-3:]) - max(marks[:6]) < 10 << 20, marks


@pytest.mark.parametrize("writer", ENGINES)
def test_memory_is_flat_without_the_collector_and_with_errors_kept(scratch, writer):
    run_ranks(_large_saves, 1, scratch, writer)


@pytest.mark.parametrize("writer", ENGINES)
def test_a_dropped_checkpointer_gives_everything_back(tmp_path, writer):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    engines.Checkpointer(tmp_path, writer=writer).save(1, make(1))
    until(lambda: set(threading.enumerate()) <= threads and set(psutil.Process().children()) <= children)
    assert os.listdir(tmp_path) == ["step-00000001"]


def _killed_beside_workers(home):
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="decoupled") as ckpt:
        disk.slow(0.2)
        ckpt.save(1, make(1))
        if (worker := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        (home / "pids").write_text(f"{writer_of(ckpt)} {worker}")
        os.kill(os.getpid(), signal.SIGKILL)


def test_nothing_is_left_after_kill_9_even_if_a_forked_worker_lives_on(tmp_path):
    run_ranks(_killed_beside_workers, 1, tmp_path, killed=True)
    writer, worker = map(int, (tmp_path / "pids").read_text().split())
    try:
        until(lambda: gone(writer), 10)
        held = [os.readlink(f"/proc/{worker}/fd/{name}") for name in os.listdir(f"/proc/{worker}/fd")]
        held += [mapped.path for mapped in psutil.Process(worker).memory_maps()]
        assert not [name for name in held if "zero-ckpt-arena" in name]
    finally:
        os.kill(worker, signal.SIGKILL)
    assert resumed(tmp_path / "run") == (1, 1, [])


def _with_loader_workers(home, writer):
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer=writer, keep_last=1) as ckpt:
        disk.slow(0.02)
        for epoch in range(1, 5):
            ckpt.save(epoch, make(epoch, 500_000))  # Still in flight while the workers come and go.
            loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
            assert sum(loader) == 6
        ckpt.wait()
        assert rank() or any("lease" in name for name in os.listdir(disk.root))
    return contents(disk.root)


@pytest.mark.parametrize("writer", BACKGROUND)
def test_forked_loader_workers_do_no_harm(tmp_path, writer):
    assert run_ranks(_with_loader_workers, 1, tmp_path, writer) == [{4: 4}]


def _small_dev_shm(directory):
    """In a mount namespace of this rank's own, which its writer inherits."""
    if ctypes.CDLL(None).unshare(_NEW_MOUNTS):
        return None
    for command in (["--make-rprivate", "/"], ["-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm"]):
        if subprocess.run(["mount", *command]).returncode:
            return None
    with engines.Checkpointer(directory, writer="decoupled") as ckpt:
        ckpt.save(1, make(1, 2_000_000)).wait()
        return contents(directory), os.listdir("/dev/shm")


def test_a_small_dev_shm_is_no_limit(tmp_path):
    (result,) = run_ranks(_small_dev_shm, 1, tmp_path)
    if result is None:
        pytest.skip("cannot mount a filesystem here")
    assert result == ({1: 1}, [])


def test_shared_memory_that_cannot_be_reserved_is_a_clear_error(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with engines.Checkpointer(tmp_path, writer="decoupled") as ckpt:
        before = usage()[0]
        with monkeypatch.context() as patch, pytest.raises(engines.SaveFailed, match="shared memory"):
            patch.setattr(os, "posix_fallocate", refuse)
            ckpt.save(1, make(1, 700_000)).wait()
        assert usage()[0] == before and not list(tmp_path.glob("step-*"))
        ckpt.save(1, make(2, 700_000))
    assert contents(tmp_path) == {1: 2}
