import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import engines
from tests.engines.support import assert_same, mlp, train, trained


@pytest.fixture
def checkpointer(tmp_path):
    with engines.Checkpointer(tmp_path) as opened:
        yield opened


def test_nothing_saved(checkpointer):
    state = {"best": 1.0}
    assert checkpointer.resume(state) == 0 and state == {"best": 1.0} and checkpointer.steps() == []
    with pytest.raises(engines.CheckpointNotFound):
        checkpointer.load(state)
    with pytest.raises(engines.CheckpointNotFound):
        engines.load(checkpointer.directory)


def test_tensors_are_filled_in_place_and_plain_values_replaced(checkpointer):
    saved = {
        "t": torch.arange(6.0).view(2, 3),
        "mixed": {"t": [torch.ones(2), 5], "n": 1},
        "log": [1, 2],
        "new": torch.ones(1),
    }
    checkpointer.save(4, saved)
    transposed, inner = torch.zeros(3, 2, dtype=torch.float64).T, torch.zeros(2)
    state = {"t": transposed, "mixed": {"t": [inner, 0], "n": 0}, "log": [], "new": None}
    assert checkpointer.load(state).step == 4
    assert state["t"] is transposed and state["mixed"]["t"][0] is inner
    assert_same(state, saved | {"t": saved["t"].double()})


def test_newest_means_most_recently_saved(checkpointer):
    for step in (5, 9, 7, 5):
        checkpointer.save(step, {"step": step})
    assert checkpointer.steps() == [9, 7, 5]
    state = {"step": 0}
    assert checkpointer.resume(state) == 5
    checkpointer.load(state, step=9)
    assert state == {"step": 9}
    with pytest.raises(engines.CheckpointNotFound, match=r"no step 8\. It has: 5, 7, 9"):
        checkpointer.load(state, step=8)
    with pytest.raises(engines.CheckpointNotFound, match="directory of checkpoints"):
        engines.load(checkpointer.directory)


def test_entries_that_are_left_out_are_not_read(checkpointer):
    checkpointer.save(1, {"small": torch.ones(4), "large": torch.ones(4 << 20)})
    assert checkpointer.load({"small": torch.zeros(4)}).bytes_read < 1 << 20


def test_a_mismatch_lists_every_key_and_changes_nothing(checkpointer):
    checkpointer.save(1, {"model": nn.ModuleDict({name: nn.Linear(2, 2) for name in "abc"}), "best": 1})
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(3, 2), "d": nn.Linear(2, 2, bias=False)})
    state, before = {"best": 0, "model": model, "other": 3}, copy.deepcopy(model.state_dict())
    with pytest.raises(engines.StateMismatch) as caught:
        checkpointer.resume(state)
    assert caught.value.missing == ["model/d.weight", "other"]
    assert caught.value.unexpected == ["model/c.weight", "model/c.bias"]
    assert all(
        text in str(caught.value)
        for text in ("d.weight", "c.bias", "b.weight: shape (2, 3) here, but (2, 2)")
    )
    assert_same(model.state_dict(), before)
    assert state["best"] == 0

    result = checkpointer.load(state, strict=False)
    assert (result.missing, result.unexpected) == (caught.value.missing, caught.value.unexpected)
    assert state["best"] == 1 and state["other"] == 3
    assert not torch.equal(model.a.weight, before["a.weight"]) and torch.equal(
        model.b.weight, before["b.weight"]
    )


def test_an_optional_entry_only_warns(checkpointer):
    checkpointer.save(1, {"a": 1})
    with pytest.warns(engines.CheckpointWarning, match="has no b"):
        assert checkpointer.resume({"a": 0, "b": 0}, optional=["b"]) == 1


class Toy(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state.update(step=state.get("step", 0) + 1, nothing=None, mode="warm")
                state["signs"] = state.get("signs", 0) + (parameter.grad > 0).int()
                parameter -= group["lr"] / state["step"] * parameter.grad


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, amsgrad=True),
    "NAdam": torch.optim.NAdam,
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "Adafactor": torch.optim.Adafactor,
    "Toy": Toy,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("steps_before_load", [0, 1])
