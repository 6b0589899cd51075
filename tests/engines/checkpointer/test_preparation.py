"""What `auto_prepare` does before the first save, and what it must leave alone."""

import gc
import os
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import engines
from engines.builtin.pinned import PinnedEngine
from engines.ranks.team import Exchange
from engines.testing import run_ranks
from tests.engines.saving.test_steady import counting
from zero_core import ZeroPlugin


class Loader:
    asked = 0

    def state_dict(self):
        self.asked += 1
        return {"position": 3}

    def load_state_dict(self, state):
        pass


def make():
    torch.manual_seed(0)
    model = nn.Linear(512, 512)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "loader": Loader()}


def step(state):
    state["model"](torch.ones(512)).sum().backward()
    state["optimizer"].step()


def arena(checkpointer):
    """Once the background has done all that it was given."""
    checkpointer.wait()
    return checkpointer._saver.choice.engine._arena


@pytest.mark.parametrize("told_by", ["resume", "maybe_save before the step", "maybe_save after it"])
def test_the_first_save_finds_its_plan_its_memory_and_its_lease(tmp_path, told_by):
    state, folder = make(), tmp_path / "run"
    with engines.Checkpointer(folder, writer="pinned", snapshot="lazy", every_steps=10) as checkpointer:
        if told_by == "resume":
            checkpointer.resume(state)
        elif "before" in told_by:
            checkpointer.maybe_save(1, state)
        assert not arena(checkpointer).view and not folder.exists()
        step(state)
        if "after" in told_by:
            checkpointer.maybe_save(1, state)
        assert arena(checkpointer).generation == 1 and not state["loader"].asked
        assert [name for name in os.listdir(folder) if "lease" in name]
        step(state)
        with counting() as counts:
            handle = checkpointer.save(2, state)
        assert not counts and arena(checkpointer).generation == 1
    saved = engines.load(handle.path)
    assert torch.equal(saved["model"]["weight"], state["model"].weight) and saved["loader"] == {"position": 3}


@pytest.mark.parametrize("case", ["load", "resume with no step", "resume with no optimizer", "switched off"])
def test_a_job_that_may_never_save_takes_nothing(tmp_path, case):
    state = make()
    step(state)
    with engines.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
    before = sorted(os.listdir(tmp_path))
    with engines.Checkpointer(tmp_path, writer="pinned", auto_prepare=case != "switched off") as checkpointer:
        read = checkpointer.load if case == "load" else checkpointer.resume
        read({"model": state["model"]} if "optimizer" in case else state)
        step(make() if "no step" in case else state)
        assert not arena(checkpointer).view and sorted(os.listdir(tmp_path)) == before


def _resume_and_train(folder):
    with ZeroPlugin(stage=1, checkpoint={"directory": folder, "writer": "pinned"}) as zero:
        plain = nn.Linear(8, 8)
        model, optimizer = zero.configure(plain, torch.optim.AdamW(plain.parameters()))
        zero.resume()
        optimizer.backward(model(torch.ones(8)).sum())
        optimizer.step()
        return bool(arena(zero.checkpointer).view), folder.exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_has_not_said_when_it_saves_leaves_the_directory_alone(tmp_path, ranks):
    assert run_ranks(_resume_and_train, ranks, tmp_path / "run") == [(True, False)] * ranks


def test_waiting_for_a_step_keeps_nothing_alive(tmp_path):
    state = make()
    with engines.Checkpointer(tmp_path, writer="pinned") as checkpointer:
        checkpointer.resume(state)
        references = list(map(weakref.ref, state.values()))
        del state
        gc.collect()
        assert not any(reference() for reference in references)
        step(make())


def test_another_checkpointer_keeps_its_lease_and_trouble_waits_for_the_save(tmp_path):
    state = make()
    with (
        engines.Checkpointer(tmp_path) as first,
        engines.Checkpointer(tmp_path, writer="pinned", every_steps=9) as second,
    ):
        first.prepare(state)
        second.resume(state)
        step(state)
        assert arena(second).view and first._saver.places.taken.held
    with engines.Checkpointer(tmp_path, writer="pinned", every_steps=2) as checkpointer:
        state["bad"] = torch.empty(1, device="meta")
        assert checkpointer.maybe_save(1, state) is None
        with pytest.raises(engines.SaveFailed, match="meta"):
            checkpointer.maybe_save(2, state)


def _with_one_rank_fallen_back(folder):
    """Until the ranks have agreed, one has an engine that is worth preparing, and the other has not."""
    settings = {"directory": folder, "writer": "pinned", "fallback": "fast", "timeout": 30}
    start = mock.Mock(side_effect=OSError("no such device")) if dist.get_rank() else PinnedEngine.__init__
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(PinnedEngine, "__init__", start),
        ZeroPlugin(stage=2, checkpoint=settings) as zero,
    ):
        plain = nn.Linear(8, 8)
        model, optimizer = zero.configure(plain, torch.optim.AdamW(plain.parameters()))
        for _ in range(2):
            optimizer.backward(model(torch.ones(8)).sum())
            optimizer.step()
        assert zero.checkpointer.engine == "fast" and not folder.exists()
        dist.barrier()
        zero.save(2)


def _on_two_ranks(folder):
    state = make()
    with engines.Checkpointer(folder / "plain", writer="pinned") as checkpointer:
        checkpointer.resume(state)
        with mock.patch.object(Exchange, "_send", side_effect=SystemExit("an exchange in a plain step")):
            step(state)
            guessed = len(arena(checkpointer).view)
        checkpointer.save(1, state)
        assert guessed and arena(checkpointer).generation == 1

    _with_one_rank_fallen_back(folder / "fallback")

    settings = {"directory": folder / "zero", "writer": "pinned", "every_steps": 3}
    with ZeroPlugin(stage=2, precision="bf16", checkpoint=settings) as zero:
        plain = nn.Linear(8, 8)
        model, optimizer = zero.configure(plain, torch.optim.AdamW(plain.parameters()))
        register_optimizer_step_post_hook(lambda *_: None)  # torch is still going through these as we plan.
        for number in (1, 2, 3):
            optimizer.backward(model(torch.ones(8) + dist.get_rank()).sum())
            optimizer.step()
            assert arena(zero.checkpointer).generation == 1
            with counting() as counts:
                handle = zero.maybe_save(number, {"epoch": 0})
        handle.wait()
        return counts["_replan"], counts["lay_out"]


def test_ranks_plan_together_only_in_a_step_that_is_collective(tmp_path):
    assert run_ranks(_on_two_ranks, 2, tmp_path) == [(0, 0)] * 2
