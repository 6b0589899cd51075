"""A steady save reuses the walk and the plan, and must still write what a first save would."""

import collections
import contextlib
import gc
import itertools
import threading
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import engines
from engines.format.names import MANIFEST
from engines.reader.checkpoint import open_checkpoint
from engines.saving import files, planner
from engines.staging import samples
from engines.state.capture import Capture
from engines.state.recurring import Memo
from engines.testing import run_ranks
from zero_core import ZeroPlugin

pytestmark = pytest.mark.filterwarnings("ignore::engines.CheckpointWarning")


def contents(folder):
    """The manifest's description of the state, and the bytes of every tensor."""
    with open_checkpoint(folder) as checkpoint:
        tensors = checkpoint.read(dict(checkpoint.tensors))
    data = {name: tensor.reshape(-1).view(torch.uint8).tolist() for name, tensor in tensors.items()}
    return Path(folder, MANIFEST).read_bytes().split(b"\n", 3)[3], data


def train(state):
    for parameter in state["model"].parameters():
        if parameter.requires_grad:
            parameter.grad = torch.full_like(parameter, 0.5)
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def make():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Embedding(4, 4))
    late = model[2].bias
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p is not late], foreach=False)
    flat = {f"t{index}": torch.randn(2, 2) for index in range(20)}
    nested = {index: {"m": torch.randn(3), "v": torch.randn(3)} for index in range(20)}
    return {"before": 0, "model": model, "optimizer": optimizer, "flat": flat, "nested": nested, "after": 0}


def rebind(tensor, change):
    tensor.data = change(tensor.data)


def moments(state):
    return state["optimizer"].state[state["model"][0].weight]


def doubling(module, state, prefix, _):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


class Extra(nn.Linear):
    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def give_extra_state(state):
    state["model"][2].__class__, state["model"][2].calls = Extra, 1


def override(state):
    layer = state["model"][0]

    def save(destination, prefix, keep_vars):
        nn.Module._save_to_state_dict(layer, destination, prefix, keep_vars)
        destination[f"{prefix}more"] = torch.ones(2)

    layer._save_to_state_dict = save


def swap(container, first, second):
    container[first], container[second] = container[second], container[first]


def set_(tensor, *arguments):
    with torch.no_grad():
        tensor.set_(*arguments)


def rename(container, old, new):
    items = [(new if key == old else key, value) for key, value in container.items()]
    container.clear()
    container.update(items)


def buffer_to_parameter(state):
    norm = state["model"][1]
    norm._parameters["running_mean"] = norm._buffers.pop("running_mean")


