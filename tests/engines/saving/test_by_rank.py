"""State that differs by rank comes back to each rank, as it would from a `torch.save` on each."""

import collections
import contextlib
import copy
import dataclasses
import enum
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import engines
from engines.ranks.transport import StoreTransport
from engines.testing import run_ranks
from tests.engines.support import ENGINES, Holder, assert_same, data_bytes, mlp, train


@dataclasses.dataclass
class Cursor:
    offset: int


@contextlib.contextmanager
def warned():
    told = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield told
    told += [str(warning.message) for warning in caught if warning.category is engines.CheckpointWarning]


@contextlib.contextmanager
def exchanges():
    seen, exchange = [], StoreTransport.exchange
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoreTransport, "exchange", lambda *args: (seen.append(1), exchange(*args))[1])
        yield seen


def requires(handle):
    handle.wait()
    with engines.open_checkpoint(handle.path) as checkpoint:
        return checkpoint.summary.requires


def kinds(rank):
    tied = torch.full((rank + 1,), rank)
    return {
        "number": rank,
        "tensor": torch.full((3,), rank),
        "shape": torch.arange(rank),
        "dtype": torch.ones(2, dtype=[torch.int32, torch.float32, torch.int32][rank]),
        "length": [torch.full((2,), index) for index in range(rank + 1)],
        "type": [None, {"a": torch.ones(1)}, (1, 2)][rank],
        "keys": {"both": 1, f"rank{rank}": {"at": rank}},
        "tensor keys": {"both": torch.ones(2), rank: torch.full((2,), rank), "[odd": rank},
        "empty": {"a": torch.ones(2)} if rank else {},
        "order": collections.OrderedDict.fromkeys("ab" if rank else "ba", 1),
        "array": np.arange(rank + 1.0),
        "same size array": np.full(3, rank),
        "tie": [tied] * (rank + 1),
        "set": {str(n) for n in range(rank + 5)},
    }


def objects_job(directory):
    rank = dist.get_rank()
    for writer in ENGINES:
        state = {name: Holder({"value": value, "same": 7}) for name, value in kinds(rank).items()}
        state["cursor"] = Holder(Cursor(rank))
        with engines.Checkpointer(directory / writer, writer=writer) as ckpt, warned() as told:
            ckpt.save(1, state).wait()
            with exchanges() as seen:
                assert requires(ckpt.save(2, state)) == ("by_rank", "objects")
            live = {name: Holder({}) for name in state} | {"cursor": Holder(Cursor(-1))}
            ckpt.resume(live)
        assert (told, len(seen)) == ([], 1)
        assert live.pop("cursor").state == Cursor(rank)
        assert_same({name: held.state["value"] for name, held in live.items()}, kinds(rank))
        assert list(live["order"].state["value"]) == list(kinds(rank)["order"])


def elsewhere_job(directory):
    live = {"number": Holder({}), "shape": Holder({}), "keys": Holder({})}
    with engines.Checkpointer(directory) as ckpt, warned() as told:
        ckpt.resume(live)
    return {name: held.state["value"] for name, held in live.items()}, told


def test_an_objects_state_comes_back_to_each_rank_and_another_world_size_is_told(tmp_path):
    run_ranks(objects_job, 3, tmp_path)
    union = {"both": 1} | {f"rank{rank}": {"at": rank} for rank in range(3)}
    for found, (told,) in run_ranks(elsewhere_job, 2, tmp_path / "fast"):
        assert_same(found, {"number": 0, "shape": torch.arange(0), "keys": union})
        assert told.startswith("number, shape/value, keys: differed among the 3 ranks")
    with engines.open_checkpoint(tmp_path / "fast" / "step-00000002") as checkpoint:
        checkpoint.verify()
        saved = checkpoint.read(checkpoint.tree())
    assert saved["keys"]["value"] == union and saved["tensor"]["value"].tolist() == [0] * 3
    assert saved["tensor keys"]["value"].keys() == {"both", 0, 1, 2, "[odd"}


def loader_job(directory):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(seed):
        generator = torch.Generator().manual_seed(seed + dist.get_rank())
        return StatefulDataLoader(range(100), batch_size=4, shuffle=True, generator=generator)

    batches = iter(loader := make(0))
    with engines.FolderWriter(collective=True, writer="pinned") as writer, warned() as told:
        for _ in range(2):
            list(itertools.islice(batches, 2 + dist.get_rank()))
            writer.save({"loader": loader}, directory / "last")
        writer.load({"loader": (resumed := make(50))}, directory / "last")
    assert not told
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in batches]


