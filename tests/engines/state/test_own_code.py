"""Modules with saving or loading code of their own, against `torch.save` and `load_state_dict`."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
from torch import nn

import engines
from engines.state.restore import LoadContext
from engines.testing.ranks import run_ranks
from tests.engines.state import odd_modules as odd


def start(make, seed, steps=0):
    torch.manual_seed(seed)
    model = make()
    state = {"optimizer": torch.optim.AdamW(model.parameters(), lr=0.02), "model": model}
    train(state, range(steps))
    return state


def train(state, steps):
    for step in steps:
        x = torch.randn(5, 6, generator=torch.Generator().manual_seed(step))
        state["model"](x).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def reload(directory, saved, live, **options):
    with engines.Checkpointer(directory, writer="fast") as ckpt:
        ckpt.save(1, saved)
        return ckpt.load(live, **options)


def by_torch(saved, live):
    for key in ("model", "optimizer"):
        torch.save(saved[key].state_dict(), file := io.BytesIO())
        live[key].load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def agree_with_torch(directory, make_saved, make_live=None):
    saved = start(make_saved, 0, steps=2)
    ours, theirs = (start(make_live or make_saved, 1) for _ in range(2))
    result = reload(directory, saved, ours)
    assert not result.missing and not result.unexpected
    by_torch(saved, theirs)
    train(ours, [2, 3]), train(theirs, [2, 3])
    assert_same(list(ours["model"].parameters()), list(theirs["model"].parameters()))
    assert_same(ours["model"].state_dict(), theirs["model"].state_dict())


def around(layer):
    return lambda: nn.Sequential(nn.Linear(6, 6), layer(6), nn.Linear(6, 2))


@pytest.mark.parametrize("name", odd.LAYERS)
def test_a_layer_resumes_as_with_torch(tmp_path, name):
    agree_with_torch(tmp_path, around(odd.LAYERS[name]))


def test_overridden_methods_around_all_of_them(tmp_path):
    agree_with_torch(
        tmp_path, lambda: odd.Prefixed(nn.Sequential(*(make(6) for make in odd.LAYERS.values())))
    )


def test_old_keys_are_upgraded_and_the_optimizer_follows(tmp_path):
    agree_with_torch(tmp_path, around(odd.Outdated), around(odd.Upgrading))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_loads_into_the_new(tmp_path):
    agree_with_torch(
        tmp_path, around(lambda n: nn.utils.weight_norm(nn.Linear(n, n))), around(odd.LAYERS["weight_norm"])
    )


def test_an_older_version_with_the_same_keys_is_upgraded(tmp_path):
    agree_with_torch(tmp_path, around(lambda n: nn.Linear(n, n)), around(odd.Versioned))


def test_metadata_comes_back_as_it_was_wherever_the_module_is(tmp_path):
    def make():
        layer = nn.Linear(2, 2)
        layer.register_state_dict_post_hook(lambda *args: args[3].update(layout=(1, 2)))
        layer.register_load_state_dict_pre_hook(lambda *args: seen.append(args[3]))
        return {"all": [nn.Sequential(layer), odd.Versioned(2)]}

    seen, saved = [], make()
    reload(tmp_path, saved, make())
    assert seen == [{"version": 1, "layout": (1, 2)}]
    whole = engines.load(tmp_path / "step-00000001")["all"]
    assert [each._metadata for each in whole] == [each.state_dict()._metadata for each in saved["all"]]


def test_a_stub_for_another_ranks_layer_does_not_give_it_a_version(tmp_path):
    run_ranks(_stages, 2, tmp_path)


def _stages(directory):
    def make():
        layers = [odd.Versioned(2) if at == torch.distributed.get_rank() else nn.Identity() for at in (0, 1)]
        return nn.Sequential(*layers)

    saved, live = make(), make()
    reload(directory, {"model": saved}, {"model": live})
    assert_same(live.state_dict(), saved.state_dict())


def test_metadata_that_cannot_be_kept_is_refused_at_the_save(tmp_path):
    layer = odd.Versioned(2)
    layer.register_state_dict_post_hook(lambda *args: args[3].update(kind=object()))
    with pytest.raises(engines.SaveFailed, match=r"metadata for 0 is .*get_extra_state"):
        engines.save({"model": nn.Sequential(layer)}, tmp_path / "c")


@pytest.mark.parametrize("keeps_metadata", [True, False])
def test_a_saved_state_dict_is_of_its_own_version_or_else_of_the_live_one(tmp_path, keeps_metadata):
    old, live = nn.Linear(2, 2), odd.Versioned(2)
    reload(
        tmp_path, {"model": old.state_dict() if keeps_metadata else dict(old.state_dict())}, {"model": live}
    )
    assert_same(live.weight, -old.weight if keeps_metadata else old.weight)


def test_a_state_dict_keeps_its_versions_inside_an_object_and_by_itself(tmp_path):
    class Holder:
        def __init__(self):
            self.net = odd.Versioned(2)

        def state_dict(self):
            return {"net": self.net.state_dict()}

        def load_state_dict(self, state):
            self.net.load_state_dict(state["net"])

    saved, live, alone = Holder(), Holder(), odd.Versioned(2)
    reload(tmp_path / "run", {"ema": saved}, {"ema": live})
    engines.save(saved.net.state_dict(), tmp_path / "alone")
    alone.load_state_dict(engines.load(tmp_path / "alone"))
    assert_same([live.net.weight, alone.weight], [saved.net.weight] * 2)


def test_batch_norm_makes_up_its_count_only_for_a_source_without_versions(tmp_path):
    state = nn.BatchNorm1d(3).state_dict()
    del state["num_batches_tracked"]
    assert not reload(tmp_path / "old", {"model": dict(state)}, {"model": nn.BatchNorm1d(3)}).missing
    with pytest.raises(engines.StateMismatch, match="num_batches_tracked"):
        reload(tmp_path / "new", {"model": state}, {"model": nn.BatchNorm1d(3)})


def test_lazy_modules_and_their_optimizer_take_the_saved_shapes(tmp_path):
    agree_with_torch(
        tmp_path, lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    )


class Widening(nn.Linear):
    """Takes the saved weight's shape, or with `pads` brings that to its own."""

    pads = False

    def _load_from_state_dict(self, state, prefix, *rest):
        saved = state[prefix + "weight"]
        if self.pads:
            state[prefix + "weight"] = nn.functional.pad(saved, (0, 0, 0, len(self.weight) - len(saved)))
        else:
            self.weight.data = torch.empty_like(saved)
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_parameter_may_be_resized_by_its_module(tmp_path):
    agree_with_torch(tmp_path, lambda: Widening(6, 5, bias=False), lambda: Widening(6, 2, bias=False))