# Each is made after a steady save. Many keep the tensor's address, or all but one thing about it.
CHANGES = {
    "first step": train,
    "rebound": lambda s: rebind(s["model"][0].weight, lambda data: data + 1),
    "set_": lambda s: set_(s["model"][0].bias, torch.randn(4)),
    "transposed": lambda s: rebind(s["model"][0].weight, torch.t),
    "reshaped": lambda s: rebind(s["model"][2].weight, lambda data: data.view(2, 8)),
    "shrunk": lambda s: s["model"][1].running_mean.resize_(2),
    "grown": lambda s: s["flat"]["t3"].resize_(50).fill_(3),
    "retyped": lambda s: rebind(s["flat"]["t4"], lambda data: data.view(torch.int32)),
    "cast": lambda s: s["model"][1].double(),
    "negated": lambda s: s["flat"].update(t5=s["flat"]["t5"]._neg_view()),
    "negated tie": lambda s: s["flat"].update(t6=s["flat"]["t5"]),
    "negated no more": lambda s: s["flat"].update(t6=s["flat"]["t6"]._neg_view()),
    "complex tie": lambda s: s["flat"].update(
        dict.fromkeys(("t7", "t8"), torch.randn(2, dtype=torch.cfloat))
    ),
    "conjugated": lambda s: s["flat"].update(t8=s["flat"]["t8"].conj()),
    "emptied": lambda s: s["flat"].update(t9=torch.empty(0, 2), t10=torch.empty(0, 2)),
    "new buffer": lambda s: s["model"][0].register_buffer("seen", torch.ones(2)),
    "not persistent": lambda s: s["model"][0]._non_persistent_buffers_set.add("seen"),
    "persistent": lambda s: s["model"][0]._non_persistent_buffers_set.clear(),
    "buffer moved on": lambda s: s["model"][1].register_buffer("seen", s["model"][0]._buffers.pop("seen")),
    "no buffer": lambda s: setattr(s["model"][1], "seen", None),
    "layer shared": lambda s: s["model"][2].add_module("again", s["model"][0]),
    "shared no more": lambda s: setattr(s["model"][2], "again", None),
    "new layer": lambda s: s["model"].append(nn.Linear(2, 2)),
    "layer renamed": lambda s: rename(s["model"]._modules, "4", "head"),
    "adapter": lambda s: s["model"][0].add_module("adapter", nn.Linear(2, 2)),
    "adapter moved on": lambda s: s["model"][1].add_module("adapter", s["model"][0]._modules.pop("adapter")),
    "adapter removed": lambda s: delattr(s["model"][1], "adapter"),
    "layer removed": lambda s: delattr(s["model"], "head"),
    "version": lambda s: setattr(s["model"][0], "_version", 7),
    "buffer to parameter": buffer_to_parameter,
    "tied": lambda s: setattr(s["model"][3], "weight", s["model"][0].weight),
    "untied": lambda s: setattr(s["model"][3], "weight", nn.Parameter(s["model"][0].weight.detach() * 2)),
    "tied to what precedes": lambda s: s.update(before=s["model"][0].bias),
    "untied from that": lambda s: s.update(before=s["before"].detach() + 1),
    "tied to what follows": lambda s: s.update(after=s["flat"]["t1"]),
    "tied across": lambda s: s["flat"].update(t2=s["model"][1].running_var),
    "untied across": lambda s: rebind(s["model"][1].running_var, lambda data: data + 1),
    "frozen": lambda s: s["model"][0].weight.requires_grad_(False),
    "variable": lambda s: s["flat"]["t11"].requires_grad_(),
    "parameter": lambda s: s["flat"].update(t11=nn.Parameter(s["flat"]["t11"].detach())),
    "renormalises": lambda s: setattr(s["model"][3], "max_norm", 1.0),
    "swapped": lambda s: swap(s["flat"], "t12", "t13"),
    "key renamed": lambda s: rename(s["flat"], "t14", "other"),
    "key retyped": lambda s: rename(s["nested"], 1, True),
    "key back": lambda s: rename(s["nested"], 1, 1),
    "inner key renamed": lambda s: rename(s["nested"][2], "m", "n"),
    "moved to the next": lambda s: s["nested"].update({4: {"w": s["nested"][3].pop("v")} | s["nested"][4]}),
    "sparse": lambda s: s["flat"].update(t15=s["flat"]["t15"].to_sparse()),
    "plain": lambda s: s["flat"].update(t15=3),
    "plain changed": lambda s: s["flat"].update(t15=4),
    "per rank": lambda s: s.update(nested=engines.PerRank(s["nested"])),
    "shared again": lambda s: s.update(nested=s["nested"].value),
    "rate": lambda s: s["optimizer"].param_groups[0].update(lr=0.25),
    "new group": lambda s: s["optimizer"].add_param_group({"params": [s["model"][2].bias]}),
    "group reordered": lambda s: s["optimizer"].param_groups[0]["params"].reverse(),
    "state swapped": lambda s: swap(s["optimizer"].state, s["model"][0].bias, s["model"][1].bias),
    "moment rebound": lambda s: moments(s).update(exp_avg=moments(s)["exp_avg"] + 1),
    "moments swapped": lambda s: swap(moments(s), "exp_avg", "exp_avg_sq"),
    "plain step": lambda s: moments(s).update(step=1),
    "plain step changed": lambda s: moments(s).update(step=2),
    "plain step retyped": lambda s: moments(s).update(step=2.0),
    "plain step infinite": lambda s: moments(s).update(step=float("inf")),
    "state removed": lambda s: s["optimizer"].state.pop(s["model"][0].weight),
    "optimizer hook": lambda s: s["optimizer"].register_state_dict_post_hook(lambda _, sd: sd | {"more": 1}),
    "capturable": lambda s: s["optimizer"].param_groups[0].update(capturable=True),
    "wrapped": lambda s: s["model"].__setitem__(1, nn.DataParallel(s["model"][1])),
    "wrapper replaced": lambda s: s["model"].__setitem__(1, nn.ModuleDict({"module": s["model"][1].module})),
    "extra state": give_extra_state,
    "extra state changed": lambda s: setattr(s["model"][2], "calls", 2),
    "extra state gone": lambda s: setattr(s["model"][2], "__class__", nn.Linear),
    "hook": lambda s: s["model"][3].register_state_dict_post_hook(doubling),
    "hook gone": lambda s: s["model"][3]._state_dict_hooks.clear(),
    "overridden": override,
    "model removed": lambda s: s.pop("model"),
}


