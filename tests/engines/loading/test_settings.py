"""Changed groups and optimizer_settings="live", against runs that never stopped."""

import copy
import itertools
import warnings
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as schedules

import engines
from engines import CheckpointWarning, ConfigError, StateMismatch
from tests.engines.loading.changed import assert_equal, by_decay, moments, net, train


@pytest.fixture
def ckpt(tmp_path):
    with engines.Checkpointer(tmp_path, writer="fast") as opened:
        yield opened


def cosine(optimizer):
    return schedules.CosineAnnealingLR(optimizer, 20)


def sequential(optimizer):
    return schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer, 0.1, 1, 4), cosine(optimizer)], [4]
    )


def chained(optimizer):
    return schedules.ChainedScheduler(
        [schedules.ConstantLR(optimizer), schedules.ExponentialLR(optimizer, 0.9)]
    )


def warm_up(step, *, steps):
    """In the form of transformers' schedules."""
    return min(step / steps, steps / (step + 1))


SCHEDULES = {
    "cosine": cosine,
    "sequential": sequential,
    "chained": chained,
    "lambda": lambda o: schedules.LambdaLR(o, partial(warm_up, steps=8)),
    "multiplicative": lambda o: schedules.MultiplicativeLR(o, lambda _: 0.9),
    "step": lambda o: schedules.StepLR(o, 2),
    "multistep": lambda o: schedules.MultiStepLR(o, [2, 7]),
    "polynomial": lambda o: schedules.PolynomialLR(o, 20, 2),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "one cycle": lambda o: schedules.OneCycleLR(o, [g["lr"] for g in o.param_groups], 20),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.001, [g["lr"] for g in o.param_groups], 4),
}


def job(groups=torch.nn.Module.parameters, schedule=cosine, seed=0, **settings):
    model = net(seed=seed)
    optimizer = torch.optim.AdamW(groups(model), **{"lr": 0.01} | settings)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def saved(ckpt, state, steps=6):
    train(*state.values(), steps=steps)
    ckpt.save(steps, state)
    return state


def assert_same_from_here(one, other):
    for state in (one, other):
        train(*state.values())
    assert_equal(one["model"].state_dict(), other["model"].state_dict())


@pytest.mark.parametrize(("name", "before"), list(itertools.pairwise([*SCHEDULES, "cosine"])))
def test_the_next_step_follows_the_scripts_schedule_from_the_saved_position(ckpt, name, before):
    old = saved(ckpt, job(schedule=SCHEDULES[before]))
    new, plain = (job(by_decay, SCHEDULES[name], seed=1, lr=0.05, eps=1e-3) for _ in range(2))
    train(*plain.values(), steps=6)
    plain["model"].load_state_dict(old["model"].state_dict())
    plain["optimizer"].state.update(
        zip(plain["model"].parameters(), moments(old["model"], old["optimizer"]).values(), strict=True)
    )
    with warnings.catch_warnings(action="error"):
        result = ckpt.load(dict(reversed(new.items())), optimizer_settings="live")
    assert result.rescheduled == {"scheduler": 6} and result.regrouped == {"optimizer": [[0], [0]]}
    assert "optimizer/param_groups/[1]/weight_decay" in result.kept_settings
    assert new["optimizer"].state_dict()["param_groups"] == plain["optimizer"].state_dict()["param_groups"]
    assert new["scheduler"].state_dict() == plain["scheduler"].state_dict()
    assert_same_from_here(new, plain)


@pytest.mark.parametrize("rate", [0.01, torch.tensor(0.01)])
def test_an_unchanged_script_loses_nothing_by_keeping_its_settings(ckpt, rate):
    def two(seed):
        state = job(schedule=sequential, seed=seed, lr=copy.deepcopy(rate))
        return state | {"second": schedules.StepLR(state["optimizer"], 2, 0.5)}

    old, new = saved(ckpt, two(0)), two(1)
    assert ckpt.resume(new, optimizer_settings="live") == 6
    assert_same_from_here(new, old)


def test_a_running_job_can_go_back_where_its_schedule_has_a_closed_form(ckpt):
    state = saved(ckpt, job(schedule=SCHEDULES["lambda"]))
    rate = state["optimizer"].param_groups[0]["lr"]
    train(*state.values())
    ckpt.load(state, optimizer_settings="live")
    assert (state["scheduler"].last_epoch, state["optimizer"].param_groups[0]["lr"]) == (6, rate)


def test_warm_restarts_go_on_within_an_epoch(ckpt):
    old, new, plain = (job(schedule=SCHEDULES["restarts"], lr=rate) for rate in (0.01, 0.05, 0.05))
    for state in (old, plain):
        train(state["model"], state["optimizer"], steps=1)
        state["scheduler"].step(3.25)
    ckpt.save(1, old)
    ckpt.load(new, optimizer_settings="live")
    assert new["scheduler"].get_last_lr() == plain["scheduler"].get_last_lr()


def test_without_a_scheduler_the_rate_stays_and_a_count_in_the_group_loads(ckpt):
    class Counting(torch.optim.Optimizer):
        def __init__(self, params, lr, gain):
            super().__init__(params, {"lr": lr, "gain": gain, "k": 0})

    (old := Counting(net().parameters(), 0.1, 1)).param_groups[0].update(k=7, step=8)
    ckpt.save(1, {"optimizer": old})
    result = ckpt.load(
        {"optimizer": (new := Counting(net().parameters(), 0.2, 2))}, optimizer_settings="live"
    )
    assert [new.param_groups[0][key] for key in ("lr", "gain", "k", "step")] == [0.2, 2, 7, 8]
    assert result.kept_settings == ["optimizer/param_groups/[0]/lr", "optimizer/param_groups/[0]/gain"]


