"""The jobs that wrote the golden checkpoints of format version 2, with each of its features.

`python -m tests.release.golden_cases_v2 FOLDER` writes those that FOLDER lacks. Never replace a released one.
"""

import dataclasses
import enum
import functools
import io
import pathlib
import random
import sys
import typing
import uuid
import warnings

import numpy as np
import pydantic
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn

import engines
from engines.testing import run_ranks
from tests.release.golden_cases import _checkpointer
from zero_core import ZeroPlugin


class Phase(enum.Enum):
    WARM, MAIN = "warm", "main"


class Record(typing.NamedTuple):
    step: int
    phase: Phase


@dataclasses.dataclass
class Progress:
    epoch: int
    best: Record


class Settings(pydantic.BaseModel):
    width: int = 1


class Options(dict):
    pass


class Scaled(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, shape, stride):
        return Scaled(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


def objects(n):
    """The checkpoint has those of `n=1`."""
    phase = list(Phase)[n]
    return {
        "progress": Progress(3 * n, Record(2 * n, phase)),
        "settings": Settings(width=4 * n),
        "config": OmegaConf.create({"a": n, "b": "${a}"}),
        "options": Options(a=n),
        "id": uuid.UUID(int=5 * n),
        "file": io.BytesIO(b"ab" * n),
        "python": random.Random(n),
        "generator": np.random.default_rng(n),
        "legacy": np.random.RandomState(n),
        "scaled": Scaled(torch.arange(4, dtype=torch.int8) * n, 0.5),
    }


class Reader:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def by_rank(rank):
    return {
        "same": torch.arange(1000),
        "drifted": torch.arange(4.0) + rank,
        "loss": rank / 2,
        "reader": {"seen": torch.arange(rank + 1), "epoch": 2, f"shard{rank}": torch.full((2,), rank)},
        "cursors": {"epoch": 2, rank: 10 * rank},
    }


def zero_job(zero):
    net = nn.Linear(4, 2, bias=False)
    net.load_state_dict({"weight": torch.arange(8.0).view(2, 4)})
    zero.configure(net, torch.optim.SGD(net.parameters()))
    return net


def compressible():
    """Enough of each element width to fill most of a frame. Nearly all is 0, to stay small."""
    state = {}
    for dtype in (torch.int64, torch.float32, torch.bfloat16, torch.uint8):
        values = state[str(dtype)] = torch.zeros(300_000 // dtype.itemsize + 1, dtype=dtype)
        values[::401] = (torch.arange(len(values[::401])) * 37 % 251).to(dtype)
    return state


def _write_compressed(directory, writer):
    with engines.Checkpointer(**_checkpointer(directory, writer=writer, compression="zstd")) as checkpointer:
        noise = torch.frombuffer(bytearray(random.Random(dist.get_rank()).randbytes(501)), dtype=torch.uint8)
        checkpointer.save(1, compressible() | {"noise": engines.PerRank(noise)})


def _write_objects(directory):
    with engines.Checkpointer(**_checkpointer(directory)) as checkpointer:
        checkpointer.save(1, objects(1))


def _write_by_rank(directory):
    warnings.simplefilter("ignore", engines.CheckpointWarning)
    state = by_rank(dist.get_rank())
    with engines.Checkpointer(**_checkpointer(directory)) as checkpointer:
        checkpointer.save(1, state | {"reader": Reader(state["reader"])})


def _write_working_copies(directory):
    warnings.simplefilter("ignore", engines.CheckpointWarning)
    with ZeroPlugin(stage=1, checkpoint=_checkpointer(directory)) as zero:
        zero_job(zero).weight.data += 10 * zero.rank
        zero.save(1)


def write_all(folder):
    jobs = {
        "objects": (_write_objects, 1),
        "by_rank": (_write_by_rank, 3),
        "copies": (_write_working_copies, 2),
        "zstd": (functools.partial(_write_compressed, writer="fast"), 1),
        "zstd_torch": (functools.partial(_write_compressed, writer="torch"), 2),
    }
    for name, (job, ranks) in jobs.items():
        if not (folder / name).exists():
            run_ranks(job, ranks, folder / name)


if __name__ == "__main__":
    from tests.release import golden_cases_v2

    golden_cases_v2.write_all(pathlib.Path(sys.argv[1]).absolute())