@contextlib.contextmanager
def counting():
    """How often leaves are walked, and each step of planning is run."""
    counts = collections.Counter()

    def counted(owner, name):
        original = getattr(owner, name)

        def call(*arguments, **keywords):
            counts[name] += 1
            return original(*arguments, **keywords)

        return mock.patch.object(owner, name, call)

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (Capture, "_leaf"),
            (planner.Planner, "_replan"),
            (planner.Inventory, "__init__"),
            (files, "lay_out"),
            (files.Files, "_locate"),
            (samples.Sampler, "aim"),
        ):
            stack.enter_context(counted(owner, name))
        yield counts


@mock.patch("os.fsync", lambda _: None)
def compare_through(changes, state, folder, **keys):
    """After each change, a Checkpointer that has saved before must write the same as a new one."""
    steps = itertools.count()
    with engines.Checkpointer(folder / "steady", keep_last=1, **keys) as steady:
        for name, change in {"nothing": lambda _: None, **changes}.items():
            change(state)
            with engines.Checkpointer(folder / "fresh", keep_last=1) as fresh:
                expected = contents(fresh.save(next(steps), state).path)
            handle = steady.save(next(steps), state)
            handle.wait()
            assert contents(handle.path) == expected, name


def test_every_change_between_saves_is_seen(tmp_path):
    compare_through(CHANGES, make(), tmp_path, writer="pinned", snapshot="lazy")


@pytest.mark.parametrize("snapshot", ["lazy", "eager"])
def test_what_the_bytes_do_not_show_is_seen_too(snapshot):
    """Which tensors are fenced, watched, frozen or buffers."""
    state, memo = make(), Memo()
    for name, change in CHANGES.items():
        change(state)
        for _ in range(2):
            reused, fresh = Capture(state, snapshot=snapshot, memo=memo), Capture(state, snapshot=snapshot)
            assert (reused.tree(), reused.aliases, reused.notes) == (fresh.tree(), fresh.aliases, fresh.notes)
            assert [(key, *traits(leaf)) for key, leaf in reused.tensors.items()] == [
                (key, *traits(leaf)) for key, leaf in fresh.tensors.items()
            ], name


def traits(leaf):
    views = [(piece.data.tolist(), piece.data.stride()) for piece in leaf.pieces]
    return leaf.shape, leaf.dtype, leaf.fence, id(leaf.watch), leaf.frozen, leaf.first_holder, views


def test_a_steady_save_neither_walks_nor_plans(tmp_path):
    state = make() | {"old": make()["model"].state_dict() | make()["flat"]}
    with engines.Checkpointer(tmp_path, writer="pinned", snapshot="lazy") as checkpointer:
        train(state)
        checkpointer.save(0, state)
        with counting() as counts:
            for step in (1, 2):
                train(state)
                state["optimizer"].param_groups[0]["lr"] /= 2
                state["old"].update({key: value.detach() for key, value in state["old"].items()})
                checkpointer.save(step, state | {"after": step})
        assert not counts


def test_a_deferred_save_has_the_values_of_its_call(tmp_path):
    state = make()
    train(state)
    with engines.Checkpointer(tmp_path / "fresh") as fresh:
        expected = contents(fresh.save(0, state).path)
    with engines.Checkpointer(tmp_path / "steady", writer="pinned", snapshot="lazy") as checkpointer:
        checkpointer.save(0, state).wait()
        # The save's one thread is kept busy, so `save()` returns with nothing read.
        gate = threading.Event()
        checkpointer._saver.queue.start_threads().submit(gate.wait, 30)
        handle = checkpointer.save(1, state, notes=(notes := {}))
        notes["late"] = {"a": 1}
        state["model"][1].running_mean.add_(1)
        state["flat"]["t0"].zero_()
        rebind(state["model"][0].weight, torch.zeros_like)
        state["optimizer"].param_groups[0]["lr"] = 1
        gate.set()
    assert contents(handle.path) == expected


