"""States whose every value follows from a version number, so that a mix of two saves cannot pass."""

import os
import re
import warnings
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import engines
from engines.catalog import history

ENGINES = ("torch", "fast", "pinned", "decoupled")
COMPRESSIONS = ("none", "none", "zstd")
BACKGROUND = ("pinned", "decoupled")


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def _values(count, seed):
    return (torch.arange(count, dtype=torch.int32, device="cpu") * 7 + seed * 1_000_003).float()


def make(version, size=600):
    return {
        "model": {name: _values(size + index, 8 * version + index) for index, name in enumerate("abc")},
        "own": engines.PerRank(_values(11, 8 * version + 3 + rank())),
        "version": version,
    }


def blank(size=600):
    return make(-1, size)


def version_of(state):
    """Of a live state or of what `engines.load` gave, once every value is seen to be that version's."""
    version = state["version"]
    expected = make(version, len(state["model"]["a"]))["model"]
    assert state["model"].keys() == expected.keys()
    assert all(torch.equal(state["model"][name], value) for name, value in expected.items())
    own = state.get("own", [])
    for saver, value in [(rank(), own.value)] if isinstance(own, engines.PerRank) else enumerate(own):
        assert torch.equal(value, _values(11, 8 * version + 3 + saver))
    return version


def resumed(directory, size=600, *, own=True):
    """The step and version that a new job starts from, and its warnings."""
    state = {key: value for key, value in blank(size).items() if own or key != "own"}
    with warnings.catch_warnings(record=True) as caught, engines.Checkpointer(directory) as ckpt:
        warnings.simplefilter("always", engines.CheckpointWarning)
        step = ckpt.resume(state)
    told = [str(w.message) for w in caught if w.category is engines.CheckpointWarning]
    return step, version_of(state), told


def contents(directory):
    """The version of each listed step. Every byte of each is verified."""
    with engines.Checkpointer(directory, collective=False) as ckpt:
        steps = ckpt.steps()
    for step in steps:
        with engines.open_checkpoint(folder(directory, step)) as checkpoint:
            checkpoint.verify()
    return {step: version_of(engines.load(folder(directory, step))) for step in steps}


def folder(directory, step):
    return Path(directory, f"step-{step:08d}")


def listed(place):
    """A folder's names, less the run's history."""
    return sorted(name for name in os.listdir(place) if not name.startswith(history.PREFIX))


def debris(directory):
    """All in a directory that is neither its lease, its history nor a part of a committed checkpoint."""
    found = []
    for entry in Path(directory).iterdir():
        if (entry / "manifest.json").exists():
            with engines.open_checkpoint(entry) as checkpoint:
                ours = rf"manifest\.json|{checkpoint.summary.id}-rank[0-9-]+\.(json|safetensors|pt|frames)"
            found += [f"{entry.name}/{name}" for name in os.listdir(entry) if not re.fullmatch(ours, name)]
        elif not re.fullmatch(r"\.zero-ckpt-lease-[0-9]+(\.[0-9a-f]{8}\.tmp)?", entry.name):
            found += [entry.name, *(os.listdir(entry) if entry.is_dir() else ())]
    return sorted(name for name in found if history.PREFIX not in name)


def flip(path, at=None, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1 << bit
    Path(path).write_bytes(data)


def writer_of(ckpt):
    return ckpt._saver.choice.engine._writer.process.pid


def gone(pid):
    try:
        process = psutil.Process(pid)
        # A process shows as a zombie once its first thread has exited, while the others still hold its files.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True