def test_a_stateful_data_loader_goes_on_where_each_rank_was(tmp_path):
    pytest.importorskip("torchdata.stateful_dataloader")
    run_ranks(loader_job, 2, tmp_path)


def experts(numbers, seed):
    model = nn.ModuleDict({"router": mlp(seed)} | {f"expert{n}": mlp(seed + 1 + n) for n in numbers})
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def step_all(state):
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach().clone()
    state["optimizer"].step()


def experts_job(directory, save):
    numbers = range(6)[dist.get_rank() :: dist.get_world_size()]
    step_all(expected := experts(numbers, 0))
    own = {"loose": {n: torch.full((2,), n) for n in numbers}} | {f"top{n}": n for n in numbers}
    with engines.Checkpointer(directory) as ckpt, warned() as told:
        if save:
            assert requires(ckpt.save(1, expected)) == ()
            ckpt.save(2, expected | own)
        live = experts(numbers, 9) | {"loose": {n: torch.zeros(2, dtype=torch.int64) for n in numbers}}
        live |= {f"top{n}": None for n in numbers}
        ckpt.resume(live)
    assert not told
    for state in (expected, live):
        step_all(state)
    for key in expected:
        assert_same(live[key].state_dict(), expected[key].state_dict())
    assert_same({key: live[key] for key in own}, own)


def test_keys_that_differ_by_rank_keep_their_union_and_load_on_any_ranks(tmp_path):
    run_ranks(experts_job, 3, tmp_path, True)
    run_ranks(experts_job, 2, tmp_path, False)
    assert sorted(engines.load(tmp_path / "step-00000002")["loose"]) == list(range(6))
    with engines.Checkpointer(tmp_path) as ckpt:
        with pytest.warns(engines.CheckpointWarning, match=r"loose/\[1\], .*top5: saved by some of 3 ranks"):
            ckpt.load({"loose": {0: torch.zeros(2, dtype=torch.int64)}})
        with pytest.raises(engines.StateMismatch, match=r"loose/\[6\]"):
            ckpt.load({"loose": {6: torch.zeros(2, dtype=torch.int64)}})


def trainable(seed=0):
    model = mlp(seed)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def drift_job(directory, options):
    rank, state = dist.get_rank(), trainable()
    model, optimizer = state.values()
    with engines.Checkpointer(directory, **options) as ckpt:
        with warned() as told:
            train(model, optimizer, 1)
            assert requires(equal := ckpt.save(1, state)) == ()
        assert not told
        with warned() as told:
            model[0].bias.data[1] += rank
            optimizer.param_groups[0]["lr"] *= rank + 1
            assert requires(ckpt.save(2, state)) == ("by_rank",)
            assert data_bytes(ckpt.save(3, state).wait() or directory / "step-00000003") < 2 * data_bytes(
                equal.path
            )
        assert len(told) == 1 and told[0].startswith(
            "optimizer/param_groups/0/lr, model/0.bias: not the same"
        )
        with warned():
            train(model, optimizer, 1, 1)
            ckpt.save(4, state)
        expected = copy.deepcopy(state)
        train(model, optimizer, 1, 2)  # A deferred copy must not see this.
    with engines.Checkpointer(directory, **options) as ckpt:
        ckpt.resume(live := trainable(5))
        for key in live:
            assert_same(live[key].state_dict(), expected[key].state_dict())
        with pytest.warns(engines.CheckpointWarning, match="not the same on all ranks"):
            ckpt.save(5, live)
        ckpt.load(live, step=1)
        assert requires(ckpt.save(6, live)) == ()
    return expected["model"].state_dict()["0.bias"].tolist()


@pytest.mark.parametrize("options", [{"writer": "decoupled", "snapshot": "lazy"}, {"incremental": True}])
def test_drift_is_warned_of_once_and_comes_back_to_each_rank(tmp_path, options):
    first, second = run_ranks(drift_job, 2, tmp_path, options)
    assert first != second
    assert engines.load(tmp_path / "step-00000004")["model"]["0.bias"].tolist() == first
    with engines.Checkpointer(tmp_path) as ckpt, pytest.warns(UserWarning, match="lr, model/0.bias.*has 1"):
        ckpt.load(live := trainable(5), step=4)
    assert live["model"][0].bias.tolist() == first and live["optimizer"].param_groups[0]["lr"] == 0.01


