"""The jobs that wrote the golden checkpoints, and the values that those must always load as.

`python -m tests.release.golden_cases FOLDER` writes a set. Never replace one that has been released.
"""

import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import shutil
import sys
import tempfile
import types

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import engines
from engines.saving import tickets
from engines.state.tensors import TORCH_DTYPES
from engines.testing import run_ranks
from zero_core import ZeroPlugin

ENGINES = ["torch", "fast", "pinned", "decoupled"]
STAGES = {0: "fp32", 1: "fp16", 2: "bf16", 3: "bf16"}
GRID = torch.arange(35.0).view(5, 7)


def every_kind_of_value():
    tied = torch.arange(3.0)
    return {
        "dtypes": {
            name: (torch.arange(6 * dtype.itemsize) % (2 if dtype == torch.bool else 100))
            .byte()
            .view(dtype)
            .view(2, 3)
            for name, dtype in TORCH_DTYPES.items()
            if name != "complex32"
        },
        "shapes": [torch.tensor(1.5), torch.empty(0, 2), GRID.T.contiguous(), tied, tied],
        "kinds": [
            nn.Parameter(torch.ones(1)),
            nn.Parameter(torch.ones(1), False),
            torch.ones(1, requires_grad=True),
        ],
        "plain": [None, True, -3, 10**30, 0.1, float("-inf"), "é/%", b"\0", bytearray(b"a"), 1j, (1, [2])],
        "keys": {1: "a", (1, None): "b", "a/b": torch.ones(1), 2.5: "c"},
        "containers": [
            collections.OrderedDict(b=1, a=2),
            collections.Counter({3: 1}),
            collections.defaultdict(list, a=[1]),
            collections.deque([1], 2),
            {1},
            frozenset({2}),
            range(1, 5, 2),
            slice(1, None),
        ],
        "library": [
            pathlib.Path("a/b"),
            pathlib.PurePosixPath("c"),
            argparse.Namespace(a=1),
            types.SimpleNamespace(b=2),
            datetime.datetime(2020, 1, 2, 3, 4),
            datetime.date(2020, 1, 2),
            datetime.timedelta(1, 2, 3),
            decimal.Decimal("1.5"),
            fractions.Fraction(1, 3),
        ],
        "torch": [torch.float16, torch.device("cpu"), torch.Size([1, 2])],
        "numpy": [np.arange(6, dtype=np.int16).reshape(2, 3), np.float32(0.5)],
    }


def adapted():
    model = nn.Sequential(nn.Linear(7, 5, bias=False).requires_grad_(False), nn.Linear(5, 1, bias=False))
    model.load_state_dict({"0.weight": GRID / 3, "1.weight": torch.ones(1, 5)})
    return model


def zero_job(zero):
    """The model has a tie, buffers and odd sizes."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 5))
    model[3].weight = model[2].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = zero.prepare_dataloader(
        torch.arange(30.0)[:, None].expand(30, 7) / 30, global_batch_size=6, shuffle=True
    )
    return *zero.configure(model, optimizer, scheduler), scheduler, loader


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, shard):
        self.shard = shard

    def __iter__(self):
        return (torch.full((7,), self.shard + index / 8) for index in range(8))


def hybrid_job(zero, **plan):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 6), nn.Dropout(0.5), nn.Linear(6, 5))
    loader = zero.prepare_dataloader(Stream(zero.data_rank), batch_size=1, sharded=True)
    return *zero.configure(model, torch.optim.AdamW(model.parameters()), **plan), loader


def node_state(rank):
    return {"replicated": torch.arange(1000), "own": engines.PerRank(torch.full((2,), rank))}


def _checkpointer(directory, **keys):
    tickets._writer = dict  # No user's or host's name goes into the repository.
    return {"directory": directory, **keys}


def _write_stage(directory, stage):
    keys = {"initial_scale": 64} if STAGES[stage] == "fp16" else {}
    checkpoint = _checkpointer(directory, writer=ENGINES[stage])
    with ZeroPlugin(stage=stage, precision=STAGES[stage], checkpoint=checkpoint, **keys) as zero:
        model, optimizer, scheduler, loader = zero_job(zero)
        batches = iter(loader)
        for _ in range(2):
            optimizer.backward(model(next(batches)).float().square().mean())
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        zero.save(2).wait()
        weights = {f"model/{key}": value.clone() for key, value in model.full_state_dict().items()}
        return weights, next(batches)


def _write_hybrid(directory):
    with ZeroPlugin(stage=1, tp_size=2, checkpoint=_checkpointer(directory)) as zero:
        model, optimizer, loader = hybrid_job(zero, tp_plan={"0": "colwise", "2": "rowwise"})
        optimizer.backward(model(next(iter(loader))).square().mean())
        optimizer.step()
        zero.save(1).wait()
        return named(model, optimizer), torch.rand(3)


def named(model, optimizer):
    found = {f"model/{key}": value.clone() for key, value in model.full_state_dict().items()}
    state = optimizer.state_dict()["state"]
    for index, (name, _) in enumerate(model.module.named_parameters()):
        found |= {f"optimizer/{name}/{key}": value.clone() for key, value in state[index].items()}
    return dict(sorted(found.items()))


def _write_nodes(directory):
    rank = dist.get_rank()
    with engines.Checkpointer(**_checkpointer(directory / f"node{rank}")) as checkpointer:
        checkpointer.save(1, node_state(rank))


def _write_ranks(directory):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2))
    state = {
        "boxes": distribute_tensor(GRID, mesh, [Shard(0), Shard(1)]),
        "replicated": torch.arange(1000),
        "own": engines.PerRank({"rank": rank, "seen": torch.arange(rank)}),
    }
    with engines.Checkpointer(**_checkpointer(directory)) as checkpointer:
        checkpointer.save(1, state, metrics={"loss": 0.5})


def write_all(folder):
    folder.mkdir(parents=True)
    for writer in ENGINES:
        with engines.Checkpointer(**_checkpointer(folder / writer, writer=writer)) as checkpointer:
            checkpointer.save(1, every_kind_of_value())
    for stage in STAGES:
        results = run_ranks(_write_stage, 3, folder / f"stage{stage}", stage)
        expected = results[0][0] | {
            "next_batch": torch.cat([batch for _, batch in results])[:, 0].sort().values
        }
        saved = engines.load(folder / f"stage{stage}" / "step-00000002")["optimizer"]["state"]
        expected |= {
            f"optimizer/{name}/{key}": value for name, own in saved.items() for key, value in own.items()
        }
        safetensors.torch.save_file(expected, folder / f"stage{stage}" / "expected.safetensors")
    results = run_ranks(_write_hybrid, 4, folder / "hybrid")
    expected = results[0][0] | {"next_draws": torch.stack([draws for _, draws in results])}
    safetensors.torch.save_file(expected, folder / "hybrid" / "expected.safetensors")
    run_ranks(_write_nodes, 2, folder / "nodes")
    run_ranks(_write_ranks, 4, folder / "ranks")
    with engines.Checkpointer(
        **_checkpointer(folder / "trainable_only", trainable_only=True)
    ) as checkpointer:
        checkpointer.save(1, {"model": adapted()})
    with tempfile.TemporaryDirectory() as linked:
        with engines.Checkpointer(**_checkpointer(linked, incremental=True, keep_last=1)) as checkpointer:
            for step in (1, 2):
                checkpointer.save(step, {"model": adapted(), "other": {"count": torch.tensor(step)}})
        shutil.copytree(linked, folder / "incremental")


if __name__ == "__main__":
    from tests.release import golden_cases

    golden_cases.write_all(pathlib.Path(sys.argv[1]).absolute())