def test_a_resumed_run_is_exact(checkpointer, name, steps_before_load):
    def build(seed):
        model = mlp(seed)
        optimizer = OPTIMIZERS[name](model.parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def run(state, first, count):
        for step in range(first, first + count):
            train(state["model"], state["optimizer"], 1, step)
            state["scheduler"].step()

    original, resumed = build(0), build(1)
    run(original, 0, 3)
    checkpointer.save(3, original)
    run(resumed, 9, steps_before_load)
    checkpointer.resume(resumed)
    for state in (original, resumed):
        run(state, 3, 3)
    for key in original:
        assert_same(resumed[key].state_dict(), original[key].state_dict())


def test_optimizer_state_goes_by_name_whatever_the_order_and_the_wrappers(checkpointer):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    state = trained()
    handle = checkpointer.save(1, state)
    saved = engines.load(handle.path)["optimizer"]
    assert saved["param_groups"][0]["params"] == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert_same(
        saved["state"]["2.weight"]["exp_avg"], state["optimizer"].state[state["model"][2].weight]["exp_avg"]
    )

    plain = mlp(1)
    wrapped = torch.compile(nn.Sequential(checkpoint_wrapper(plain[0]), plain[1], torch.compile(plain[2])))
    optimizer = torch.optim.AdamW(list(plain.parameters())[::-1])
    checkpointer.load({"optimizer": optimizer, "model": wrapped})
    for new, old in zip(plain.parameters(), state["model"].parameters(), strict=True):
        assert torch.equal(new, old)
        assert_same(optimizer.state[new], state["optimizer"].state[old])
    handle = checkpointer.save(2, {"model": wrapped})
    assert list(engines.load(handle.path)["model"]) == list(plain.state_dict())


def test_an_optimizer_without_its_module_goes_by_order_with_shapes_checked(checkpointer):
    state = trained()
    checkpointer.save(1, {"optimizer": state["optimizer"]})
    fresh = trained(steps=0)
    checkpointer.load({"optimizer": fresh["optimizer"]})
    assert_same(fresh["optimizer"].state_dict(), state["optimizer"].state_dict())
    with pytest.raises(engines.StateMismatch, match="exp_avg"):
        checkpointer.load({"optimizer": torch.optim.AdamW(list(mlp().parameters())[::-1])})
    with pytest.raises(engines.StateMismatch, match="another kind of optimizer"):
        checkpointer.load({"optimizer": torch.optim.SGD(mlp().parameters())})


def test_one_optimizer_over_two_modules_with_the_same_names(checkpointer):
    def build(seed):
        first, second = mlp(seed), mlp(seed + 1)
        return {
            "a": first,
            "b": second,
            "optimizer": torch.optim.Adam([*first.parameters(), *second.parameters()]),
        }

    state, fresh = build(0), build(5)
    train(lambda x: state["a"](x) * state["b"](x), state["optimizer"], 2)
    assert "b.0.weight" in engines.load(checkpointer.save(1, state).path)["optimizer"]["state"]
    checkpointer.load(fresh)
    assert_same(fresh["optimizer"].state_dict(), state["optimizer"].state_dict())


def test_ties_survive_and_an_unequal_pair_loaded_into_a_tie_warns(checkpointer):
    def build(tied):
        model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4))
        if tied:
            model[2].weight = model[1].weight
        return model

    model, tied, untied = build(True), build(True), build(False)
    with engines.open_checkpoint(checkpointer.save(1, {"model": model}).path) as checkpoint:
        assert checkpoint.aliases == {"model/1.weight": ["model/2.weight"]}
    for fresh in (tied, untied):
        checkpointer.load({"model": fresh})
        assert_same(fresh.state_dict(), model.state_dict())
    assert tied[2].weight is tied[1].weight
    checkpointer.save(2, {"model": build(False)})
    with pytest.warns(engines.CheckpointWarning, match="tied here"):
        checkpointer.load({"model": tied})


class Fussy(nn.Module):
    """Its state dict holds a copy and extra state."""

    def __init__(self):
        super().__init__()
        self.norm, self.late, self.scale, self.calls = nn.BatchNorm1d(3), nn.LazyLinear(2), torch.ones(2), 0
        self.register_state_dict_post_hook(lambda module, state, *_: state.update(scale=module.scale.clone()))
        self.register_load_state_dict_pre_hook(
            lambda module, state, *_: module.scale.copy_(state.pop("scale"))
        )

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_modules_with_hooks_extra_state_and_lazy_parameters(checkpointer):
    model, fresh = Fussy(), Fussy()
    model.late(model.norm(torch.randn(4, 3)))
    model.scale, model.calls = torch.tensor([2.0, 3.0]), 7
    checkpointer.save(1, {"model": model})
    checkpointer.load({"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_meta_model_is_refused_with_the_way_out(checkpointer):
    checkpointer.save(1, {"model": mlp()})
    with pytest.raises(engines.StateMismatch, match="to_empty"):
        checkpointer.load({"model": mlp().to("meta")})


def test_a_load_is_an_edit_that_autograd_sees(checkpointer):
    weight = torch.ones(3, requires_grad=True)
    checkpointer.save(1, {"weight": weight})
    loss = weight.square().sum()
    checkpointer.load({"weight": weight})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_generators_go_on_where_they_were(checkpointer):
    def draw():
        return (
            random.gauss(0, 1),
            np.random.normal(),
            torch.rand(1).item(),
            torch.rand(1, generator=own).item(),
        )

    own = torch.Generator().manual_seed(1)
    state = {"rng": engines.RngState(), "own": own}
    draw()
    checkpointer.save(1, state)
    expected = draw()
    checkpointer.resume(state)
    assert draw() == expected


@pytest.mark.parametrize(("step", "state"), [(-1, {}), (1.5, {}), (True, {}), ({}, 1), (1, mlp()), (1, [1])])
def test_bad_arguments(checkpointer, step, state):
    with pytest.raises(engines.CheckpointError, match="must be"):
        checkpointer.save(step, state)
    assert checkpointer.steps() == []


def test_settings_that_would_have_no_effect_are_refused(tmp_path):
    with pytest.raises(engines.ConfigError, match="keep_last"):
        engines.save({}, tmp_path, keep_last=2)
    with pytest.raises(engines.ConfigError, match="directory is not set"):
        engines.Checkpointer(writer="fast")
    with pytest.raises(engines.ConfigError, match="storage_options"):
        engines.Checkpointer(tmp_path, storage_options={"anon": True})


def test_a_folder_writer_replaces_and_removes_only_its_own_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with engines.FolderWriter(writer="pinned") as folders:
        folders.save({"v": 1}, tmp_path)
        folders.save({"v": torch.ones(1)}, tmp_path).wait()
        assert len(list(tmp_path.iterdir())) == 4
        folders.save({"v": 3}, tmp_path)
        folders.remove(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
