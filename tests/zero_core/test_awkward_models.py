"""Models that do not run each of their weights once, in order, train as in unwrapped PyTorch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    STAGES,
    Block,
    Stack,
    assert_close,
    batch,
    case,
    compare,
    mlp,
    mse,
    plain,
    reference_backward,
    sgd,
    wrap,
    zero_steps,
)
from zero_core import ZeroError


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))
        self.head, self.never = nn.Linear(7, 5), nn.Linear(3, 3)

    def forward(self, x, route):
        for expert in route:
            x = self.experts[expert](x)
        return self.head(x)


def _routed(model, step, rank, micro):
    x, y = batch(step, rank, micro)
    route = [[(0,), (1,)], [(2, 1), (1, 2)], [(), (0, 0)], [(1,), (1,)]][step][rank]
    return (model(x, route) - y).pow(2).mean()


def _detached_on_rank_one(model, step, rank, micro):
    return torch.ones((), requires_grad=True) * 2 if rank == 1 and step == 1 else mse(model, step, rank)


def _paths():
    for stage in (0, 1, 2):
        compare(Router, steps=4, loss=_routed, stage=stage, max_norm=1.0)
        compare(mlp, loss=_detached_on_rank_one, stage=stage)
        with case("a different number of backward passes", stage):
            _, model, optimizer = wrap(stage=stage)
            reference, reference_optimizer = plain()
            for step in range(2):
                for micro in range(2 * dist.get_rank()):
                    mse(model, step, micro=micro).backward()
                for micro in range(2):
                    (mse(reference, step, 1, micro) / 2).backward()
                for each in (optimizer, reference_optimizer):
                    each.step(), each.zero_grad()
            assert_close(model, reference)
    compare(Router, steps=4, loss=_routed, stage=3, wrap=[], max_norm=1.0)
    compare(Router, steps=4, loss=_routed, stage=3, wrap=[], micros=lambda step: 2, no_sync=True)
    _, model, _ = wrap(Router, stage=3)
    with pytest.raises(ZeroError, match=r"same blocks.*experts\.[01] .*experts\.[01]\b"):
        _routed(model, 0, dist.get_rank(), 0)


def test_paths_that_depend_on_the_data():
    run_ranks(_paths, 2)


def _frozen_norms(reentrant):
    model = Stack(reentrant)
    for block in model.blocks:
        block.norm.requires_grad_(False)
    return model


class Looped(nn.Module):
    """One block's weights in several reentrant passes: gradients arrive after their bucket has left."""

    def __init__(self):
        super().__init__()
        self.first, self.block, self.head = nn.Linear(7, 7), Block(), nn.Linear(7, 5)

    def forward(self, x):
        x = self.first(x)
        for part in (self.block, self.block, self.block, self.head):
            x = checkpoint(part, x, use_reentrant=True)
        return x


def _tied():
    model = Stack()
    model.blocks[2].up.weight = model.blocks[1].up.weight
    return model


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(5, 7), nn.MultiheadAttention(7, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        x = self.attention(x, x, x)[0]
        for block in self.blocks:
            x = block(x)
        return nn.functional.linear(x, self.embedding.weight)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(7, 6).double(), nn.Linear(6, 5)
        self.phase = nn.Parameter(torch.randn(5, dtype=torch.complex64))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.table = nn.Embedding(4, 5)
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)

    def forward(self, x):
        y = self.narrow(self.wide(x.double()).float()) + self.table(torch.tensor(2)) + self.nothing.sum()
        return (y * self.phase).real + self.conv(torch.ones(1, 2, 2, 2)).sum()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(7, 5)

    def forward(self, x):
        return self.lstm(x[None])[0][0]


def _in_place():
    return nn.Sequential(nn.Unflatten(0, (1, -1)), nn.Linear(7, 9), nn.ReLU(inplace=True), nn.Linear(9, 5))


def _penalised(model, step, rank, micro):
    return mse(model, step, rank) + 0.1 * sum(p.pow(2).sum() for p in model.parameters())


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 5, sparse=True)

    def forward(self, x):
        return self.table(x.argmax(1))


def _bare_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def _gradient_penalty(model, step, rank, micro):
    x = batch(step, rank)[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.pow(2).mean()


def _moved(model, step, rank, micro):
    getattr(model, "module", model).to("cpu")
    return mse(model.to("cpu"), step, rank)


def _models():
    for stage in STAGES:
        for make in (
            partial(_frozen_norms, True),
            partial(_frozen_norms, False),
            Looped,
            Leaky,
            Recurrent,
            _in_place,
        ):
            compare(make, stage=stage, overlap_allgather=make is Leaky)
        compare(Mixed, sgd, stage=stage)
        model = compare(_tied, stage=stage)[0]
        state = model.full_state_dict()
        assert state["blocks.2.up.weight"] is state["blocks.1.up.weight"]
        compare(mlp, sgd, loss=_penalised, stage=stage)
        compare(mlp, loss=_moved, stage=stage)
        _, model, optimizer = wrap(Sparse, _bare_sgd, stage=stage)
        reference, reference_optimizer = plain(Sparse, _bare_sgd)
        zero_steps(model, optimizer, [0]), reference_backward(reference, 0), reference_optimizer.step()
        assert_close(model, reference)
    compare(Stack, loss=_gradient_penalty, stage=2)
    with pytest.raises(ZeroError, match=r"create_graph.*stage 2"):
        compare(Stack, loss=_gradient_penalty, stage=3)
    _, model, _ = wrap(Leaky, stage=3, wrap=["embedding"])
    with pytest.raises(ZeroError, match=r"embedding\.weight is sharded.*zero\.wrap"):
        mse(model, 0)


@pytest.mark.slow
def test_awkward_models():
    run_ranks(_models, 2)