def test_a_lone_rank_counts_nan_after_the_return_and_still_warns(tmp_path):
    state = make()
    train(state)
    state["model"][0].weight.data.fill_(float("nan"))
    checkpointer = engines.Checkpointer(tmp_path, writer="pinned", snapshot="lazy")
    with pytest.warns(engines.CheckpointWarning, match="looks diverged"), checkpointer:
        handle = checkpointer.save(0, state)
    with open_checkpoint(handle.path) as checkpoint:
        assert checkpoint.summary.nan_tensors == 1


def test_nothing_of_the_state_is_kept_alive(tmp_path):
    state = make()
    train(state)
    with engines.Checkpointer(tmp_path, writer="pinned", snapshot="lazy") as checkpointer:
        for step in range(2):
            checkpointer.save(step, state).wait()
        tensors = [state["model"][0].weight, moments(state)["exp_avg"], state["flat"]["t0"]]
        held = [*(tensor.untyped_storage() for tensor in tensors), state["model"], state["optimizer"]]
        references = list(map(weakref.ref, held))
        del state, tensors, held
        checkpointer._saver.queue.start_threads().submit(gc.collect).result()
        assert not any(reference() is not None for reference in references)


def _sharded_states(folder):
    warnings.simplefilter("ignore")
    mesh, rank = init_device_mesh("cpu", (2,)), torch.distributed.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1))
    fully_shard(model, mesh=mesh)
    spread = {f"d{index}": distribute_tensor(torch.randn(4, 4), mesh, [Shard(0)]) for index in range(17)}
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "spread": spread}

    def place(placement):
        local = spread["d0"].to_local()
        spread["d0"] = type(spread["d0"]).from_local(local, mesh, [placement], run_check=True)

    changes = {
        "first step": train,
        "step": train,
        "placed otherwise": lambda _: place(Shard(1)),
        "replicated": lambda _: place(Replicate()),
        "one rank rebinds": lambda _: rank and spread.update(d1=spread["d1"].clone()),
    }
    compare_through(changes, state, folder / "fsdp", writer="pinned", snapshot="lazy")
    return [_zero(folder / f"zero{stage}", stage, snapshot) for stage, snapshot in ((2, "lazy"), (3, "auto"))]


def _zero(folder, stage, snapshot):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    plain[2].requires_grad_(False)
    with ZeroPlugin(stage=stage, precision="bf16") as zero:
        model, optimizer = zero.configure(plain, torch.optim.AdamW(plain.parameters()))
        state = {"model": model, "optimizer": optimizer}

        def step(_):
            optimizer.backward(model(torch.arange(16.0).view(4, 4).sin()).square().sum())
            optimizer.step()
            optimizer.zero_grad()

        changes = {
            "first step": step,
            "step": step,
            "edited": lambda _: plain[0].weight.data.mul_(2),
            "rebound": lambda _: rebind(plain[0].bias, lambda data: data + 1),
            "unfrozen": lambda _: plain[2].requires_grad_(True),
            "stepped after that": step,
            "new buffer": lambda _: plain.register_buffer("seen", torch.ones(2)),
            "buffer rebound": lambda _: rebind(plain.seen, lambda data: data.double()),
            "rate": lambda _: optimizer.param_groups[0].update(lr=0.5),
        }
        compare_through(changes, state, folder, writer="pinned", snapshot=snapshot)
        with engines.Checkpointer(folder / "counted", writer="pinned", snapshot=snapshot) as checkpointer:
            step(state)
            checkpointer.save(0, state)
            with counting() as counts:
                step(state)
                checkpointer.save(1, state)
        return dict(counts)


def test_sharded_states_on_two_ranks(tmp_path):
    assert run_ranks(_sharded_states, 2, tmp_path) == [[{}, {}]] * 2