def steady_job(directory):
    rank, counts, history = dist.get_rank(), [], {}
    norm = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    with engines.Checkpointer(directory / "norm") as ckpt, warned() as told:
        for step in range(3):
            # Scaled, or the variances would differ only by rounding, and so only from some step on.
            norm(torch.rand(4, 2) * (1 + rank)).sum().backward()
            with exchanges() as seen:
                assert requires(ckpt.save(step, {"model": norm})) == ()
        ckpt.resume({"model": (live := nn.BatchNorm1d(2))})
        assert_same(live.state_dict(), norm.module.state_dict())
        assert len(seen) == 1
        assert requires(ckpt.save(3, {"model": Holder(live.state_dict())})) == ("by_rank",)
    assert not told
    with engines.Checkpointer(directory / "loss") as ckpt, warned() as told:
        for step in range(5):
            history[step] = loss = random.Random(10 * step + rank).random()
            state = {"loss": loss, "history": history, "tensor": torch.tensor(loss), "step": step}
            state["loader"] = Holder({f"rank{rank}": step, "seen": [loss] * (step + rank)})
            with exchanges() as seen:
                path = ckpt.save(step, state).path
            counts.append(len(seen))
        ckpt.resume(live := {"loss": 0, "history": {}, "tensor": torch.zeros(()), "loader": Holder({})})
    assert counts[1:] == [1] * 4 and len(told) == 1
    assert (live["loss"], live["history"], live["tensor"]) == (loss, history, state["tensor"])
    assert live["loader"].state == state["loader"].state
    assert engines.load(path)["loader"]["rank1"] == 4


def test_buffers_and_losses_that_differ_at_every_save_cost_no_exchange_and_one_warning(tmp_path):
    run_ranks(steady_job, 2, tmp_path)


def one_element_job(directory):
    state = {"w": torch.zeros(1 << 18), "odd": torch.zeros(4, 6).t(), "array": np.zeros(1 << 18)}
    rank, needs = dist.get_rank(), []
    with engines.Checkpointer(directory) as ckpt, warned() as told:
        ckpt.save(0, state)
        for step, changed in enumerate((state["array"][77_777:], state["odd"][5, 3:]), 1):
            changed[0] = rank
            ckpt.save(step, state)
        state["w"][177_777] = rank
        for step in range(3, 16):
            with exchanges() as seen:
                ckpt.save(step, state)
            needs.append(len(seen) > 1)
    assert [message.partition(":")[0] for message in told] == ["array/2", "odd", "w"]
    assert sum(needs) == 1


def test_samples_move_on_until_they_find_one_element_that_differs(tmp_path):
    run_ranks(one_element_job, 2, tmp_path)


