"""The stand-in under FSDP2, and with states that differ by rank."""

import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import engines
from engines.hosts import dcp
from engines.testing import Faults, run_ranks
from zero_core import ZeroPlugin


class App:
    """The object of DCP's tutorials."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(6, 13), nn.Tanh(), nn.Linear(13, 2))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer, self.step = torch.optim.AdamW(self.model.parameters(), lr=0.01 + seed), 0

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer, "step": self.step}

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        self.step = state["step"]

    def train(self, until):
        for self.step in range(self.step + 1, until + 1):  # noqa: B020
            seeded = torch.Generator().manual_seed(10 * self.step + dist.get_rank())
            self.model(torch.randn(4, 6, generator=seeded)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def whole(self):
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        tensors = [*self.model.parameters(), *moments]
        values = [(t.full_tensor() if isinstance(t, DTensor) else t).tolist() for t in tensors]
        return self.step, self.optimizer.param_groups[0]["lr"], values


def loaded(path):
    dcp.load({"app": (app := App(seed=1))}, checkpoint_id=path)
    return app


def killed_while_saving(root, kind):
    torch_dcp.save({"app": App(seed=0).train(2)}, checkpoint_id=root / "old")
    with Faults(root / "faults").installed() as faults:
        app, how = loaded(root / "old").train(4), {"async_checkpointer_type": AsyncCheckpointerType(kind)}
        dcp.async_save({"app": app}, checkpoint_id=root / "latest", **how).result()
        dist.barrier()
        faults.hold("rank00001")
        dcp.async_save({"app": app.train(6)}, checkpoint_id=root / "latest", **how)
        app.train(7)  # The save does not hold training up.
        faults.await_held()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def resumed(root):
    app = loaded(root / "latest")
    at_load, reference = app.whole(), App(seed=0)
    return {
        "old": (loaded(root / "old").whole(), reference.train(2).whole()),
        "latest": (at_load, reference.train(at_load[0]).whole()),
        "end": (app.train(9).whole(), reference.train(9).whole()),
    }


@pytest.mark.parametrize(
    ("kind", "step"), [("thread", 4), pytest.param("process", 6, marks=pytest.mark.slow)]
)
def test_a_job_starts_from_dcps_checkpoint_is_killed_and_resumes_on_two_ranks_and_three(kind, step, tmp_path):
    try:
        assert run_ranks(killed_while_saving, 2, tmp_path, kind, killed=True) == [None, None]
    finally:
        Faults(tmp_path / "faults").mend()  # A writer process outlives its trainer, and finishes the save.
    two, three = run_ranks(resumed, 2, tmp_path)[0], run_ranks(resumed, 3, tmp_path)[2]
    assert all(ours == uninterrupted for ours, uninterrupted in two.values())
    assert two["latest"][0][0] == step
    assert (three["old"][0], three["latest"][0]) == (two["old"][1], two["latest"][1])


def uneven(root):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (3,))
    first_two, pair = DeviceMesh("cpu", [0, 1]), dist.new_group([1, 2])
    whole = torch.arange(24.0).view(4, 6)

    def state(scale, dim):
        spec = ChunkShardingSpec(dim, [f"rank:{holder}/cpu" for holder in (0, 1, 2, 0)])
        sharded = sharded_tensor.full(spec, (8, 8), scale)
        rows = LocalShardsWrapper([whole[rank : rank + 1] * scale], [(rank, 0)])
        return {
            "split": distribute_tensor(whole * scale, mesh, [Shard(dim)]),
            "some": distribute_tensor(whole * scale, first_two, [Shard(dim)]),
            "sharded": sharded,
            "rows": DTensor.from_local(rows, mesh, [Shard(0)], shape=torch.Size([3, 6]), stride=(6, 1)),
            f"stage{rank}": {"w": whole * rank * scale},
            "loader": {f"dp_rank_{rank}": rank * scale},
        }

    for name, saver, collectives in (
        ("a", dcp, True),
        ("b", torch_dcp, True),
        ("c", dcp, False),
        ("d", torch_dcp, False),
    ):
        own = {} if collectives else {"own": torch.full((2,), rank)}
        metadata = saver.save(state(1, 0) | own, checkpoint_id=root / name, use_collectives=collectives)
        assert not collectives or {"stage2.w", "loader.dp_rank_0"} <= metadata.state_dict_metadata.keys()
        dcp.load(live := state(0, 1) | {key: torch.full((2,), 7) for key in own}, checkpoint_id=root / name)
        assert torch.equal(live["split"].full_tensor(), whole) and all(
            shard.tensor.all() for shard in live["sharded"].local_shards()
        )
        assert rank == 2 or torch.equal(live["some"].full_tensor(), whole)
        assert torch.equal(live["rows"].to_local().local_shards()[0][0], whole[rank])
        assert torch.equal(live[f"stage{rank}"]["w"], whole * rank)
        assert live["loader"] == {f"dp_rank_{rank}": rank} and all(live[key].eq(rank).all() for key in own)

    class Planner(dcp.DefaultLoadPlanner):
        pass

    for planner in (None, Planner()):
        live = {"own": torch.full((2,), 7), "loader.dp_rank_2": None, "stage1.w": torch.zeros(4, 6)}
        dcp.load(live, checkpoint_id=root / "c", planner=planner)
        assert live["own"].eq(rank).all() and live["loader.dp_rank_2"] == 2
        assert torch.equal(live["stage1.w"], whole)

    meta = {
        "split": DTensor.from_local(torch.empty(4, 6, device="meta"), mesh, [Replicate()], run_check=False)
    }
    dcp.load(meta, checkpoint_id=root / "a")
    assert torch.equal(meta["split"].to_local(), whole)
    with pytest.raises(dcp.CheckpointException, match="only_here"):  # On all ranks.
        dcp.load({"only_here": 0} if rank == 1 else {}, checkpoint_id=root / "a")
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.async_save({}, storage_writer=dcp.FileSystemWriter(root / "a", overwrite=False)).result()

    how = {"process_group": pair} if rank else {"no_dist": True}
    dcp.async_save({f"from{rank}": rank}, checkpoint_id=root / f"group{bool(rank)}", **how)
    dcp.load(live := {f"from{rank}": None}, checkpoint_id=root / f"group{bool(rank)}", **how)
    assert live == {f"from{rank}": rank}


def test_keys_and_pieces_that_only_some_ranks_have(tmp_path):
    run_ranks(uneven, 3, tmp_path)
    assert engines.load(tmp_path / "a")["loader"] == {f"dp_rank_{rank}": rank for rank in range(3)}
    assert engines.load(tmp_path / "groupTrue") == {"from1": 1, "from2": 2}
    (tmp_path / "d/__2.metadata").unlink(), (tmp_path / "d/__2_0.distcp").unlink()
    with warnings.catch_warnings(action="ignore"), pytest.raises(engines.CorruptCheckpoint, match="rows"):
        dcp.load({"rows": torch.zeros(3, 6)}, checkpoint_id=tmp_path / "d")


def with_zero(root):
    def make(seed, stage):
        torch.manual_seed(seed)
        model = nn.Linear(5, 3)
        model, optimizer = ZeroPlugin(stage=stage).configure(model, torch.optim.Adam(model.parameters()))
        return {"model": model, "optimizer": optimizer}

    def step(state):
        (loss := state["model"](torch.ones(2, 5)).square().mean()).backward()
        state["optimizer"].step(), state["optimizer"].zero_grad()
        return loss.item()

    step(saved := make(0, 2))
    dcp.async_save(saved, checkpoint_id=root)
    losses = [step(saved) for _ in range(3)]
    dcp.load(live := make(1, 3), checkpoint_id=root)
    assert [step(live) for _ in range(3)] == losses


def test_zero_objects_save_their_own_pieces(tmp_path):
    run_ranks(with_zero, 2, tmp_path)


def coordinated(root):
    planned = []

    class Planner(dcp.DefaultLoadPlanner):
        def create_global_plan(self, plans):
            planned.append("planner")
            return plans

    class Reader(dcp.FileSystemReader):
        def prepare_global_plan(self, plans):
            planned.append("reader")
            return plans

    for saver in (dcp, torch_dcp):
        saver.save({"w": torch.ones(2), "step": 3}, checkpoint_id=root)
        for reader, planner in [
            (dcp.FileSystemReader, Planner()),
            (Reader, None),
            (dcp.FileSystemReader, dcp.DefaultLoadPlanner()),
        ]:
            live = {"w": torch.zeros(2), "step": 0}
            dcp.load_state_dict(live, reader(root), coordinator_rank=1, planner=planner)
            assert live["w"].all() and live["step"] == 3
            assert planner is None or planner.is_coordinator == (dist.get_rank() == 1)
        dist.barrier()
    return planned


def test_the_users_planner_and_reader_plan_on_the_rank_that_was_named(tmp_path):
    assert run_ranks(coordinated, 2, tmp_path) == [[], ["planner", "reader"] * 2]
