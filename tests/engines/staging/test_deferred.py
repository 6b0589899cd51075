"""Lazy snapshots of plain optimizers. The copy is held until the test lets it go."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import engines
from engines.staging.snapshot import SnapshotFile
from engines.testing.ranks import run_ranks
from tests.engines.support import ASYNC, Gate, assert_same


@pytest.fixture
def copying(monkeypatch):
    allowed, read_into = threading.Event(), SnapshotFile.read_into

    def gated(file, offset, buffer):
        if file.deferred:
            assert allowed.wait(30)
        read_into(file, offset, buffer)

    monkeypatch.setattr(SnapshotFile, "read_into", gated)
    yield allowed
    allowed.set()


def build(make_optimizer=lambda parameters: torch.optim.AdamW(parameters, fused=True)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Linear(13, 5))
    state = {"model": model, "optimizer": make_optimizer(model.parameters()), "ema": copy.deepcopy(model)}
    backward(state)
    state["optimizer"].step()
    return state


def backward(state):
    state["model"](torch.randn(4, 7)).square().sum().backward()


def eagerly(state, path):
    engines.save(state, path)
    return engines.load(path)


@pytest.mark.parametrize("writer", ASYNC)
def test_a_lazy_save_holds_its_moment_through_accumulation_batch_norm_and_an_ema(tmp_path, copying, writer):
    state = build()
    expected = eagerly(state, tmp_path / "expected")
    with engines.Checkpointer(tmp_path / "run", writer=writer, snapshot="lazy") as checkpointer:
        handle = checkpointer.save(1, state)
        with torch.no_grad():
            state["ema"][0].weight.lerp_(state["model"][0].weight, 0.5)
        backward(state)
        backward(state)
        stall = handle.stall
        threading.Timer(0.1, copying.set).start()
        state["optimizer"].step()
        assert copying.is_set() and handle.stall > stall
    assert_same(engines.load(handle.path), expected)


def test_a_load_through_any_checkpointer_waits_for_the_copy(tmp_path, copying):
    state = build()
    with (
        engines.Checkpointer(tmp_path / "old") as old,
        engines.Checkpointer(tmp_path / "run", writer="pinned", snapshot="lazy") as checkpointer,
    ):
        old.save(1, state)
        state["optimizer"].step()
        expected = eagerly(state, tmp_path / "expected")
        handle = checkpointer.save(2, state)
        threading.Timer(0.1, copying.set).start()
        old.load(state)
    assert_same(engines.load(handle.path), expected)


@pytest.mark.parametrize("writer", ASYNC)
def test_an_edit_before_the_copy_fails_the_save(tmp_path, copying, writer):
    state = build()
    with engines.Checkpointer(tmp_path, writer=writer, snapshot="lazy") as checkpointer:
        handle = checkpointer.save(1, state)
        with torch.no_grad():
            state["model"][2].weight += 1
        copying.set()
        with pytest.raises(engines.SaveFailed, match=r"model/2\.weight was changed"):
            handle.wait()
        checkpointer.save(2, state).wait()
        assert checkpointer.steps() == [2]


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 1


class Delegating(torch.optim.Optimizer):
    """Wrappers often skip `Optimizer.__init__`, so a hook lands on the optimizer inside, if anywhere."""

    def __init__(self, parameters):
        self.inner = torch.optim.AdamW(parameters, fused=True)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    ("snapshot", "optimizer"), [("auto", torch.optim.AdamW), ("lazy", ScheduleFree), ("lazy", Delegating)]
)
def test_nothing_is_deferred_that_no_fence_guards(tmp_path, copying, snapshot, optimizer):
    with engines.Checkpointer(tmp_path, writer="pinned", snapshot=snapshot) as checkpointer:
        checkpointer.save(1, build(optimizer)).wait(5)
        assert checkpointer.steps() == [1]


def test_an_optimizer_with_a_fence_can_still_be_copied_and_stepped(tmp_path):
    state = build()
    with engines.Checkpointer(tmp_path, writer="pinned", snapshot="lazy") as checkpointer:
        checkpointer.save(1, state)
        twin = copy.deepcopy(state)
        for one in (state, twin):
            torch.manual_seed(1)
            one["optimizer"].zero_grad()
            backward(one)
            one["optimizer"].step()
    assert_same(twin["model"].state_dict(), state["model"].state_dict())


def one_writer(home):
    with pytest.MonkeyPatch.context() as patch:
        gate = Gate(patch, home)
        with engines.Checkpointer(home / "run", writer="pinned", data_parallel="machine", timeout=5) as ckpt:
            with gate:
                handle = ckpt.save(1, {"weight": torch.ones(100)})
                handle.wait_staged()
                assert not handle.done()
                dist.barrier()
            handle.wait()


def test_a_rank_with_nothing_to_write_does_not_wait_for_the_commit(tmp_path):
    run_ranks(one_writer, 2, tmp_path)
