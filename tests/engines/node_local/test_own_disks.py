"""Each simulated node has a root folder of its own."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import engines
from engines.testing.ranks import run_ranks
from tests.engines.support import data_files, flip

WHOLE = torch.arange(2_400_000.0).view(-1, 8)


def job(root, nodes, steps, writer="fast"):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),))
    state = {
        "replicated": WHOLE.clone(),
        "sharded": distribute_tensor(WHOLE.clone(), mesh, [Shard(0)], src_data_rank=None),
        "own": engines.PerRank(None),
        "count": 0,
    }
    with (
        warnings.catch_warnings(record=True) as caught,
        engines.Checkpointer(root / nodes[rank], writer=writer, keep_last=2) as checkpointer,
    ):
        warnings.simplefilter("always")
        start = checkpointer.resume(state)
        assert torch.equal(state["replicated"], WHOLE + state["count"])
        assert torch.equal(state["sharded"].full_tensor(), WHOLE + state["count"])
        found = start, state["count"], state["own"].value
        for step in steps:
            for key in ("replicated", "sharded", "count"):
                state[key] += 1
            state["own"].value = (rank, step)
            checkpointer.save(step, state)
    return found, " ".join(str(warning.message) for warning in caught)


def folders(root, node):
    return sorted(path.name for path in (root / node).iterdir())


@pytest.mark.parametrize("writer", ["fast", pytest.param("decoupled", marks=pytest.mark.slow)])
def test_a_job_resumes_on_the_same_nodes_in_any_order_and_with_a_new_one(tmp_path, writer):
    results = run_ranks(job, 3, tmp_path, "aab", [1, 2, 3], writer)
    assert "is not shared by all ranks" in results[0][1]
    assert folders(tmp_path, "a") == folders(tmp_path, "b") == ["step-00000002", "step-00000003"]
    assert [found for found, _ in run_ranks(job, 3, tmp_path, "baa", [])] == [
        (3, 3, (r, 3)) for r in range(3)
    ]
    assert [found for found, _ in run_ranks(job, 4, tmp_path, "cbac", [])] == [(3, 3, None)] * 4
    with pytest.raises(engines.CheckpointNotFound, match="one node's part"):
        engines.load(tmp_path / "a" / "step-00000003")


def test_a_step_that_one_node_lacks_or_has_damaged_is_skipped_by_all(tmp_path):
    run_ranks(job, 2, tmp_path, "ab", [1, 2])
    flip(data_files(tmp_path / "b" / "step-00000002")[0], 1000)
    for found, caught in run_ranks(job, 2, tmp_path, "ab", []):
        assert found[0] == 1 and "rank00001.safetensors is damaged" in caught
    shutil.rmtree(tmp_path / "b" / "step-00000002")
    for found, caught in run_ranks(job, 2, tmp_path, "ab", [3]):
        assert found[0] == 1 and "is not whole" in caught
    assert "step-00000001" in folders(tmp_path, "a")


def test_a_step_that_is_saved_again_replaces_the_old_one_on_every_node(tmp_path):
    run_ranks(job, 2, tmp_path, "ab", [1, 1])
    assert len(folders(tmp_path, "a")) == len(folders(tmp_path, "b")) == 1
    assert run_ranks(job, 2, tmp_path, "ab", [])[1][0] == (1, 2, (1, 1))


def local_losses(root):
    rank = dist.get_rank()
    with (
        warnings.catch_warnings(action="ignore"),
        engines.Checkpointer(root / "ab"[rank], keep_best="loss") as checkpointer,
    ):
        for step, losses in enumerate([(1, 2), (2, 1), (3, 3)], 1):
            checkpointer.save(step, {"step": step}, metrics={"loss": losses[rank]})


def test_every_node_keeps_the_best_by_rank_0s_metrics(tmp_path):
    run_ranks(local_losses, 2, tmp_path)
    assert folders(tmp_path, "a") == folders(tmp_path, "b") == ["step-00000001", "step-00000003"]
