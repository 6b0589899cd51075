"""Random jobs, made of the traits that real models and states have. A seed decides everything."""

import argparse
import collections
import dataclasses
import io
import random
import uuid

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor

import engines
from tests.engines.state.odd_modules import LAYERS, Prefixed
from tests.engines.state.test_values import (
    Attributes,
    Flags,
    Holder,
    Level,
    Phase,
    Progress,
    Record,
    Settings,
    Shard,
    WarmUp,
)

WIDTH = 6


@dataclasses.dataclass
class Box:
    content: object


# Each gives unequal values for unequal numbers. A resumed job starts from 0.
VALUES = {
    "number": lambda n: n / 3,
    "dict": lambda n: {"epoch": n, f"key {n}": [n] * n},
    "namespace": lambda n: argparse.Namespace(epoch=n, phase=Phase.MAIN if n else Phase.WARM),
    "counter": lambda n: collections.Counter({Level(n % 2): n}),
    "window": lambda n: collections.deque(range(n), 4),
    "array": lambda n: np.arange(n + 1.0),
    "enum": lambda n: Flags(n % 4),
    "named tuple": lambda n: Record(n, Phase.MAIN),
    "dataclass": lambda n: Progress(n, best=Record(n, Phase.MAIN) if n else None, shards=[Shard("a", n)] * n),
    "set": lambda n: {Shard("a", k) for k in range(n + 1)},
    "pydantic": lambda n: Settings(width=n, **{f"extra{n}": n}),
    "omegaconf": lambda n: OmegaConf.create({"a": {"b": n}, "c": "${a.b}"}),
    "dict subclass": lambda n: Attributes(epoch=n),
    "uuid": lambda n: uuid.UUID(int=n),
    "stream": lambda n: io.BytesIO(bytes(n)),
    "python generator": random.Random,
    "numpy generator": np.random.default_rng,
    "legacy generator": np.random.RandomState,
    "torch generator": lambda n: torch.Generator().manual_seed(n),
}
TENSORS = {
    "tensor": lambda n: torch.full((3,), n / 3),
    "subclass": lambda n: TwoTensor(torch.full((2,), n / 3), torch.full((2,), n / 7)),
}
CONTAINERS = {
    "dict": lambda value: {"in": value},
    "dict with a tensor": lambda value: {"in": value, "zero": torch.zeros(1)},
    "dict by enum": lambda value: {Phase.MAIN: value},
    "list": lambda value: [value],
    "tuple": lambda value: (value, None),
    "namespace": lambda value: argparse.Namespace(content=value),
    "dataclass": Box,
    "object": Holder,
}
OPTIMIZERS = {
    "SGD": {"lr": 0.02, "momentum": 0.9},
    "AdamW": {"lr": 0.01, "amsgrad": True},
    "NAdam": {"lr": 0.01},
    "Adagrad": {"lr": 0.01},
}
SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "nested": lambda optimizer: WarmUp(optimizer, [lr_scheduler.StepLR(optimizer, 2, 0.5)]),
}


@dataclasses.dataclass
class Extra:
    value: str
    containers: list[str]
    """From the inside out."""
    by_rank: str | None

    def make(self, number, rank):
        value = (VALUES | TENSORS)[self.value](number and number + rank * bool(self.by_rank))
        for name in self.containers:
            value = CONTAINERS[name](value)
        return {"marked": engines.PerRank, "unmarked": Holder, None: lambda same: same}[self.by_rank](value)


class Average:
    """A moving average of a weight's norm, which the optimizer's hook updates."""

    def __init__(self):
        self.value = torch.zeros(())

    def update(self, optimizer, *_):
        self.value = self.value / 2 + optimizer.param_groups[0]["lr"]

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@dataclasses.dataclass
class Job:
    layers: list[str]
    tied: bool
    prefixed: bool
    optimizer: str
    scheduler: str
    extras: list[Extra]
    steps: int
    """Before the save."""
    stepped: bool
    """Whether the job that resumes has taken a step of its own."""
    checkpoint: dict

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        extras = [
            Extra(
                rng.choice([*VALUES, *TENSORS]),
                rng.choices(list(CONTAINERS), k=rng.randrange(3)),
                rng.choice([None, None, "marked", "unmarked"]),
            )
            for _ in range(6)
        ]
        return cls(
            layers=rng.choices(list(LAYERS), k=rng.randint(1, 3)),
            tied=rng.random() < 0.3,
            prefixed=rng.random() < 0.15,
            optimizer=rng.choice(list(OPTIMIZERS)),
            scheduler=rng.choice(list(SCHEDULERS)),
            extras=extras,
            steps=rng.randint(1, 4),
            stepped=rng.random() < 0.3,
            checkpoint=rng.choice(
                [{"writer": "fast"}, {"writer": "torch"}, {"writer": "pinned", "snapshot": "lazy"}]
            ),
        )

    def start(self, seed):
        torch.manual_seed(seed)
        first, last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        if self.tied:
            last.weight = first.weight
        model = nn.Sequential(first, *(LAYERS[name](WIDTH) for name in self.layers), last)
        model = Prefixed(model) if self.prefixed else model
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = getattr(torch.optim, self.optimizer)(trained, **OPTIMIZERS[self.optimizer])
        optimizer.register_step_post_hook((average := Average()).update)
        scheduler = SCHEDULERS[self.scheduler](optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average}

    def extra(self, number, rank):
        return {f"extra {index}": extra.make(number, rank) for index, extra in enumerate(self.extras)}
