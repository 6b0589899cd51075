"""Drawn models, options and world sizes agree with unwrapped PyTorch."""

from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from engines.testing.ranks import run_ranks
from tests.zero_core.reference import batch, case, compare

LAYERS = st.fixed_dictionaries(
    {
        "width": st.integers(1, 20),
        "bias": st.booleans(),
        "frozen": st.sampled_from([False, False, False, True]),
        "kind": st.sampled_from(
            ["plain", "plain", "twice", "optional", "reentrant", "checkpointed", "scaled"]
        ),
    }
)
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    "AdamW": {"lr": 0.01, "eps": 1e-2},
    "RMSprop": {"lr": 0.003, "eps": 1e-2, "centered": True},
    "Adafactor": {"lr": 0.01, "eps": (1e-2, 1e-3)},
}


class Layer(nn.Module):
    def __init__(self, width, bias, frozen, kind):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(7, width, bias), nn.Tanh(), nn.Linear(width, 7, bias))
        self.gain = nn.Parameter(torch.tensor(0.7)) if kind == "scaled" else 1.0
        self.kind = kind
        self.body[0].requires_grad_(not frozen)

    def forward(self, x, skip):
        if self.kind in ("reentrant", "checkpointed"):
            return x + checkpoint(self.body, x, use_reentrant=self.kind == "reentrant")
        if self.kind == "optional" and skip:
            return x * 1
        return x + self.gain * self.body(self.body(x) if self.kind == "twice" else x)


class Drawn(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first, self.head = nn.Linear(7, 7), nn.Linear(7, 5)
        self.layers = nn.ModuleList(Layer(**layer) for layer in layers)

    def forward(self, x, route):
        x = self.first(x)
        for index, layer in enumerate(self.layers):
            x = layer(x, skip=(route + index) % 3 > 0)
        return self.head(x)


@st.composite
def scenarios(draw, world):
    stage, precision = (
        draw(st.integers(0, 3)),
        draw(st.sampled_from(["fp32", "fp32", "fp32", "bf16", "fp16"])),
    )
    options = st.fixed_dictionaries(
        {
            "extra_dp_size": st.sampled_from([1, *(n for n in range(1, world) if world % n == 0)]),
            "reduce_bucket_size": st.sampled_from([1, 200, 1000, 2**20]),
            "overlap_communication": st.booleans(),
            "overlap_allgather": st.booleans(),
            "reshard_after_forward": st.booleans(),
            "cpu_offload": st.booleans(),
            "max_norm": st.sampled_from([None, 0.1, 10.0]),
            "norm_type": st.sampled_from([2.0, 1.0, float("inf")]),
            "no_sync": st.booleans(),
        }
    )
    layers = draw(st.lists(LAYERS, min_size=1, max_size=4))
    # A lone layer has no sibling, so its linear layers would be the blocks, and ranks may not skip those.
    wrap = {"wrap": ["Layer"]} if stage == 3 and [layer["kind"] for layer in layers] == ["optional"] else {}
    return {
        "layers": layers,
        "optimizer": draw(st.sampled_from(list(OPTIMIZERS)[: 3 if stage == 3 else 4])),
        "micros": draw(st.lists(st.integers(1, 3), min_size=3, max_size=3)),
        "options": {"stage": stage, "precision": precision, "initial_scale": 64, **wrap, **draw(options)},
    }


def _loss(model, step, rank, micro):
    x, y = batch(step, rank, micro)
    return (model(x, step + rank * (micro + 1)).float() - y).pow(2).mean()


def _optimizer(name, model):
    return getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name])


def _check(drawn):
    for scenario in drawn:
        with case(scenario):
            compare(
                partial(Drawn, scenario["layers"]),
                partial(_optimizer, scenario["optimizer"]),
                loss=_loss,
                micros=scenario["micros"].__getitem__,
                tolerance={"fp32": 2e-5, "fp16": 3e-3, "bf16": 2e-2}[scenario["options"]["precision"]],
                **scenario["options"],
            )


def _draw(world, count):
    """Drawn here and run in one launch, since starting ranks costs more than a scenario."""
    drawn = []

    @seed(world)
    @settings(
        max_examples=count,
        database=None,
        phases=[Phase.generate],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(scenarios(world))
    def collect(scenario):
        drawn.append(scenario)

    collect()
    return drawn


@pytest.mark.slow
@pytest.mark.parametrize(("world", "count"), [(1, 5), (2, 20), (3, 6), (4, 6)])
def test_drawn_scenarios(world, count):
    run_ranks(_check, world, _draw(world, count))


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3, 4])
def test_many_drawn_scenarios(world):
    run_ranks(_check, world, _draw(world, 240 // world), timeout=280)
