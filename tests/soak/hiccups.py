"""Saves that each meet a hiccup shorter than `timeout`. None may fail."""

import ctypes
import os
import random
import signal
import threading
import time

import torch.distributed as dist

import engines
from tests.engines.faults.states import COMPRESSIONS, ENGINES, blank, make, version_of
from tests.rigs.machines import become_machine
from tests.soak.ranks import Log, run

GROUP = 20
_TIMEOUT = 30


class Failed(Exception):
    pass


def _plan(seed, storage, world):
    """The kind of hiccup, its delay after the start of the save, its seconds, and the rank that it hits."""
    rng = random.Random(seed)
    kind = rng.choice([*storage.hiccups * 2, "interpreter lock", *["paused rank"] * (world > 1)])
    seconds = rng.uniform(11, 15) if rng.random() < 0.02 else min(rng.expovariate(4), 2)
    return kind, rng.random() * 0.01 * storage.pace, seconds, rng.randrange(kind == "paused rank", world)


def trials(seeds, storage, rng):
    """One job, whose ranks take each other for machines, makes a save for each seed."""
    writer, world, size = rng.choice(ENGINES), rng.randint(1, 3), rng.choice([50, 70_000])
    compression, log = rng.choice(COMPRESSIONS), Log(storage.home / "log")

    def disturb(seed, kind, seconds, victim):
        if kind == "interpreter lock":
            ctypes.PyDLL(None).usleep(int(seconds * 1e6))
        elif kind == "paused rank":
            os.kill(pid := dict(log.all("pid"))[victim], signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(pid, signal.SIGCONT)
        else:
            storage.hiccup(kind, seconds, random.Random(seed))

    def job(rank):
        become_machine(f"node{rank}")
        log.add("pid", rank, os.getpid())
        with storage.open(
            rank, writer=writer, compression=compression, keep_last=2, timeout=_TIMEOUT
        ) as ckpt:
            assert ckpt.resume(blank(size)) == 0
            for seed in seeds:
                kind, delay, seconds, victim = _plan(seed, storage, world)
                hiccup = threading.Timer(delay, disturb, (seed, kind, seconds, victim))
                if disturbs := rank == (victim if kind == "interpreter lock" else 0):
                    hiccup.start()
                try:
                    ckpt.save(seed + 1, make(seed + 1, size)).wait()
                    if seed % 5 == 4:
                        assert ckpt.resume(state := blank(size)) == version_of(state) == seed + 1
                except engines.CheckpointError as error:
                    log.add("failed", f"seed {seed}, {kind} for {seconds:.1f} s, rank {rank}: {error}")
                    raise
                finally:
                    if disturbs:
                        hiccup.join()
                if world > 1:
                    dist.barrier()

    plans = [_plan(seed, storage, world) for seed in seeds]
    try:
        run(job, world, log, hung_seconds=120 + 3 * sum(seconds for _, _, seconds, _ in plans))
    except AssertionError as error:
        if failures := log.all("failed"):
            raise Failed(f"{writer} at {world}: {failures}") from error
        raise
    assert storage.contents() == {seed + 1: seed + 1 for seed in seeds[-2:]}
    for kind, _, seconds, _ in plans:
        yield f"{writer} at {world}", f"compression {compression}", kind, *["over 10 s"] * (seconds > 10)