class OwnScheduler:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def ahead():
    train(*(state := job()).values(), steps=7)
    return state


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: job(schedule=schedules.ReduceLROnPlateau), "past metrics"),
        (
            lambda: job(schedule=lambda o: schedules.OneCycleLR(o, 0.1, 4)),
            "stepping it there raised ValueError",
        ),
        (lambda: job(schedule=OwnScheduler), "not one of torch's"),
        (lambda: job(amsgrad=True), "amsgrad is on here"),
        (ahead, "cannot go back"),
        (lambda: {"model": net(seed=1)}, "no optimizer or scheduler"),
        (lambda: (state := ahead()) | {"optimizer": state["optimizer"].state_dict()}, "only a state dict"),
    ],
)
def test_what_cannot_be_done_right_is_refused_before_anything_changes(ckpt, make, message):
    saved(ckpt, job())
    state = make()

    def view():
        return repr({k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()})

    before = view()
    with pytest.raises(StateMismatch, match=message):
        ckpt.resume(state, optimizer_settings="live")
    assert view() == before
    with pytest.raises(ConfigError, match='"saved" or "live"'):
        ckpt.resume(state, optimizer_settings="script")


def each_alone(groups):
    return [{**group, "params": [parameter]} for group in groups for parameter in group["params"]]


@pytest.mark.parametrize("name", ["sequential", "chained", "lambda", "one cycle", "cyclic"])
@pytest.mark.parametrize("change", ["reordered", "split", "merged"])
def test_a_run_with_other_groups_goes_on_as_an_uninterrupted_one(ckpt, name, change):
    two = partial(by_decay, lr=0.03)
    layouts = {
        "reordered": (two, lambda model: two(model)[::-1]),
        "split": (two, lambda model: each_alone(two(model))),
        "merged": (lambda model: each_alone(two(model)), two),
    }[change]
    old = saved(ckpt, job(layouts[0], SCHEDULES[name]), steps=3)
    # The saved settings win, so the script's rate must not matter.
    new = job(layouts[1], SCHEDULES[name], seed=1, lr=0.5)
    with warnings.catch_warnings(action="error"):
        result = ckpt.load(dict(reversed(new.items())))
    assert (
        result.regrouped["optimizer"][0]
        == {"reordered": [1], "split": [0], "merged": [0, 1, 2, 3, 4]}[change]
    )
    assert_same_from_here(new, old)


def test_a_split_gets_the_saved_settings_with_a_warning_and_keeps_its_labels(ckpt):
    old = saved(ckpt, job(lr=torch.tensor(0.01)))
    new = job(partial(by_decay, name="vectors"), seed=1, lr=torch.tensor(0.5))
    with pytest.warns(CheckpointWarning, match="different .*weight_decay"):
        ckpt.load(new)
    first, second = new["optimizer"].param_groups
    assert first["name"] == "vectors" and first["lr"] is not second["lr"]
    assert_same_from_here(new, old)


def test_a_merge_keeps_the_scripts_values_where_the_saved_groups_differ(ckpt):
    old = saved(ckpt, job(partial(by_decay, lr=0.03), eps=1e-3))
    new, plain = (job(seed=1, lr=0.05, weight_decay=0.3) for _ in range(2))
    with pytest.warns(CheckpointWarning) as caught:
        result = ckpt.load(new)
    assert "differ in initial_lr, lr, weight_decay" in str(caught[0].message)
    train(*plain.values(), steps=6)
    assert new["optimizer"].param_groups[0] | {"params": 0} == plain["optimizer"].param_groups[0] | {
        "params": 0,
        "eps": 1e-3,
    }
    assert result.rescheduled == {"scheduler": 6}
    assert_equal(moments(new["model"], new["optimizer"]), moments(old["model"], old["optimizer"]))


def test_a_new_group_starts_afresh_and_groups_without_names_are_refused(ckpt):
    old = saved(ckpt, job(lambda model: model.head.parameters()))
    new = job(lambda model: [{"params": part.parameters()} for part in (model.embed, model.head)], seed=1)
    with pytest.raises(StateMismatch, match="only by name"):
        ckpt.load({"optimizer": new["optimizer"]})
    with pytest.warns(CheckpointWarning, match="follow the script's scheduler"):
        assert ckpt.load(new, strict=False).missing == ["optimizer/param_groups/[0]/embed.weight"]
    assert new["scheduler"].get_last_lr() == old["scheduler"].get_last_lr() * 2
    assert_equal(moments(new["model"], new["optimizer"]), moments(old["model"], old["optimizer"]))


def test_a_plateau_scheduler_that_a_new_group_does_not_fit_is_a_mismatch(ckpt):
    ckpt.save(1, job(lambda model: model.head.parameters(), schedules.ReduceLROnPlateau))
    new = job(
        lambda m: [{"params": part.parameters()} for part in (m.embed, m.head)], schedules.ReduceLROnPlateau
    )
    (line,) = ckpt.load(new, strict=False).mismatched
    assert line.startswith("scheduler: a new group") and len(new["scheduler"].min_lrs) == 2
