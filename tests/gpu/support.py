"""What the GPU tests share."""

import contextlib
import importlib.util

import pytest
import torch
from torch import nn

from engines.testing.ranks import run_ranks
from tests.gpu.races import watching

ADD_ONS = ["nebula", "datastates"]
INSTALLED = ["torch", "fast", "pinned", "decoupled"] + [
    name for name in ADD_ONS if importlib.util.find_spec(f"zero_ckpt_{name}")
]
BACKGROUND = [name for name in INSTALLED if name not in ("torch", "fast")]


def writer(name, folder):
    """The `writer` setting for an engine, with everything that it writes under `folder`."""
    options = {
        "nebula": {"local_path": folder / "local", "persistent_time_interval": 0},
        # Smaller than the tests' large states, so that its blocks are reused within a save.
        "datastates": {"host_cache_size": "4MiB"},
    }
    return {"type": name, **options.get(name, {})}


@contextlib.contextmanager
def case(*labels):
    """One of the many configurations in a spawn of ranks. Its errors and races say which one it was."""
    try:
        with watching() as races:
            yield
        assert not races, "The simulated GPU reported races."
    except BaseException as error:
        error.add_note("\n".join([f"in the case {labels}", *races]))
        raise


@contextlib.contextmanager
def own_stream():
    """Runs the block on a stream that, unlike the default one, nothing waits for unless it is told to."""
    outer, stream = torch.cuda.current_stream(), torch.cuda.Stream()
    stream.wait_stream(outer)
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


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
