"""Loops as people write them, each run under ZeRO and unwrapped."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import engines
from engines.testing.ranks import run_ranks
from tests.zero_core.reference import Stack, assert_close, batch, build, case, mse, plugin, sgd
from zero_core import ZeroError


def agree(loop, stages, make_model=Stack):
    """`loop(model, optimizer, backward)` must leave the same weights, and return the same, both ways."""
    world, reference = dist.get_world_size(), build(make_model)

    def every_rank(step, loss=mse, **options):
        for rank in range(world):
            (loss(reference, step, rank) / world).backward(**options)

    def under_zero(stage):
        net = build(make_model)
        model, optimizer = plugin(stage=stage).configure(net, sgd(net))

        def this_rank(step, loss=mse, **options):
            optimizer.backward(loss(model, step, dist.get_rank()), **options)

        torch.testing.assert_close(loop(model, optimizer, this_rank), expected)
        assert_close(model, reference)

    expected = loop(reference, sgd(reference), every_rank)
    for stage in stages:
        with case(loop, stage):
            under_zero(stage)


def steps(model, optimizer, backward):
    for step in range(2):
        backward(step)
        optimizer.step()
        optimizer.zero_grad()


def _roll_back(model, optimizer, backward):
    steps(model, optimizer, backward)
    best = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    steps(model, optimizer, backward)
    model.load_state_dict(best[0])
    optimizer.load_state_dict(best[1])
    steps(model, optimizer, backward)


def _perturbed(model, step, rank):
    x, y = batch(step, rank)
    (grad,) = torch.autograd.grad((model(x.requires_grad_()) - y).pow(2).mean(), x)
    return (model(x + 0.1 * grad.sign()) - y).pow(2).mean()


def _adversarial(model, optimizer, backward):
    steps(model, optimizer, lambda step: backward(step, _perturbed))


def _interrupted(model, step, rank):
    loss = mse(model, step, rank) + mse(model, step, rank, 1)
    model.state_dict()
    with torch.no_grad():
        model(torch.ones(1, 7))
    return loss


def _evaluating_before_backward(model, optimizer, backward):
    steps(model, optimizer, lambda step: backward(step, _interrupted))


def _loops():
    for loop in (_roll_back, _adversarial, _evaluating_before_backward):
        agree(loop, [0, 2, 3])
    model, _ = plugin().configure(nn.Linear(2, 2))
    with pytest.raises(ZeroError, match="precision"):
        model.half()


def test_loops_agree_with_unwrapped_pytorch():
    run_ranks(_loops, 2)


def _two_more_batches(folder):
    with plugin(stage=2, checkpoint={"directory": folder}) as zero:
        loader = zero.prepare_dataloader(range(48), global_batch_size=8, shuffle=True)
        zero.configure(net := build(), sgd(net))
        extra = {"cursor": engines.PerRank(-1)}
        if zero.checkpointer.steps():
            with pytest.warns(UserWarning, match="cursor is PerRank state"):
                start = zero.resume(extra)
            assert extra["cursor"].value == -1
        else:
            start = 0
        batches = iter(loader)
        samples = next(batches).tolist() + next(batches).tolist()
        handle = zero.save(start + 2, {"cursor": engines.PerRank(zero.rank)})
    return samples, handle.path


def test_the_loader_and_cursors_across_world_sizes(tmp_path):
    samples = []
    for world in (4, 2, 4):
        results = run_ranks(_two_more_batches, world, tmp_path)
        samples += [sample for own, _ in results for sample in own]
        assert list(engines.load(results[0][1])["cursor"]) == list(range(world))
    assert sorted(samples) == list(range(48))