def test_optimizer_state_for_a_weight_that_was_padded_is_a_mismatch(tmp_path):
    saved, live = start(lambda: Widening(6, 2, False), 0, steps=1), start(lambda: Widening(6, 5, False), 1)
    live["model"].pads = True
    with pytest.raises(engines.StateMismatch, match=r"\(2, 6\) in the checkpoint, but the parameter is"):
        reload(tmp_path, saved, live)
    assert reload(tmp_path, saved, {"model": live["model"]}).mismatched == []
    assert_same(live["model"].weight[:2], saved["model"].weight)


def test_a_hook_that_keeps_the_live_value_finds_it_untouched(tmp_path):
    saved, live = nn.Linear(2, 2), nn.Linear(2, 2)
    live.register_load_state_dict_pre_hook(lambda m, state, *_: state.update(bias=m.bias))
    before = live.bias.clone()
    reload(tmp_path, {"model": saved}, {"model": live})
    assert_same([live.weight, live.bias], [saved.weight, before])


def test_a_post_hook_may_excuse_keys(tmp_path):
    def excuse(module, keys):
        keys.missing_keys.remove("0.new")
        keys.unexpected_keys.remove("0.old")

    saved, live = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    saved[0].register_buffer("old", torch.ones(1)), live[0].register_buffer("new", torch.ones(1))
    live[0].register_load_state_dict_post_hook(excuse)
    reload(tmp_path, {"model": saved}, {"model": live})
    assert_same(live[0].weight, saved[0].weight)


def test_an_override_decides_for_itself_what_fits(tmp_path):
    class Lenient(nn.Linear):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict=False)

    saved, live = nn.Linear(2, 2, bias=False), Lenient(2, 2)
    reload(tmp_path, {"model": saved}, {"model": live})
    assert_same(live.weight, saved.weight)


