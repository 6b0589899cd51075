"""One object in the hands of several threads, or of a forked worker."""

import gc
import mmap
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import engines
from engines.runtime.memory import allocate
from engines.testing.ranks import run_ranks

STATE = {f"t{index}": torch.full((20_000,), float(index)) for index in range(8)}


def status_of_child(work):
    if not (pid := os.fork()):
        signal.alarm(20)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def read_all(checkpoint):
    for name, expected in STATE.items():
        assert torch.equal(checkpoint.read(checkpoint.tensors[name]), expected)


def test_threads_read_one_open_checkpoint(tmp_path):
    engines.save(STATE, tmp_path)
    with engines.open_checkpoint(tmp_path) as checkpoint, ThreadPoolExecutor(4) as pool:
        list(pool.map(read_all, [checkpoint] * 8))
    with pytest.raises(engines.CheckpointError, match="closed"):
        read_all(checkpoint)


def test_threads_save_through_one_writer(tmp_path):
    def save(size):
        return folders.save({str(key): torch.arange(size) for key in range(100)}, tmp_path / str(size))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with engines.FolderWriter(writer="pinned") as folders, ThreadPoolExecutor(4) as pool:
            handles = list(pool.map(save, range(1, 9)))
    finally:
        sys.setswitchinterval(interval)
    for size, handle in enumerate(handles, 1):
        assert [tensor.tolist() for tensor in engines.load(handle.path).values()] == [[*range(size)]] * 100


def forks(path):
    with engines.open_checkpoint(path) as checkpoint:
        read_all(checkpoint)
        assert status_of_child(lambda: read_all(checkpoint)) == 0

    def fill_the_hole_and_collect():
        own = [mmap.mmap(-1, 1 << 20) for _ in range(200)]
        gc.collect(0)
        for memory in own:
            memory[0] = memory[-1] = 1

    # Garbage that holds a buffer, as the traceback of a damaged checkpoint does after a resume.
    gc.disable()
    garbage = [allocate(8 << 20)]
    garbage.append(garbage)
    del garbage
    assert status_of_child(fill_the_hole_and_collect) == 0


def test_a_forked_worker_reads_and_collects_what_it_inherited(tmp_path):
    run_ranks(forks, 1, engines.save(STATE, tmp_path).path)
