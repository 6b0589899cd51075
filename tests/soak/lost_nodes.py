"""Jobs with replicas that are killed at a random moment, and then lose one node's tier."""

import contextlib
import os
import queue
import random
import shutil
import signal
import threading
import time
import warnings
from unittest import mock

import torch
import torch.distributed as dist

import engines
from engines.storage.local import LocalLocation
from tests.soak.kills import Lost
from tests.soak.ranks import Log, run

GROUP = 10


def make(step, size):
    """Each rank has a slice of one tensor, and all of another. Every value follows from the step."""
    rank, world = dist.get_rank(), dist.get_world_size()
    whole, start, stop = torch.arange(float(size)), size * rank // world, size * (rank + 1) // world
    piece = engines.Piece(whole[start:stop] + step, start=start)
    return {"shard": engines.Sharded(whole.shape, whole.dtype, [piece]), "copy": whole - step, "step": step}


def nebula(home, node, interval=3600, versions=2, **keys):
    writer = {"type": "nebula", "local_path": home / node, "replicas": 1}
    writer |= {"persistent_time_interval": interval, "num_of_version_in_retention": versions}
    return engines.Checkpointer(home / "run", writer=writer, keep_last=2, timeout=60, **keys)


def resume(ckpt, size):
    """The step, once every value is seen to be that step's, and the data files read from the directory."""
    state, opened, real_open = make(0, size), [], LocalLocation.open

    def spy(folder, name):
        opened.append(folder.path(name))
        return real_open(folder, name)

    with mock.patch.object(LocalLocation, "open", spy), warnings.catch_warnings(action="ignore"):
        step = ckpt.resume(state)
    expected = make(step, size)
    assert state["step"] == step and torch.equal(state["copy"], expected["copy"])
    assert torch.equal(state["shard"].pieces[0].data, expected["shard"].pieces[0].data)
    return step, [path for path in opened if path.startswith(ckpt.directory) and not path.endswith(".json")]


def check_directory(home, size):
    for manifest in home.glob("run/*/manifest.json"):
        saved, whole = engines.load(manifest.parent), torch.arange(float(size))
        assert torch.equal(saved["shard"], whole + saved["step"]), manifest
        assert torch.equal(saved["copy"], whole - saved["step"]), manifest


def _note_replicated(handles, log):
    """On a thread, so that what is promised is on record as early as can be."""
    with contextlib.suppress(engines.SaveFailed):
        while handle := handles.get():
            if handle.wait_replicated():
                log.add("replicated", handle.step)


def _die(log):
    log.add("killed")
    os.kill(os.getpid(), signal.SIGKILL)


def _job(home, log, layout, size, rng, ending):
    """`ending` says when the clock of the kill starts: "at once", "once replicated", or "never"."""
    victim, delay, pause = rng.randrange(len(layout)), rng.random() * 0.25, rng.choice([0, 0, 0.02])
    settings = {"interval": rng.choice([0, 0.2, 3600]), "versions": rng.choice([1, 2])}

    def train(rank):
        ckpt, handles = nebula(home, layout[rank], **settings), queue.SimpleQueue()
        step, from_directory = resume(ckpt, size)
        log.add("resumed", step, from_directory)
        if ending == "never":
            return ckpt.close()
        threading.Thread(target=_note_replicated, args=(handles, log), daemon=True).start()
        if ending == "once replicated":
            step += 1
            assert ckpt.save(step, make(step, size)).wait_replicated()
            log.add("replicated", step)
        if rank == victim:
            threading.Timer(delay, _die, [log]).start()
        while True:
            step += 1
            handles.put(ckpt.save(step, make(step, size)))
            time.sleep(pause)

    def job(rank):
        try:
            train(rank)
        except engines.CheckpointError:
            if not log.all("killed"):
                raise

    run(job, len(layout), log, grace=None if ending == "never" else rng.choice([0, 0, 0.05]))


def trials(seeds, storage, rng):
    """Each job resumes from what the one before has left. Groups have 3 and 4 nodes by turns."""
    home, count = storage.home, 3 + seeds[0] // GROUP % 2
    size, promised = rng.choice([50, 30_000, 100_000]), 0

    def play(rng, nodes, ending):
        nonlocal promised
        log = Log(home / "log")
        # The nodes come in a new order each time, and one may have two ranks.
        layout = [*rng.sample(nodes, len(nodes)), *rng.sample(nodes, rng.choice([0, 0, 1]))]
        _job(home, log, layout, size, rng, ending)
        for step, from_directory in log.all("resumed"):
            if step < promised:
                raise Lost(f"step {promised} was replicated, but {layout} resumed from {step}")
            assert not from_directory, f"{layout} read {from_directory}"
        promised = max([promised, *(step for (step,) in log.all("replicated"))])

    nodes = [f"node{number}" for number in range(count)]
    for seed in seeds:
        rng = random.Random(seed)
        if promised and rng.random() < 0.15:
            play(rng, nodes, "at once")  # While it restores the copies, when no further node may be lost.
        play(rng, nodes, "once replicated")
        shutil.rmtree(home / rng.choice(nodes))
        check_directory(home, size)
        # This directory is as quick as a tier. A step that got there before its replicas were done would be
        # the newest whole one, and rightly be read from there, so it goes, as if the directory were slower.
        for folder in home.glob("run/step-*"):
            if int(folder.name.removeprefix("step-")) > promised:
                shutil.rmtree(folder)
    play(rng, [node for node in nodes if (home / node).exists()], "never")
    check_directory(home, size)
    return [(f"{count} nodes",)] * len(seeds)
