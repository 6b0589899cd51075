import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import engines
from engines.testing.ranks import run_ranks
from tests.engines.support import ENGINES, assert_same, data_bytes, data_files, mlp, train, trained


def build(kind, seed):
    model, world = mlp(seed), dist.get_world_size()
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    elif kind == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("replica", "shard")))
    else:
        mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def pass_through(directory, kinds):
    """Each layout loads what the one before saved, and saves it again."""
    for kind, writer in zip(kinds, itertools.cycle(ENGINES)):
        state = build(kind, seed=9)
        with engines.Checkpointer(directory, writer=writer) as checkpointer:
            checkpointer.save(checkpointer.resume(state) + 1, state)
        if kind in ("ddp", "fsdp"):
            for live, plain in zip(state["model"].parameters(), trained()["model"].parameters(), strict=True):
                assert torch.equal(live.full_tensor() if isinstance(live, DTensor) else live, plain)


def test_a_state_moves_between_ddp_fsdp2_tensor_parallelism_and_one_process(tmp_path):
    with engines.Checkpointer(tmp_path) as checkpointer:
        expected = engines.load(checkpointer.save(0, trained()).path)
    run_ranks(pass_through, 4, tmp_path, ["tp", "fsdp", "hsdp", "tp", "ddp"])
    run_ranks(pass_through, 3, tmp_path, ["fsdp", "ddp"])
    for step in range(1, 8):
        folder = tmp_path / f"step-{step:08d}"
        assert_same(engines.load(folder), expected)
        with engines.open_checkpoint(folder) as checkpoint:
            checkpoint.verify()


def fsdp_run(directory, steps):
    state = build("fsdp", seed=0)
    with engines.Checkpointer(directory, writer="pinned", snapshot="lazy") as checkpointer:
        for step in range(checkpointer.resume(state), steps):
            train(state["model"], state["optimizer"], 1, step)
            state["model"](torch.ones(1, 7))  # Leaves the root's parameters gathered.
            handle = checkpointer.save(step + 1, state)
    return handle.path


def test_a_resumed_fsdp2_run_is_exact(tmp_path):
    run_ranks(fsdp_run, 2, tmp_path / "broken", 2)
    paths = [run_ranks(fsdp_run, 2, tmp_path / name, 4)[0] for name in ("broken", "whole")]
    assert_same(*map(engines.load, paths))
    assert "0.weight" in engines.load(paths[0])["optimizer"]["state"]


def reshard_every_way(directory):
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, whole = init_device_mesh("cpu", (2, 2)), torch.arange(5 * 8 * 3.0).view(5, 8, 3)
    layouts = list(itertools.product([Replicate(), Shard(0), Shard(1), Shard(2)], repeat=2))
    layouts.append((_StridedShard(1, split_factor=2), Replicate()))
    tiny = {"six": torch.arange(6.0), "one": torch.ones(1), "empty": torch.ones(0, 2)}
    with engines.Checkpointer(directory) as checkpointer:
        state = {
            index: distribute_tensor(whole, mesh, layout, src_data_rank=None)
            for index, layout in enumerate(layouts)
        }
        state |= {
            key: distribute_tensor(value, mesh, [Shard(0)] * 2, src_data_rank=None)
            for key, value in tiny.items()
        }
        saved = engines.load(checkpointer.save(1, state | {"scalar": torch.tensor(2.0)}).path)
        assert_same(
            saved,
            {index: whole.clone() for index in range(len(layouts))} | tiny | {"scalar": torch.tensor(2.0)},
        )
        for layout in layouts:
            expected = distribute_tensor(whole.double(), mesh, layout, src_data_rank=None)
            live = {index: torch.zeros_like(expected) for index in range(len(layouts))}
            checkpointer.load(live)
            assert all(torch.equal(tensor.to_local(), expected.to_local()) for tensor in live.values())
        with pytest.raises(engines.SaveFailed, match=r"sum cannot be saved.*Partial"):
            checkpointer.save(2, {"sum": DTensor.from_local(whole, mesh, [Partial(), Replicate()])})


def test_every_placement_loads_as_every_other(tmp_path):
    run_ranks(reshard_every_way, 4, tmp_path)


