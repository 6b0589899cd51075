"""Sound checkpoints that between them use every part of the format."""

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import engines
from tests.release import golden_cases_v2
from tests.soak.ranks import Log, run


def live_state(*, stepped=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[1].weight.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    if stepped:
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        scheduler.step()
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "grid": torch.arange(30.0).view(5, 6),
        "own": engines.PerRank({"cursor": torch.ones(3), "array": np.arange(4), "epoch": 2}),
        "rng": engines.RngState(),
        "values": None,
        "reader": golden_cases_v2.Reader({}),
        "cursors": {"epoch": 0},
        "objects": golden_cases_v2.objects(0),
    }


def _values():
    return [
        {1: (2.5, float("inf")), (1, "a"): 1 << 80, None: b"bytes", "s": {1, 2}, "f": frozenset("a")},
        collections.OrderedDict(a=torch.ones(0), b=torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))),
        [collections.Counter("ab"), collections.defaultdict(list, a=[1]), collections.deque([1], 3)],
        [1j, range(3), slice(1), bytearray(b"a"), pathlib.Path("a"), argparse.Namespace(a=1)],
        [datetime.datetime(2020, 1, 1), datetime.timedelta(1), decimal.Decimal(1), fractions.Fraction(1, 3)],
        [torch.float16, torch.device("cpu"), torch.Size([1]), torch.Generator(), torch.__version__],
        [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), np.float32(1), np.zeros(2, "i4,f8")],
    ]


def build(home):
    """The folders of the checkpoints, each of step 1."""
    kinds = [("fast", 1, False), ("torch", 1, True), ("fast", 2, False), ("torch", 3, False)]
    version_2 = [("fast", 1, False), ("fast", 2, False)]
    compressed = [("fast", 1, False), ("torch", 2, False)]
    version_2 += compressed

    def save(rank):
        state = live_state(stepped=True) | {"values": _values()}
        if index < len(kinds):
            del state["objects"]
        else:
            own = golden_cases_v2.by_rank(rank)
            state |= {"objects": golden_cases_v2.objects(1), "cursors": own["cursors"]}
            state["reader"].state = own["reader"]
            state["model"][0].bias.data += rank
        if dist.is_initialized():
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            state["grid"] = distribute_tensor(state["grid"], mesh, [Shard(1)], src_data_rank=None)
        keys = {"writer": writer, "trainable_only": trainable_only}
        if index >= len(kinds + version_2) - len(compressed):
            keys["compression"] = "zstd"
            state["values"].append(torch.arange(200_000.0 if world > 1 else 3000) // 64)
        with engines.Checkpointer(home / str(index), **keys) as ckpt:
            ckpt.save(1, state, metrics={"loss": 1}, notes={"model": {"note": [1]}})

    for index, (writer, world, trainable_only) in enumerate(kinds + version_2):  # noqa: B007
        run(save, world, Log(home / "log"))
    return [home / str(index) / "step-00000001" for index in range(len(kinds + version_2))]
