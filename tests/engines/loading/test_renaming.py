"""rename=, against the state that was saved and an uninterrupted run."""

import copy
import warnings

import pytest
import torch
from torch import nn

import engines
from engines import CheckpointWarning, ConfigError, StateMismatch
from tests.engines.loading.changed import RENAME, assert_equal, moments, net, train

SWAP = {"encoder.0": "encoder.2", "encoder.2": "encoder.0"}


def swap(name):
    return next((name.replace(old, new) for old, new in SWAP.items() if name.startswith(old)), name)


def job(model):
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


@pytest.fixture
def ckpt(tmp_path):
    with engines.Checkpointer(tmp_path, writer="fast") as opened:
        yield opened


def saved(ckpt, model):
    train(*(state := job(model)).values())
    ckpt.save(3, state)
    return state


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "rule", [RENAME, {"encoder": "backbone"}, lambda k: k.replace("encoder", "backbone")]
)
def test_a_renamed_run_goes_on_as_an_uninterrupted_one(ckpt, rule, tied):
    old, new = saved(ckpt, net(tied=tied)), job(net("backbone", seed=1, tied=tied))
    result = ckpt.load(dict(reversed(new.items())), rename=rule)
    assert result.renamed["model/encoder.scale"] == "model/backbone.scale"
    assert result.renamed["optimizer/state/encoder.0.bias"] == "optimizer/state/backbone.0.bias"
    assert len(result.renamed) == 13 and not result.regrouped
    for state in (old, new):
        train(*state.values())
    assert_equal(list(new["model"].state_dict().values()), list(old["model"].state_dict().values()))


def test_prefixes_are_whole_parts_and_the_longest_wins(ckpt):
    def layers(*names):
        return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})

    ckpt.save(1, {"model": (old := layers("l1", "l10", "l2"))})
    new = nn.ModuleDict({"net": layers("l10", "l2"), "first": nn.Linear(2, 2)})
    ckpt.load({"model": new}, rename={"": "net.", "l1": "first"})
    assert_equal([new.first.weight, new.net.l10.weight], [old.l1.weight, old.l10.weight])
    ckpt.save(2, {"model": nn.ModuleDict({"module": old})})
    ckpt.load({"model": (bare := layers("l1", "l10", "l2"))}, rename={"module.": ""})
    assert_equal(bare.state_dict(), old.state_dict())


def test_a_tie_keeps_its_state_when_its_first_name_changes(ckpt):
    old, model = saved(ckpt, net(tied=True)), net(seed=1, tied=True)
    new = job(nn.ModuleDict({"out": model.head, "encoder": model.encoder, "embed": model.embed}))
    ckpt.load(new, rename={"head": "out"})
    assert_equal(moments(*new.values())["out.weight"], moments(*old.values())["embed.weight"])


@pytest.mark.parametrize("rule", [SWAP, swap])
@pytest.mark.parametrize("from_nothing", [False, True])
def test_a_swap_that_stays_in_the_script_is_made_once(ckpt, rule, from_nothing):
    first = job(net(seed=1))
    if from_nothing:
        assert ckpt.resume(first, rename=rule) == 0
    else:
        old = saved(ckpt, net())
        assert ckpt.resume(first, rename=rule) == 3
        assert_equal(first["model"].state_dict(), {swap(k): v for k, v in old["model"].state_dict().items()})
        assert_equal(moments(*first.values()), {swap(k): v for k, v in moments(*old.values()).items()})
    for step in (4, 5):
        train(*first.values())
        ckpt.save(step, first)
        again = job(net(seed=2))
        with pytest.warns(CheckpointWarning, match="not exchanged again"):
            assert ckpt.resume(again, rename=rule) == step
        assert_equal(again["model"].state_dict(), first["model"].state_dict())
        assert_equal(moments(*again.values()), moments(*first.values()))
        first = again


@pytest.mark.parametrize("rule", [RENAME, lambda k: k.replace("encoder", "backbone")])
def test_a_script_keeps_its_arguments_over_restarts_and_a_typo_is_still_caught(tmp_path, rule):
    with engines.Checkpointer(tmp_path, writer="fast") as ckpt:
        saved(ckpt, net())
    for step in (3, 4, 5):
        with engines.Checkpointer(tmp_path, writer="fast") as ckpt, warnings.catch_warnings(action="error"):
            state = job(net("backbone", vocab=9, seed=step))
            with pytest.raises(StateMismatch, match='"encodr" -> "backbone" matches no saved name'):
                ckpt.resume(state, rename={"encodr.": "backbone."}, resize=True)
            assert ckpt.resume(state, rename=rule, resize=True) == step
            ckpt.save(step + 1, state)
    assert_equal(*(engines.load(tmp_path / f"step-0000000{step}")["model"] for step in (4, 6)))


