import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import engines
from engines.testing.ranks import run_ranks
from tests.engines.support import assert_same, mlp, train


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
