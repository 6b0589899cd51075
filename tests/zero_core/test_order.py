"""Stage 3's check that all ranks run the same blocks, once it has learnt their usual order."""

import random
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    Stack,
    assert_close,
    assert_equal,
    batch,
    case,
    compare,
    mse,
    plain,
    reference_steps,
    sgd,
    wrap,
    zero_steps,
)
from zero_core import ZeroError
from zero_core.sharding.fsdp import lockstep

USUAL = (0, 1, 2, 3)


class Routed(nn.Module):
    """Blocks 1 and 2 have one size, and the others differ."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(7, width), nn.Tanh(), nn.Linear(width, 7)) for width in (3, 9, 9, 20)
        )
        self.head = nn.Linear(7, 5)

    def forward(self, x, route=USUAL, cut=None):
        for index in route:
            x = self.blocks[index](x)
            x = x.detach() if index == cut else x
        return self.head(x)


def _loss(model, step, rank, micro=0, **path):
    return mse(lambda x: model(x, **path).cpu(), step, rank, micro)


@contextmanager
def _deaf(is_deaf):
    """A GPU's host runs far ahead of any answer. Over gloo it would hear of a wrong turn at once."""
    with mock.patch.object(lockstep.Lockstep, "_right_so_far", lambda _: True) if is_deaf else nullcontext():
        yield


def _evaluate(model, optimizer, **path):
    with torch.no_grad():
        _loss(model, 9, None, **path)


def _train(model, optimizer, **path):
    _loss(model, 9, None, **path).backward()
    optimizer.step()


def _accumulate(model, optimizer, **path):
    with model.no_sync():
        _loss(model, 9, None, **path).backward()


def _skip_backward(model, optimizer, odd=False):
    loss = _loss(model, 9, None)
    optimizer.step() if odd else loss.backward()


def _read(model, optimizer, odd=False):
    model.head.weight.norm() if odd else _evaluate(model, optimizer)


WRONG_TURNS = [
    (_train, {"route": (0, 2, 1, 3)}, "blocks.1", "blocks.2"),
    (_train, {"route": (3,)}, "blocks.0", "blocks.3"),
    (_train, {"route": (0, 1, 2)}, "blocks.3", "the end of forward"),
    (_train, {"route": (0, 1, 2, 3, 0)}, "blocks.0", "the end of forward"),
    (_train, {"cut": 1}, "gradients of blocks.2", "gradients of the model"),
    (_evaluate, {"route": (0, 2, 1, 3)}, "blocks.1", "blocks.2"),
    (_accumulate, {"cut": 2}, "weights of blocks.1", "the end of backward"),
    (_skip_backward, {"odd": True}, "blocks.3", "the optimizer's step"),
    (_read, {"odd": True}, "weights of the model", "a read of head.weight"),
]


def take_wrong_turns(**options):
    _, model, optimizer = wrap(Routed, sgd, stage=3, wrap=["blocks.*"], **options)
    reference, reference_optimizer = plain(Routed, sgd)
    is_odd = dist.get_rank() == dist.get_world_size() - 1
    for is_deaf in (False, True):
        for run, path, *places in WRONG_TURNS:
            with case(run.__name__, path, is_deaf):
                # Each round also shows that training goes on after the error before it.
                zero_steps(model, optimizer, [0], _loss)
                reference_steps(reference, reference_optimizer, [0], _loss)
                if run is _accumulate:
                    run(model, optimizer), optimizer.zero_grad(), optimizer.step()
                before = model.full_state_dict()
                with _deaf(is_deaf), pytest.raises(ZeroError, match="same blocks") as error:
                    run(model, optimizer, **(path if is_odd else {}))
                assert all(place in str(error.value) for place in places), error.value
                optimizer.zero_grad()
                assert_equal(model.full_state_dict(), before)
    assert_close(model, reference, 1e-4)


