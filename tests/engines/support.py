"""What the core's tests share."""

import collections
import math
import os
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from engines.builtin.decoupled import engine as decoupled
from engines.commit.sink import Sink
from engines.state.tensors import byte_view, packed_range

ENGINES = ["torch", "fast", "pinned", "decoupled"]
ASYNC = ["pinned", "decoupled"]


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Linear(13, 5))


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        inputs = torch.randn(12, 7, generator=torch.Generator().manual_seed(step))
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(seed=0, steps=2):
    model = mlp(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


def raw(tensor):
    return byte_view(packed_range(tensor.detach(), 0, tensor.numel())).tolist() if tensor.numel() else []


def assert_same(actual, expected, where="state"):
    """Equal in type and in every bit."""
    assert type(actual) is type(expected), where
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert actual.requires_grad == expected.requires_grad, where
        if expected.numel() > 10_000:
            assert torch.equal(actual, expected), where
        else:
            assert raw(actual) == raw(expected), where
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected), f"{where} keys")
        for key, (one, other) in zip(
            expected, zip(actual.values(), expected.values(), strict=True), strict=True
        ):
            assert_same(one, other, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple | collections.deque):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert repr(actual) == repr(expected) or (math.isnan(actual) and math.isnan(expected)), where
    else:
        assert actual == expected, where


def data_files(folder):
    return sorted(
        path for path in Path(folder).iterdir() if path.suffix in (".safetensors", ".pt", ".frames")
    )


def data_bytes(folder):
    return sum(path.stat().st_size for path in data_files(folder))


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


_GATE_IN_WRITER = """
import os, time
from engines.commit.sink import Sink
def gated(sink, offset, block, write=Sink.write):
    while os.path.exists({path!r}):
        time.sleep(0.002)
    write(sink, offset, block)
Sink.write = gated
"""


class Gate:
    """While shut, holds every engine's writes, so that a race is certain. Make it before the Checkpointer."""

    def __init__(self, monkeypatch, folder):
        self._path = Path(folder, "gate")
        write = Sink.write

        def gated(sink, offset, block):
            while self._path.exists():
                time.sleep(0.002)
            write(sink, offset, block)

        monkeypatch.setattr(Sink, "write", gated)
        monkeypatch.setattr(
            decoupled, "_START", _GATE_IN_WRITER.format(path=str(self._path)) + decoupled._START
        )

    def __enter__(self):
        self._path.touch()
        return self

    def __exit__(self, *error):
        self.open()

    def open(self):
        self._path.unlink(missing_ok=True)
