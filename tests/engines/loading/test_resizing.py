"""resize=True, against tensors that are pasted by hand."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn

import engines
from engines import CheckpointWarning, ConfigError, CorruptCheckpoint, Piece, Sharded, StateMismatch
from tests.engines.loading.changed import RENAME, assert_equal, by_hand, moments, net, pasted, train
from tests.engines.support import Holder


@pytest.fixture
def ckpt(tmp_path):
    with engines.Checkpointer(tmp_path, writer="fast") as opened:
        yield opened


def test_any_dimensions_may_grow_or_shrink_in_any_layout(ckpt):
    saved = torch.arange(24.0).view(2, 3, 4)
    ckpt.save(1, {"tensors": dict.fromkeys(("plain", "strided", "half", "slice"), saved)})
    for shape in [*itertools.product((1, 3), (2, 3, 5), (3, 4, 6)), (0, 3, 4)]:
        fresh, count = -torch.rand(shape), math.prod(shape)
        part = fresh.flatten()[count // 3 : count - 1].clone()
        live = {
            "plain": fresh.clone(),
            "strided": fresh.permute(2, 1, 0).contiguous().permute(2, 1, 0).clone(),
            "half": fresh.bfloat16(),
            "slice": Sharded(shape, part.dtype, [Piece(part, None, count // 3)]),
        }
        result, expected = ckpt.load({"tensors": live}, resize=True), pasted(saved, fresh)
        assert_equal(
            [live["plain"], live["strided"], live["half"]], [expected, expected, expected.bfloat16()]
        )
        assert_equal(part, expected.flatten()[count // 3 : count - 1])
        assert result.resized["tensors/plain"] == ((2, 3, 4), shape)


def test_other_dimensions_or_dtypes_are_still_a_mismatch(ckpt):
    ckpt.save(1, {"a": torch.ones(2, 3), "b": torch.ones(2)})
    result = ckpt.load({"a": torch.zeros(7), "b": torch.zeros(3).long()}, resize=True, strict=False)
    assert len(result.mismatched) == 2 and not result.resized
    with pytest.raises(ConfigError, match="True or False"):
        ckpt.load({"a": torch.zeros(7)}, resize="a")


@pytest.mark.parametrize(
    ("vocab", "width", "tied", "hooked"), [(9, 4, True, False), (6, 5, False, False), (9, 3, True, True)]
)
def test_a_run_goes_on_as_one_that_was_resized_by_hand(ckpt, vocab, width, tied, hooked):
    train(old := net(tied=tied), optimizer := torch.optim.AdamW(old.parameters(), amsgrad=True))
    ckpt.save(3, {"model": old, "optimizer": optimizer})
    new, plain = (net("backbone", vocab, width, seed=1, tied=tied) for _ in range(2))
    ours, theirs = (torch.optim.AdamW(model.parameters(), amsgrad=True) for model in (new, plain))
    train(new, ours), train(plain, theirs)  # Moments from before the load must not stay in the new part.
    if hooked:
        new.register_load_state_dict_pre_hook(lambda *_: None)
    result = ckpt.load({"model": new, "optimizer": ours}, rename=RENAME, resize=True)
    assert result.resized["model/embed.weight"] == ((7, 4), (vocab, width))
    assert result.resized["optimizer/state/embed.weight/exp_avg"] == ((7, 4), (vocab, width))
    by_hand(old.state_dict(), moments(old, optimizer), plain, theirs)
    train(new, ours), train(plain, theirs)
    assert_equal(new.state_dict(), plain.state_dict())
    assert_equal(moments(new, ours), moments(plain, theirs))


def test_an_object_has_its_copies_of_weights_resized_and_its_other_tensors_not(ckpt):
    def state(vocab):
        own = {"shadow": torch.rand(vocab, 4), "history": torch.rand(2 * vocab)}
        listed = [torch.rand(vocab, 4), torch.rand(2 * vocab)]  # As torch-ema and diffusers keep them.
        return {
            "average": Holder(own),
            "listed": Holder({"shadow_params": listed}),
            "inner": Holder(nn.Linear(vocab, 1).state_dict()),
            "model": net(vocab=vocab),
        }

    ckpt.save(1, old := state(7))
    before = copy.deepcopy(new := state(9))
    ckpt.load(new, resize=True)
    for name, key in (("average", "shadow"), ("inner", "weight")):
        assert_equal(new[name].state[key], pasted(old[name].state[key], before[name].state[key]))
    assert_equal(new["average"].state["history"], old["average"].state["history"])
    now, was, fresh = (each["listed"].state["shadow_params"] for each in (new, old, before))
    assert_equal(now, [pasted(was[0], fresh[0]), was[1]])


def test_moments_and_copies_that_cannot_follow_their_weights_are_refused(ckpt):
    def parts(vocab, steps):
        train(model := net(vocab=vocab), optimizer := torch.optim.AdamW(model.parameters()), steps=steps)
        return {"shadow": torch.rand(vocab, 4), "model": model.state_dict(), "optim": optimizer.state_dict()}

    def app(parts, *keys):
        return {"app": Holder({key: parts[key] for key in keys})}

    old = parts(7, 1)
    for keys, name in ((("model", "optim"), "exp_avg"), (("shadow", "model"), "shadow")):
        ckpt.save(1, app(old, *keys))
        with pytest.raises(StateMismatch, match=f"cannot do so for app/.*{name}"):
            ckpt.load(app(parts(9, 0), *keys), resize=True)
        assert not ckpt.load(app(parts(7, 0), *keys), resize=True).resized


class Keeping(torch.optim.Optimizer):
    """Keeps what `make` gives for each parameter."""

    def __init__(self, params, make):
        super().__init__(params, {"lr": 0.1})
        self.make = make

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = self.make(parameter.detach())


def factored(p):
    return {"exp_avg_sq_row": p.mean(-1), "exp_avg_sq_col": p.mean(-2), "momentum": [p.sum(1, keepdim=True)]}


@pytest.mark.parametrize(
    ("make", "fresh"),
    [
        (torch.optim.Adafactor, {"row_var": torch.zeros(6, 1), "col_var": torch.zeros(1, 3)}),
        (partial(torch.optim.Adagrad, initial_accumulator_value=0.5), {"sum": torch.full((6, 3), 0.5)}),
        (partial(torch.optim.Rprop, lr=0.25), {"step_size": torch.full((6, 3), 0.25)}),
        (partial(torch.optim.SGD, momentum=0.9), {"momentum_buffer": torch.zeros(6, 3)}),
        (torch.optim.ASGD, {"ax": None}),
        (
            partial(Keeping, make=factored),
            {"exp_avg_sq_row": torch.zeros(6), "exp_avg_sq_col": torch.zeros(3)},
        ),
    ],
)
def test_the_new_part_of_an_optimizers_state_is_as_before_its_first_step(ckpt, make, fresh):
    old, new = nn.Embedding(5, 5), nn.Embedding(6, 3)
    train(old, optimizer := make(old.parameters()))
    ckpt.save(1, {"model": old, "optimizer": optimizer})
    weight = new.weight.detach().clone()
    ckpt.load({"model": new, "optimizer": (live := make(new.parameters()))}, resize=True)
    for key, value in fresh.items():
        expected = pasted(optimizer.state[old.weight][key], weight if value is None else value)
        assert_equal(live.state[new.weight][key], expected)
    train(new, live)
    assert new.weight.isfinite().all()


def test_state_of_an_unknown_kind_is_warned_of_or_refused(ckpt):
    def load(make, **options):
        train(old := nn.Embedding(5, 4), optimizer := Keeping(old.parameters(), make))
        ckpt.save(1, {"model": old, "optimizer": optimizer})
        live = Keeping((new := nn.Embedding(6, 4)).parameters(), make)
        ckpt.load({"model": new, "optimizer": live}, resize=True, **options)
        assert_equal(new.weight[:5], old.weight)
        return live.state[new.weight]

    with pytest.warns(CheckpointWarning, match="trace starts as"):
        assert_equal(load(lambda p: {"trace": p.clone()})["trace"][5], torch.zeros(4))
    for make in (lambda p: {"codes": p.to(torch.int8)}, lambda p: {"basis": p.T @ p}):
        with pytest.raises(StateMismatch, match="cannot be resized"):
            load(make)
        assert load(make, strict=False) == {}


def test_rows_that_a_damaged_checkpoint_has_written_are_not_taken_for_the_scripts(tmp_path):
    with engines.Checkpointer(tmp_path, writer="fast") as ckpt:
        ckpt.save(1, {"rows": torch.ones(5)})
        ckpt.save(2, {"rows": torch.ones(9)})
        (file,) = (tmp_path / "step-00000002").glob("*.safetensors")
        file.write_bytes(file.read_bytes()[:-1] + b"\0")
        with pytest.warns(CheckpointWarning, match="Skipping step 2"):
            assert ckpt.resume({"rows": torch.zeros(4)}, resize=True) == 1
        with pytest.warns(CheckpointWarning), pytest.raises(CorruptCheckpoint, match="has overwritten"):
            ckpt.resume({"rows": torch.zeros(9)}, resize=True)