def test_what_the_code_leaves_unresolved_is_reported(tmp_path):
    saved = nn.Sequential(odd.Outdated(3))
    saved[0].fc.bias, saved[0].spare = None, nn.Parameter(torch.ones(1))
    saved, live = {"model": saved}, {"model": nn.Sequential(odd.Upgrading(2))}
    before = copy.deepcopy(live["model"].state_dict())
    with pytest.raises(engines.StateMismatch) as caught:
        reload(tmp_path, saved, live)
    assert "Nothing was changed" not in str(caught.value)
    for found in (caught.value, reload(tmp_path, saved, live, strict=False)):
        assert (found.missing, found.unexpected) == (["model/0.proj.bias"], ["model/0.spare"])
        assert found.mismatched == ["model/0.proj.weight: shape (2, 2) here, but (3, 3) in the checkpoint"]
    assert_same(live["model"].state_dict(), before)


def test_a_plain_part_that_does_not_fit_is_found_before_any_code_runs(tmp_path):
    live = nn.Sequential(odd.Split(2), nn.Linear(2, 2))
    before = copy.deepcopy(live.state_dict())
    with pytest.raises(engines.StateMismatch, match="Nothing was changed"):
        reload(tmp_path, {"model": nn.Sequential(odd.Split(2), nn.Linear(2, 3))}, {"model": live})
    assert_same(live.state_dict(), before)


def test_a_tie_that_was_stored_once_may_reach_into_own_code(tmp_path):
    def make():
        model = nn.Sequential(odd.Versioned(2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    for dropped in ("0.weight", "1.weight"):
        state, live = make().state_dict(), make()
        expected = state.pop(dropped)
        assert not reload(tmp_path, {"model": state}, {"model": live}).missing
        assert_same(live[0].weight, expected)


def test_copies_that_nothing_joins_are_refused_at_the_save_and_views_are_not(tmp_path):
    def make(interleaved):
        layer = odd.Split(2, interleaved)
        layer._load_state_dict_pre_hooks = OrderedDict()
        return layer

    with pytest.raises(engines.SaveFailed, match="has gate but not the parameter both"):
        engines.save({"model": make(True)}, tmp_path / "c")
    saved, live = make(False), make(False)
    reload(tmp_path, {"model": saved}, {"model": live})
    assert_same(live.both, saved.both)


def test_frozen_weights_under_own_code_can_be_left_out(tmp_path):
    saved, live = (start(around(odd.Renamed), 0)["model"] for _ in range(2))
    for model in (saved, live):
        model[1].requires_grad_(False)
    nn.init.ones_(saved[0].weight)
    with engines.Checkpointer(tmp_path, trainable_only=True) as ckpt:
        ckpt.save(1, {"model": saved}).wait()
        with engines.open_checkpoint(tmp_path / "step-00000001") as opened:
            assert list(opened.omitted) == ["model/1.w"]
        ckpt.load({"model": live})
    assert_same(live.state_dict(), saved.state_dict())


def test_only_the_keys_of_own_code_are_read_into_new_memory(tmp_path, monkeypatch):
    def make():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), odd.Cached(2), odd.Split(2))

    fetched, fetch = [], LoadContext._fetch_leaf
    monkeypatch.setattr(LoadContext, "_fetch_leaf", lambda self, x: fetched.append(x.name) or fetch(self, x))
    reload(tmp_path, {"model": make()}, {"model": make()})
    assert fetched == ["model/3.gate", "model/3.up"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_layer_inside_own_code(tmp_path):
    def make():
        (outer := odd.Upgrading(6)).proj = torch.jit.script(nn.Linear(6, 6))
        return outer

    agree_with_torch(tmp_path, make)


def _wrapped(directory):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    def make(inner):
        return nn.Sequential(inner(6), odd.Split(6), odd.Versioned(6), odd.Crossed(6))

    def sharded(model):
        return fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))

    wrappers = [nn.parallel.DistributedDataParallel, torch.compile, checkpoint_wrapper, sharded]
    torch.manual_seed(0)
    saved = make(odd.Outdated)
    with engines.Checkpointer(directory, writer="fast") as ckpt:
        for wrap in wrappers:
            ckpt.save(1, {"model": saved})
            live, again = make(odd.Upgrading), make(odd.Upgrading)
            ckpt.load({"model": (wrapped := wrap(live))})
            ckpt.save(2, {"model": wrapped})
            ckpt.load({"model": again})
            assert_same(list(again.parameters()), list(saved.parameters()))


def test_own_code_under_wrappers_and_fsdp2(tmp_path):
    run_ranks(_wrapped, 2, tmp_path)