def test_the_record_reaches_the_saves_of_another_writer(tmp_path):
    engines.save({"model": net()}, tmp_path / "old")
    with engines.FolderWriter(writer="fast") as writer:
        writer.load({"model": (first := net("backbone"))}, tmp_path / "old", rename=RENAME)
        engines.save({"model": first}, tmp_path / "new")
        assert not writer.load({"model": net("backbone")}, tmp_path / "new", rename=RENAME).renamed


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (RENAME | {"decoder.": "head."}, StateMismatch, '"decoder" -> "head" matches no saved name'),
        ({"enc": "backbone"}, StateMismatch, "whole parts"),
        ({"encoder.": "backbon."}, StateMismatch, "makes backbon.scale of encoder.scale"),
        (lambda name: name, StateMismatch, "the function changes no saved name"),
        (
            {"encoder.0": "backbone.0", "encoder.2": "backbone.0"},
            StateMismatch,
            "gives both encoder.0.weight",
        ),
        (RENAME.get, ConfigError, "returned None"),
        (RENAME.__getitem__, ConfigError, "raised KeyError"),
        ({"encoder": None}, ConfigError, "strings to strings"),
        ({"encoder": "a", "encoder.": "b"}, ConfigError, "two rules"),
        ("encoder", ConfigError, "not a str"),
    ],
)
def test_a_bad_rule_changes_nothing_and_is_no_damage(ckpt, rule, error, message):
    ckpt.save(1, job(net()))
    saved(ckpt, net())
    before = copy.deepcopy((state := job(net("backbone", seed=1)))["model"].state_dict())
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=message):
        ckpt.resume(state, rename=rule, strict=False)
    assert_equal(state["model"].state_dict(), before)
    assert not state["optimizer"].state
    assert ckpt.resume(state, rename=RENAME) == 3


def test_a_name_that_a_rule_takes_or_frees_is_reported(ckpt):
    old, new = saved(ckpt, net()), job(net(seed=1))
    fresh, rule = new["model"].encoder[2].weight.clone(), {"encoder.2": "encoder.0"}
    with pytest.raises(StateMismatch, match="Unexpected in the checkpoint: model/encoder"):
        ckpt.load(new, rename=rule)
    assert "model/encoder.2.weight" in ckpt.load(new, rename=rule, strict=False).missing
    assert_equal([new["model"].encoder[at].weight for at in (0, 2)], [old["model"].encoder[2].weight, fresh])
    state = moments(*new.values())
    assert_equal(state["encoder.0.weight"], moments(*old.values())["encoder.2.weight"])
    assert not state["encoder.2.weight"]


class Average:
    def __init__(self, model):
        self.shadow = {name: p.detach() + 1 for name, p in model.named_parameters()}

    def state_dict(self):
        return {"shadow": self.shadow, "encoder": 1}

    def load_state_dict(self, state):
        assert state["encoder"] == 1
        self.shadow = state["shadow"]


def test_dicts_of_tensors_follow_and_a_teacher_keeps_its_names(ckpt):
    def state(body, seed):
        model, teacher = net(body, seed=seed), net(seed=seed + 1)
        optimizer = torch.optim.Adam([*model.parameters(), *teacher.parameters()])
        best = copy.deepcopy(model.state_dict())
        return {"nested": [optimizer, model, teacher], "best": best, "average": Average(model)}

    old, new = state("encoder", 0), state("backbone", 5)
    for model in old["nested"][1:]:
        train(model, old["nested"][0])
    ckpt.save(1, old)
    ckpt.load(new, rename=RENAME)
    for at in (1, 2):
        assert_equal(*(list(moments(s["nested"][at], s["nested"][0]).values()) for s in (new, old)))
        assert_equal(*(list(s["nested"][at].parameters()) for s in (new, old)))
    assert_equal(new["best"]["backbone.0.bias"], old["best"]["encoder.0.bias"])
    assert_equal(new["average"].shadow["backbone.0.bias"], old["average"].shadow["encoder.0.bias"])


def test_loading_code_gets_the_new_names_and_its_own_version(ckpt):
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.found = metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    ckpt.save(1, {"model": (old := nn.ModuleDict({"encoder": nn.Linear(2, 2)}))})
    ckpt.load({"model": (new := nn.ModuleDict({"backbone": Versioned(2, 2)}))}, rename=RENAME)
    assert new.backbone.found == 1 and torch.equal(new.backbone.weight, old.encoder.weight)


def test_trainable_only_goes_on_saving_a_renamed_weight_that_was_trained(tmp_path):
    with engines.Checkpointer(tmp_path, writer="fast", trainable_only=True) as ckpt:
        (old := net()).embed.requires_grad_(False)
        saved(ckpt, old)
    with engines.Checkpointer(tmp_path, writer="fast", trainable_only=True) as ckpt:
        (new := net("backbone")).requires_grad_(False).head.requires_grad_(True)
        ckpt.resume({"model": new}, rename=RENAME)
        stored = engines.load(ckpt.save(4, {"model": new}).path)["model"]
    assert "embed.weight" not in stored and torch.equal(stored["backbone.0.weight"], old.encoder[0].weight)
