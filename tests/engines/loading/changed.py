"""A small model that can be built before and after a change, and plain PyTorch's way across that change."""

import copy
from collections import OrderedDict

import torch
from torch import nn

RENAME = {"encoder.": "backbone."}


def net(body="encoder", vocab=7, width=4, seed=0, tied=False):
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, width))
    layers.register_buffer("scale", torch.rand(width))
    parts = {"embed": nn.Embedding(vocab, width), body: layers, "head": nn.Linear(width, vocab)}
    if tied:
        parts["head"].weight = parts["embed"].weight
    return nn.Sequential(OrderedDict(parts))


def train(model, optimizer, *schedulers, steps=3):
    for _ in range(steps):
        loss = model(torch.arange(5)).float().square().mean()
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        optimizer.step()
        optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()


def by_decay(model, decay=0.1, **settings):
    matrices, vectors = (
        [p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False)
    )
    return [{"params": vectors, "weight_decay": 0.0, **settings}, {"params": matrices, "weight_decay": decay}]


def pasted(saved, into):
    into = into.detach().clone()
    common = tuple(slice(min(sizes)) for sizes in zip(saved.shape, into.shape, strict=True))
    into[common] = saved[common]
    return into


def moments(model, optimizer):
    return {name: copy.deepcopy(optimizer.state[p]) for name, p in model.named_parameters()}


def by_hand(weights, state, model, optimizer):
    """Put weights and Adam's state, by the old names, into a model that has a backbone and other shapes."""
    live = model.state_dict()
    model.load_state_dict({k: pasted(weights[k.replace("backbone", "encoder")], v) for k, v in live.items()})
    for name, parameter in model.named_parameters():
        optimizer.state[parameter] = {
            key: pasted(value, torch.zeros_like(parameter)) if value.ndim else value.clone()
            for key, value in state[name.replace("backbone", "encoder")].items()
        }


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
