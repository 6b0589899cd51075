import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import engines
from engines.testing import run_ranks

WHOLE = torch.arange(35.0).view(7, 5)


def sharded(values):
    return distribute_tensor(values, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])


def _save(path):
    with engines.FolderWriter(collective=True, writer="pinned") as writer:
        writer.save({"w": sharded(WHOLE + 1), "epoch": 2}, path)
        writer.save({"w": sharded(WHOLE), "epoch": 3}, path, metrics={"loss": 0.5})
        writer.load(state := {"epoch": 0}, path)
    return state["epoch"]


def _load_and_remove(path):
    with engines.FolderWriter(collective=True) as writer:
        result = writer.load(state := {"w": sharded(torch.zeros(7, 5)), "epoch": 0}, path)
        assert (result.metrics, result.path, state["epoch"]) == ({"loss": 0.5}, str(path), 3)
        assert torch.equal(state["w"].full_tensor(), WHOLE)
        writer.remove(path)
        assert not path.exists()
        with pytest.raises(engines.CheckpointNotFound, match="There is no checkpoint at"):
            writer.load(state, path)


def test_sharded_state_is_saved_by_path_and_loads_on_other_ranks(tmp_path):
    assert run_ranks(_save, 2, tmp_path / "best") == [3, 3]
    assert torch.equal(engines.load(tmp_path / "best")["w"], WHOLE)
    run_ranks(_load_and_remove, 3, tmp_path / "best")


def _keep_the_last(root):
    with engines.FolderWriter(collective=True, writer="pinned", timeout=10) as writer:
        for old, new in ("ab", "bc", "cd"):
            writer.save({"w": WHOLE}, root / new, on_commit=lambda _, old=old: writer.remove(root / old))


def test_on_commit_may_remove_the_checkpoint_before(tmp_path):
    run_ranks(_keep_the_last, 2, tmp_path)
    assert os.listdir(tmp_path) == ["d"]


def _on_own_disks(root):
    os.environ["LOCAL_RANK"], path = "0", root / f"node{dist.get_rank()}" / "last"
    with engines.FolderWriter(collective=True) as writer:
        assert not writer.save({"w": WHOLE.repeat(100, 1)}, path).shared_by_all
        writer.load(state := {"w": torch.zeros(700, 5)}, path)
        assert torch.equal(state["w"], WHOLE.repeat(100, 1))
        writer.remove(path)
    assert not path.exists()


def test_a_folder_on_node_local_disks_is_loaded_and_removed(tmp_path):
    run_ranks(_on_own_disks, 2, tmp_path)


def test_a_load_by_path_checks_the_state_as_any_other(tmp_path):
    with engines.FolderWriter() as writer:
        writer.save({"w": WHOLE}, tmp_path / "one")
        state = {"w": torch.zeros(7, 5), "new": 1}
        with pytest.raises(engines.StateMismatch, match="Missing from the checkpoint: new"):
            writer.load(state, tmp_path / "one")
        assert not state["w"].any()
        assert writer.load(state, tmp_path / "one", strict=False).missing == ["new"]
        assert torch.equal(state["w"], WHOLE)
    with pytest.raises(engines.ConfigError, match="collective=False"):
        engines.FolderWriter(process_group=object())