def replicas_job(directory):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2))
    whole = torch.arange(8.0)

    def placed(*placements):
        return {"w": distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)}

    state = placed(Replicate(), Shard(0))
    with engines.Checkpointer(directory) as ckpt:
        ckpt.save(1, state)
        state["w"].to_local().add_(100 * (rank // 2))
        with pytest.warns(engines.CheckpointWarning, match="w: not the same"):
            ckpt.save(2, state)
        ckpt.resume(live := placed(Replicate(), Shard(0)))
        assert torch.equal(live["w"].to_local(), state["w"].to_local())
        with pytest.warns(engines.CheckpointWarning, match="shards it in another way"):
            ckpt.resume(live := placed(Shard(0), Shard(0)))
        assert torch.equal(live["w"].full_tensor(), whole)
        lying = DTensor.from_local(torch.ones(rank + 1), mesh, [Shard(0)] * 2, run_check=False)
        with pytest.raises(engines.StateMismatch, match=r"w is float32 \(4,\) on rank 0"):
            ckpt.save(3, {"w": lying})
        with pytest.raises(engines.SaveFailed, match="odd cannot be saved"):
            ckpt.save(3, {"odd": len if rank else None})


def test_replicas_of_a_shard_are_compared_and_never_mixed(tmp_path):
    run_ranks(replicas_job, 4, tmp_path)


Side = enum.Enum("Side", "LEFT RIGHT", module=__name__)


def odd_keys(owner, value):
    def own(key):
        return {key: torch.full((2,), float(value))}

    def layer():
        return nn.ParameterList([torch.tensor(float(value))])

    return {
        "tuple": own((0, owner)),
        "enum": own(list(Side)[owner]),
        "float": own(owner + 0.5),
        "defaults": collections.defaultdict(list, own(owner)),
        "queue": collections.deque([own(owner)]),
        "record": Cursor({f"part {owner}": layer()}),
        "namespace": types.SimpleNamespace(parts={owner: layer()}),
    }


def odd_keys_job(directory):
    def values(state):
        layers = [*state["record"].offset.values(), *state["namespace"].parts.values()]
        dicts = [state["queue"][0], *(state[key] for key in ("tuple", "enum", "float", "defaults"))]
        return [layer[0].item() for layer in layers] + [int(t[0]) for own in dicts for t in own.values()]

    rank = dist.get_rank()
    with engines.Checkpointer(directory) as ckpt, warned() as told:
        if dist.get_world_size() == 2:
            ckpt.save(1, odd_keys(rank, 10 + rank))
        owner = rank if dist.get_world_size() == 2 else 1
        ckpt.resume(live := odd_keys(owner, 0))
    assert values(live) == [10 + owner] * 7
    return told


def test_any_key_in_any_container_finds_its_rank(tmp_path):
    assert run_ranks(odd_keys_job, 2, tmp_path) == [[], []]
    (told,) = run_ranks(odd_keys_job, 1, tmp_path)
    assert len(told) == 1 and "not restored" in told[0]


class Strict(nn.ModuleDict):
    def load_state_dict(self, state):
        super().load_state_dict(state)


def local_experts_job(directory):
    rank = dist.get_rank()

    def start(*, trained):
        torch.manual_seed(trained)
        model = Strict({"idle": nn.Linear(2, 2), f"expert{rank}": nn.Linear(2, 2)})
        optimizer = torch.optim.Adam(model.parameters())
        for name, parameter in model.named_parameters() if trained else ():
            parameter.grad = torch.ones_like(parameter) if rank or "idle" not in name else None
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    state, live = start(trained=True), start(trained=False)
    with engines.Checkpointer(directory) as ckpt, warned():
        ckpt.save(1, state)
        ckpt.resume(live)
        assert len(live["optimizer"].state) == (4 if rank else 2)
        for key, saved in state.items():
            assert_same(live[key].state_dict(), saved.state_dict())
        del live["model"]["idle"]
        with pytest.raises(
            engines.StateMismatch, match=r"Unexpected in the checkpoint: model/idle\.weight, \S+\n"
        ):
            ckpt.resume({"model": live["model"]})


def test_a_rank_gets_neither_the_experts_nor_the_moments_of_another(tmp_path):
    run_ranks(local_experts_job, 2, tmp_path)


def unequal_models_job(directory):
    torch.manual_seed(rank := dist.get_rank())
    state = {"uneven": nn.Linear(2, 2 + rank, bias=False), "app": Holder(nn.Linear(2, 2).state_dict())}
    with engines.Checkpointer(directory) as ckpt, warned() as told:
        ckpt.save(1, state)
    assert [message.partition(":")[0] for message in told] == ["uneven/weight, app/weight"]


def test_weights_that_never_were_equal_bring_a_warning(tmp_path):
    run_ranks(unequal_models_job, 2, tmp_path)


def replay_job(directory):
    replay = Holder({"rows": torch.zeros(20_000, 16), "filled": 0})
    with engines.Checkpointer(directory) as ckpt, warned():
        ckpt.prepare({"replay": replay})
        for step in (1, 2, 3):
            replay.state["rows"][step * 3_333, 5] = dist.get_rank()
            with exchanges() as seen:
                ckpt.save(step, {"replay": replay})
            ckpt.resume({"replay": (live := Holder(None))})
            assert_same(live.state, replay.state)
            assert step == 1 or len(seen) == 1


def test_one_element_of_a_small_object_is_found_at_once(tmp_path):
    run_ranks(replay_job, 2, tmp_path)
