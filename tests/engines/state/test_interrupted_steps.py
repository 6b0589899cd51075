"""A save after an exception in the middle of `optimizer.step()` is refused, and no other is."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim import adam

import engines
from engines.testing.ranks import run_ranks
from zero_core import ZeroPlugin


def refused():
    return pytest.raises(engines.SaveFailed, match=r"step\(\) was interrupted")


@contextlib.contextmanager
def second_group_fails():
    update, calls = adam.adam, []

    def failing(*args, **keys):
        if calls:
            raise torch.OutOfMemoryError
        calls.append(update(*args, **keys))

    with mock.patch.object(adam, "adam", failing), pytest.raises(torch.OutOfMemoryError):
        yield


def make():
    model = torch.nn.Linear(4, 4)
    return model, torch.optim.Adam([{"params": [parameter]} for parameter in model.parameters()])


@pytest.fixture
def job(tmp_path):
    model, optimizer = make()
    model(torch.ones(4)).sum().backward()
    with engines.Checkpointer(tmp_path) as ckpt:
        yield ckpt, model, optimizer, {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("closure", [None, lambda: 0.0])
def test_whatever_holds_the_half_made_state_is_refused(job, closure):
    ckpt, model, optimizer, state = job
    with second_group_fails():
        optimizer.step(closure)
    for held in (state, {"m": model}, {"m": model.state_dict()}, {"o": [optimizer.state_dict()]}):
        with refused():
            ckpt.save(1, held)
    assert ckpt.steps() == []
    ckpt.save(1, {"another": make()[0]})


@pytest.mark.parametrize("then", ["step", "resume", "load_state_dict", "another optimizer"])
def test_saves_work_again_once_the_run_has_moved_on(job, then):
    ckpt, model, optimizer, state = job
    ckpt.save(1, state)
    earlier = copy.deepcopy(optimizer.state_dict())
    with second_group_fails():
        optimizer.step()
    if then == "another optimizer":
        state["optimizer"] = torch.optim.SGD(model.parameters())
    if then == "resume":
        ckpt.resume(state)
    elif then == "load_state_dict":
        optimizer.load_state_dict(earlier)
    else:
        state["optimizer"].step()
    ckpt.save(2, state)
    assert ckpt.steps() == [1, 2]


def test_a_failed_closure_has_changed_nothing_and_a_hook_may_save(job):
    ckpt, _, optimizer, state = job
    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure=lambda: 1 / 0)
    ckpt.save(1, state)
    optimizer.register_step_post_hook(lambda *_: ckpt.save(2, state))
    assert optimizer.step(lambda: 3.0) == 3.0
    assert ckpt.steps() == [1, 2]


def test_a_hook_before_the_step_may_save_or_raise(job):
    ckpt, _, optimizer, state = job
    optimizer.step()
    optimizer.register_step_pre_hook(lambda *_: ckpt.save(1, state).wait())
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    ckpt.save(2, state)
    assert ckpt.steps() == [1, 2]


def test_every_call_of_a_closure_may_save_and_a_late_failure_interrupts(job):
    ckpt, model, _, _ = job
    optimizer, calls = torch.optim.LBFGS(model.parameters()), itertools.count(1)

    def closure():
        ckpt.save(step := next(calls), {"model": model})
        if step == 3:
            raise KeyboardInterrupt
        optimizer.zero_grad()
        (loss := (model(torch.ones(4)) + 5).pow(4).sum()).backward()
        return loss

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure)
    with refused():
        ckpt.save(4, {"model": model})
    assert ckpt.steps() == [1, 2, 3]


def test_an_optimizer_that_cannot_be_hashed_still_steps(job):
    class Comparable(torch.optim.SGD):
        __hash__ = None

    ckpt, model, _, _ = job
    before = model.bias.clone()
    Comparable(model.parameters(), lr=1).step()
    assert torch.equal(model.bias, before - 1)
    ckpt.save(1, {"model": model})


@pytest.mark.slow
def test_a_compiled_step_is_never_taken_for_interrupted(job):
    ckpt, _, optimizer, state = job
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    for number, step in enumerate([compiled, optimizer.step, compiled, compiled]):
        step()
        ckpt.save(number, state)
    assert ckpt.steps() == [0, 1, 2, 3]


def _under_zero(home):
    for stage in range(4):
        keys = {"directory": home / str(stage), "writer": "pinned"}
        with ZeroPlugin(stage=stage, precision="bf16", checkpoint=keys) as zero:
            model, optimizer = zero.configure(*make())
            zero.save(1)
            optimizer.backward(model(torch.ones(4)).sum())
            with second_group_fails():
                optimizer.step()
            with refused():
                zero.save(2)
            with refused():
                zero.checkpointer.save(2, {"model": model})
            assert zero.resume() == 1
            zero.save(2).wait()
    model, optimizer = make()
    model(torch.ones(4)).sum().backward()
    with second_group_fails() if dist.get_rank() else contextlib.nullcontext():
        optimizer.step()
    with engines.Checkpointer(home / "one rank") as ckpt, refused():
        ckpt.save(1, {"model": model})


def test_all_ranks_refuse_at_every_stage(tmp_path):
    run_ranks(_under_zero, 2, tmp_path)
