"""What the GPU tests share."""

import importlib.util

import pytest
import torch
from torch import nn

from engines.testing.ranks import run_ranks

ADD_ONS = ["nebula", "datastates"]
INSTALLED = ["torch", "fast", "pinned", "decoupled"] + [
    name for name in ADD_ONS if importlib.util.find_spec(f"zero_ckpt_{name}")
]


def run_on_gpus(function, ranks, *args, **kwargs):
    """`run_ranks` under NCCL, with a GPU for each rank. The test is skipped if there are too few."""
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    return run_ranks(function, ranks, *args, backend="nccl", **{"timeout": 280, **kwargs})


def up_to(ranks):
    """For a test that is worth running on fewer ranks too."""
    return min(ranks, torch.cuda.device_count())


def keep_busy():
    """Queues work, so that on a real GPU a copy that did not wait for this stream would see old values."""
    torch.cuda._sleep(200_000_000)


class _Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.linears = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        x = x + self.linears[1](self.linears[0](self.norms[0](x)))
        return x + self.linears[3](self.linears[2](self.norms[1](x)))


def many_tensors(width=32, layers=12):
    """With twelve layers it has GPT-2's 148 parameters. It maps rows of `width` to rows of `width`."""
    return nn.Sequential(
        nn.Linear(width, width), *(_Layer(width) for _ in range(layers)), nn.LayerNorm(width)
    )