def sharded_job(directory, save):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    wholes = {index: torch.arange(2 << 20, dtype=torch.float32).view(1024, -1) + index for index in range(8)}
    state = {
        key: distribute_tensor(whole * save, mesh, [Shard(0)], src_data_rank=None)
        for key, whole in wholes.items()
    }
    with engines.Checkpointer(directory) as checkpointer:
        if save:
            return checkpointer.save(1, state).path
        read = checkpointer.load(state).bytes_read
    assert all(
        torch.equal(state[key].to_local(), whole.chunk(4)[dist.get_rank()]) for key, whole in wholes.items()
    )
    return read


def test_each_rank_reads_only_what_it_needs(tmp_path):
    run_ranks(sharded_job, 3, tmp_path, True)
    assert max(run_ranks(sharded_job, 4, tmp_path, False)) < 1.15 * (64 << 20) / 4


def replicated_job(directory, data_parallel, share_reads):
    import os

    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
    state = {"huge": torch.arange(3_000_001.0), "small": [torch.full((100,), float(n)) for n in range(20)]}
    with engines.Checkpointer(
        directory, data_parallel=data_parallel, share_reads=share_reads
    ) as checkpointer:
        path = checkpointer.save(1, state).path
        fresh = {"huge": torch.zeros(3_000_001), "small": None}
        read = checkpointer.load(fresh).bytes_read
    assert_same(fresh, state)
    return path, read


@pytest.mark.parametrize(
    ("data_parallel", "writers", "share_reads", "reads"),
    [("replica", 4, "always", 1), ("machine", 2, "never", 4), ("socket", 2, "always", 1)],
)
def test_replicated_bytes_are_written_once_and_evenly(tmp_path, data_parallel, writers, share_reads, reads):
    paths, read = zip(*run_ranks(replicated_job, 4, tmp_path, data_parallel, share_reads), strict=True)
    sizes = [file.stat().st_size for file in data_files(paths[0])]
    assert len(sizes) == writers or (data_parallel == "socket" and len(sizes) == 4)
    assert max(sizes) < 1.1 * min(sizes) and data_bytes(paths[0]) < 1.01 * 12_008_004
    assert sum(read) == reads * sum(sizes)


def cursor_job(directory):
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    state = {"weight": torch.zeros(3), "cursor": engines.PerRank({"seen": None}), "rng": engines.RngState()}
    with engines.Checkpointer(directory) as checkpointer, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = checkpointer.resume(state)
        found = state["cursor"].value["seen"], state["weight"].tolist(), torch.rand(1).item()
        state["cursor"].value = {"seen": torch.arange(rank + world)}
        state["weight"] += 1
        checkpointer.save(step + 1, state)
    return *found, torch.rand(1).item(), [str(warning.message) for warning in caught]


def test_per_rank_state_at_the_same_and_at_another_world_size(tmp_path):
    first, same, other = (run_ranks(cursor_job, world, tmp_path) for world in (4, 4, 2))
    for rank, (seen, weight, draw, _, caught) in enumerate(same):
        assert (seen.tolist(), weight, draw, caught) == (list(range(rank + 4)), [1] * 3, first[rank][3], [])
    for seen, weight, _, _, caught in other:
        assert seen is None and weight == [2] * 3
        assert len(caught) == 1 and "cursor is PerRank state of 4 ranks" in caught[0]
    assert len({draw for _, _, draw, _, _ in first + other}) == 6
    assert [len(own["seen"]) for own in engines.load(tmp_path / "step-00000002")["cursor"]] == [4, 5, 6, 7]


def subgroup_job(directory):
    rank = dist.get_rank()
    group = dist.new_group([1, 2])
    options = {"process_group": group} if rank else {"collective": False}
    with engines.Checkpointer(directory / str(min(rank, 1)), **options) as checkpointer:
        return engines.load(checkpointer.save(1, {"rank": engines.PerRank(rank)}).path)["rank"]


def test_a_checkpointer_of_some_ranks_or_of_one(tmp_path):
    assert run_ranks(subgroup_job, 3, tmp_path) == [[0], [1, 2], [1, 2]]


def save_torchs_zero(directory):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    state = {"optimizer": ZeroRedundancyOptimizer(mlp(0).parameters(), torch.optim.AdamW)}
    with (
        engines.Checkpointer(directory) as checkpointer,
        pytest.raises(engines.SaveFailed, match="use ZeroPlugin"),
    ):
        checkpointer.save(1, state)


def test_torchs_own_zero_optimizer_is_refused_on_every_rank(tmp_path):
    run_ranks(save_torchs_zero, 2, tmp_path)
