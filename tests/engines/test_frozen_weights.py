import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import engines
from engines import frozen_weights
from engines.testing.ranks import run_ranks
from tests.engines.support import ASYNC, assert_same, mlp, train


def based(seed=0):
    model = mlp(seed)
    model[0].requires_grad_(False)
    return model


def test_a_frozen_base_is_left_out_and_checked(tmp_path):
    model = based()
    train(model, torch.optim.SGD(model[2].parameters(), lr=0.1), 2)
    with engines.Checkpointer(tmp_path, trainable_only=True) as checkpointer:
        assert list(engines.load(checkpointer.save(1, {"model": model}).path)["model"]) == [
            "2.weight",
            "2.bias",
        ]
    with engines.Checkpointer(tmp_path) as checkpointer:
        fresh, half, other = based(), based().bfloat16(), based()
        checkpointer.resume({"model": fresh})
        assert_same(fresh.state_dict(), model.state_dict())
        assert checkpointer.resume({"model": half}) == 1
        other[0].weight.data[3, 3] *= 1 + 1e-6
        with pytest.raises(engines.StateMismatch, match=r"other frozen weights.*model/0\.weight\."):
            checkpointer.resume({"model": other})
        assert torch.equal(other[2].weight, based()[2].weight)


@pytest.mark.parametrize("evidence", ["optimizer", "resume", "earlier save"])
def test_a_layer_that_was_trained_and_then_frozen_is_stored_from_then_on(tmp_path, evidence):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model} | ({"optimizer": optimizer} if evidence == "optimizer" else {})
    with engines.Checkpointer(tmp_path, trainable_only=True) as checkpointer:
        if evidence == "resume":
            checkpointer.resume(state)
        elif evidence == "earlier save":
            model[0].requires_grad_(False)
            checkpointer.save(0, state)
            model[0].requires_grad_(True)
        train(model, optimizer, 2)
        model[0].requires_grad_(False)
        checkpointer.save(1, state)
    for step in (2, 3):
        with engines.Checkpointer(tmp_path, trainable_only=True) as checkpointer:
            fresh = based()
            checkpointer.resume({"model": fresh})
            assert_same(fresh.state_dict(), model.state_dict())
            checkpointer.save(step, {"model": fresh})


def test_a_model_with_nothing_to_train_is_stored(tmp_path):
    with engines.Checkpointer(tmp_path, trainable_only=True) as checkpointer:
        handle = checkpointer.save(1, {"ema": mlp().requires_grad_(False)})
    assert len(engines.load(handle.path)["ema"]) == 4


def sharded(directory):
    model = based()
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    with engines.Checkpointer(directory, trainable_only=True) as checkpointer:
        return checkpointer.save(checkpointer.resume({"model": model}) + 1, {"model": model}).path


def test_the_check_holds_however_the_base_is_sharded(tmp_path):
    run_ranks(sharded, 2, tmp_path)
    assert list(engines.load(run_ranks(sharded, 3, tmp_path)[0])["model"]) == ["2.weight", "2.bias"]
    with engines.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.resume({"model": based()}) == 2
        with pytest.raises(engines.StateMismatch):
            checkpointer.resume({"model": based(seed=1)})


def large_base():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 2))
    model[0].requires_grad_(False)
    return model


@pytest.fixture
def read_by(monkeypatch):
    """For each reading of a whole base, whether the trainer's thread did it. Others wait for `go`."""
    readers, fingerprints = (
        SimpleNamespace(trainer=[], go=threading.Event()),
        frozen_weights.quick_fingerprints,
    )
    readers.go.set()

    def noted(tensors):
        tensors = list(tensors)
        if any(tensor.numel() > 4096 for tensor in tensors):
            readers.trainer.append(threading.current_thread() is threading.main_thread())
            assert readers.trainer[-1] or readers.go.wait(30)
        return fingerprints(tensors)

    monkeypatch.setattr(frozen_weights, "quick_fingerprints", noted)
    return readers


@pytest.mark.parametrize("writer", ASYNC)
def test_the_base_is_read_in_the_background_where_a_hidden_edit_fails_the_save(tmp_path, read_by, writer):
    state = {"model": large_base()}
    weight = state["model"][0].weight
    with engines.Checkpointer(tmp_path, writer=writer, trainable_only=True) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state).wait()
        assert read_by.trainer == [True, False]
        weight.data[1, 1] += 1
        read_by.go.clear()
        handle = checkpointer.save(3, state)
        with pytest.raises(TimeoutError):
            handle.wait_staged(0.05)
        read_by.go.set()
        with pytest.raises(engines.SaveFailed, match=r"frozen model/0\.weight had been edited"):
            handle.wait()
        handle = checkpointer.save(4, state)
    assert checkpointer.steps() == [1, 2, 4]
    assert torch.equal(engines.load(handle.path)["model"]["0.weight"], weight)


@pytest.mark.parametrize(
    ("keys", "edit"),
    [
        ({"writer": "pinned"}, lambda weight: weight[1, 1].add_(1)),
        ({"writer": "pinned"}, lambda weight: weight.data.add_(1)),
        (
            {"writer": "pinned"},
            lambda weight: setattr(weight, "data", weight.where(weight < weight.max(), 0)),
        ),
        ({"writer": "pinned", "snapshot": "eager"}, lambda weight: weight.data[1, 1].add_(1)),
        ({"writer": "fast"}, lambda weight: weight.data[1, 1].add_(1)),
    ],
)
def test_an_edited_frozen_weight_is_stored(tmp_path, keys, edit):
    state = {"model": large_base()}
    with engines.Checkpointer(tmp_path, trainable_only=True, **keys) as checkpointer:
        checkpointer.save(1, state).wait()
        edit(state["model"][0].weight)
        handle = checkpointer.save(2, state)
    assert torch.equal(engines.load(handle.path)["model"]["0.weight"], state["model"][0].weight)


def test_merging_into_the_base_right_after_a_save_does_not_fail_it(tmp_path, read_by):
    state = {"model": large_base()}
    with engines.Checkpointer(tmp_path, writer="pinned", trainable_only=True) as checkpointer:
        checkpointer.save(1, state).wait()
        read_by.go.clear()
        before = checkpointer.save(2, state)
        state["model"][0].weight.data += 1
        read_by.go.set()
        after = checkpointer.save(3, state)
    assert ["0.weight" in engines.load(handle.path)["model"] for handle in (before, after)] == [False, True]


def edit_on_a_rank_that_writes_nothing(directory):
    state = {"model": large_base()}
    keys = {"writer": "decoupled", "trainable_only": True, "data_parallel": "machine"}
    with engines.Checkpointer(directory, **keys) as checkpointer:
        checkpointer.save(1, state).wait()
        state["model"][0].weight.data[1, 1] += dist.get_rank()
        with pytest.raises(engines.SaveFailed, match=r"on rank 1.*had been edited"):
            checkpointer.save(2, state).wait()
        return checkpointer.steps()


def test_a_rank_without_files_checks_its_base_before_the_commit(tmp_path):
    assert run_ranks(edit_on_a_rank_that_writes_nothing, 2, tmp_path) == [[1], [1]]


def test_rows_that_were_set_after_a_resume_are_in_the_first_background_save(tmp_path):
    state = {"model": large_base()}
    with engines.Checkpointer(tmp_path, writer="pinned", trainable_only=True) as checkpointer:
        checkpointer.resume(state)
        state["model"][0].weight.data[1, 1] += 1
        handle = checkpointer.save(1, state)
    assert torch.equal(engines.load(handle.path)["model"]["0.weight"], state["model"][0].weight)