def go_on_with_only_zero_grad():
    """The rank that had finished its forward still has the model's own weights gathered, and no other has."""
    _, model, optimizer = wrap(Routed, sgd, stage=3, wrap=["blocks.*"])
    reference, reference_optimizer = plain(Routed, sgd)
    for step in range(2):
        with pytest.raises(ZeroError, match="same blocks"):
            _train(model, optimizer, route=USUAL[:3] if dist.get_rank() else USUAL)
        optimizer.zero_grad()
        zero_steps(model, optimizer, [step], _loss)
        reference_steps(reference, reference_optimizer, [step], _loss)
    assert_close(model, reference)


def see_true_weights_after_a_wrong_turn():
    _, model, optimizer = wrap(Routed, sgd, stage=3, wrap=["blocks.*"])
    zero_steps(model, optimizer, [0], _loss)
    expected, seen = model.full_state_dict(), {}
    for name, layer in model.module.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(
                lambda layer, *_, name=name: seen.update(
                    {f"{name}.weight": layer.weight.to("cpu", copy=True)}
                )
            )
    with _deaf(True), pytest.raises(ZeroError, match="same blocks"):
        _evaluate(model, optimizer, route=(3,) if dist.get_rank() else USUAL)
    assert len(seen) == (0 if dist.get_rank() else 9)
    assert_equal(seen, {name: expected[name] for name in seen})


def _dropping(model, step, rank, micro):
    draw = random.Random(10 * step + micro)
    return _loss(model, step, rank, micro, route=[index for index in USUAL if draw.random() < 0.7])


def _with_evaluation(model, step, rank, micro):
    for _ in range(step % 3):
        _evaluate(model, None, route=USUAL[::-1])
    return _loss(model, step, rank, micro)


def _waits_in_second_step(make_model, loss=mse, micros=1, no_sync=False, **options):
    run = partial(zero_steps, loss=loss, micros=lambda step: micros, no_sync=no_sync)
    model, optimizer, *_ = compare(
        make_model, steps=1, loss=loss, micros=lambda step: micros, no_sync=no_sync, stage=3, **options
    )
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        run(model, optimizer, [1])
    # Less the gradients' norm, which on a GPU is no host collective.
    return sum(not call.kwargs.get("async_op") for call in all_reduce.call_args_list) - 1


def _two_passes(model, step, rank, micro):
    return mse(model, step, rank, 0) + mse(model, step, rank, 1)


def _orders():
    take_wrong_turns()
    go_on_with_only_zero_grad()
    see_true_weights_after_a_wrong_turn()
    blocks = {"wrap": ["blocks.*"]}
    compare(Routed, steps=8, loss=_dropping, micros=lambda step: 1 + step % 2, stage=3, **blocks)
    compare(Routed, steps=5, loss=_with_evaluation, stage=3, **blocks)
    assert _waits_in_second_step(partial(Stack, depth=12)) == 3
    assert _waits_in_second_step(partial(Stack, True)) == _waits_in_second_step(partial(Stack, False)) == 3
    assert _waits_in_second_step(Routed, partial(_loss, route=(0, 1, 1, 1, 1, 3)), **blocks) == 3
    assert _waits_in_second_step(partial(Stack, False), _two_passes) == 4
    assert _waits_in_second_step(Stack, micros=3, no_sync=True) == 7


@pytest.mark.slow
def test_wrong_orders_fail_and_changed_ones_train():
    run_ranks(_orders, 2)


@pytest.mark.slow
def test_replicas_hear_of_a_wrong_turn():
    run_ranks(take_wrong_turns, 4, extra_dp_size=2, timeout=280)


def _stuck():
    _, model, optimizer = wrap(Routed, sgd, stage=3, wrap=["blocks.*"])
    zero_steps(model, optimizer, [0], _loss)
    lockstep._PATIENCE = timedelta(seconds=0.5)
    x = batch(0)[0]
    if dist.get_rank():
        with pytest.raises(ZeroError, match=r"blocks\.3 while another is at the weights of blocks\.0"):
            model(x, route=(3,))
        dist.barrier()
        return
    model.blocks[0].register_forward_hook(lambda *_: dist.barrier())
    with pytest.raises(ZeroError, match=r"blocks\.0 while another is at the weights of blocks\.3"):
        model(x)


def test_a_collective_inside_the_model_does_not_hide_the_error():
    run_ranks(_stuck, 2)
