"""Modules with saving or loading code of their own, under ZeRO."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import engines
from engines.testing.ranks import run_ranks
from tests.engines.state import odd_modules as odd
from tests.zero_core.reference import (
    STAGES,
    assert_close,
    assert_equal,
    batch,
    case,
    plain,
    plugin,
    reference_steps,
    wrap,
    zero_steps,
)
from zero_core import ZeroError
from zero_core.sharding.base import Sharding


def everything():
    return nn.Sequential(*(Residual(make(7)) for make in odd.LAYERS.values()), nn.Linear(7, 5))


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return x + self.layer(x) / 4


def prefixed():
    return odd.Prefixed(nn.Sequential(odd.Split(7), odd.Versioned(7), nn.Linear(7, 5)))


def start(folder, make, seed=0, **options):
    zero, model, optimizer = wrap(
        make, seed=seed, checkpoint={"directory": folder, "writer": "pinned"}, **options
    )
    if make is everything:
        # A cache in it is from before `configure` gave this rank the first one's weights.
        model.load_state_dict(model.full_state_dict())
    return zero, model, optimizer


def _resumes(root, make, stages, precision):
    for stage in stages:
        with case(stage, precision):
            folder, runs = root / str(stage), []
            for seed in (0, 5):
                zero, model, optimizer = start(folder, make, seed, stage=stage, precision=precision)
                with zero:
                    if not zero.resume():
                        zero_steps(model, optimizer, range(2))
                        zero.save(2).wait()
                    saved = model.full_state_dict()
                    zero_steps(model, optimizer, [2, 3])
                    runs.append([saved, model.full_state_dict(), optimizer.state_dict()["state"]])
            assert_equal(*runs)
            assert_equal(engines.load(folder / "step-00000002")["model"], saved)
            trained = [v for k, v in saved.items() if getattr(v, "ndim", 0) == 2 and not k.endswith("base")]
            assert all(not torch.equal(value, value.bfloat16().float()) for value in trained)


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "bf16"])
def test_every_layer_resumes_bit_equal_at_every_stage(tmp_path, precision):
    run_ranks(_resumes, 2, tmp_path, everything, STAGES, precision)


def test_overridden_methods_without_options(tmp_path):
    run_ranks(_resumes, 2, tmp_path, prefixed, (1, 3), "bf16")


def _against_torch(folder):
    reference, reference_optimizer = plain(everything)
    reference_steps(reference, reference_optimizer, [0])
    with engines.Checkpointer(folder, writer="fast") as ckpt:
        ckpt.save(1, {"model": reference, "optimizer": reference_optimizer})
    for stage in (2, 3):
        zero, model, optimizer = start(folder, everything, 3, stage=stage, precision="bf16")
        with zero:
            zero.checkpointer.load({"model": model, "optimizer": optimizer}, 1)
            assert_close(model, reference, 0)
            assert_equal(optimizer.state_dict()["state"], reference_optimizer.state_dict()["state"])
            zero.save(stage)
        _, model, _ = wrap(everything, seed=4, stage=stage, precision="bf16")
        model.load_state_dict(reference.state_dict())
        assert_close(model, reference, 0)
        model.load_state_dict(model.full_state_dict())
        assert_close(model, reference, 0)
        with torch.no_grad():
            x = batch(0)[0]
            torch.testing.assert_close(model.eval()(x).float(), reference.eval()(x), atol=0.1, rtol=0.1)
    return reference.state_dict()


def _resharded(folder, expected):
    for stage in (1, 3):
        zero, model, _ = start(folder, everything, 7, stage=stage, precision="bf16")
        with zero:
            assert zero.resume() == 3
            torch.testing.assert_close(model.full_state_dict(), expected, atol=0, rtol=0, check_dtype=False)


def test_masters_survive_on_their_way_from_torch_to_other_world_sizes_and_back(tmp_path):
    expected = run_ranks(_against_torch, 2, tmp_path)[0]
    run_ranks(_resharded, 3, tmp_path, expected)
    model = everything()
    model.load_state_dict(engines.load(tmp_path / "step-00000003")["model"])
    assert_equal(model.state_dict(), expected)


class Keeping(nn.Linear):
    """Puts a new parameter in the place of its own, and keeps a saved tensor as it was given."""

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight, self.start = nn.Parameter(state[prefix + "weight"]), state[prefix + "bias"]
        self.bias.data.copy_(self.start)


def _upgrades(root):
    def old():
        return nn.Sequential(odd.Outdated(7), nn.Linear(7, 7), nn.Linear(7, 5))

    def new():
        return nn.Sequential(odd.Upgrading(7), odd.Versioned(7), Keeping(7, 5))

    for stage in (2, 3):
        zero, model, optimizer = start(root / str(stage), old, stage=stage, precision="bf16")
        with zero:
            zero_steps(model, optimizer, [0])
            zero.save(1)
            (reference := new()).load_state_dict(model.full_state_dict())
            moments = optimizer.state_dict()["state"]
        zero, model, optimizer = start(root / str(stage), new, 1, stage=stage, precision="bf16")
        with zero:
            zero.resume()
            assert_close(model, reference, 0)
            assert_equal(optimizer.state_dict()["state"], moments)
            assert type(model.module[2].start) is torch.Tensor
            assert_equal(model.module[2].start, reference[2].bias.detach())
            zero_steps(model, optimizer, [1])


def _gathers_only_what_is_changed(root):
    gathered, whole = [], Sharding.whole
    Sharding.whole = lambda self, slot, *rest: gathered.append(slot.name) or whole(self, slot, *rest)

    def make():
        return nn.Sequential(odd.Renamed(7), odd.Versioned(7), odd.Split(7), nn.Linear(7, 5))

    zero, *_ = start(root / "count", make, stage=3, precision="bf16")
    with zero:
        zero.save(1)
        zero.resume()
    Sharding.whole = whole
    assert gathered == ["2.both"]


def _refusals(root):
    def unjoined():
        layer = odd.Split(7)
        layer._load_state_dict_pre_hooks = OrderedDict()
        return layer

    zero, *_ = start(root / "unjoined", unjoined, stage=2)
    with pytest.raises(engines.SaveFailed, match="has gate but not the parameter both"), zero:
        zero.save(1)
    zero, model, _ = start(root / "shapes", lambda: odd.Split(7), stage=3)
    with zero:
        torch.manual_seed(0)
        zero.checkpointer.save(1, {"model": odd.Split(4)})
        with pytest.raises(engines.StateMismatch, match=r"both: shape \(14, 7\) here, but \(8, 4\)"):
            zero.checkpointer.load({"model": model})
    _, model, _ = wrap(lambda: odd.Replacing(7), stage=1)
    with pytest.raises(ZeroError, match="final shape before configure"):
        model.load_state_dict(odd.Replacing(4).state_dict())


def _writes_while_saving(root):
    def make():
        layer = nn.Linear(7, 5)
        layer.register_state_dict_pre_hook(lambda m, *_: m.weight.data.clamp_(-0.1, 0.1))
        return layer

    for stage in (1, 3):
        zero, model, _ = start(root / f"writes{stage}", make, stage=stage, precision="bf16")
        with zero, torch.no_grad():
            (handle := zero.save(1)).wait()
            saved = engines.load(handle.path)["model"]
            assert saved["weight"].max() == torch.tensor(0.1)
            assert_equal(
                model(torch.eye(7)),
                nn.functional.linear(torch.eye(7).bfloat16(), *(v.bfloat16() for v in saved.values())),
            )


def _takes_its_own_local_state_dict():
    def make():
        return nn.Sequential(odd.Split(7), odd.Versioned(7))

    (_, model, _), (_, other, _) = (wrap(make, seed=seed, stage=3) for seed in (0, 5))
    other.load_state_dict(model.state_dict())
    assert_equal(other.full_state_dict(), model.full_state_dict())


def _observers(root):
    from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

    def make():
        fake = FakeQuantize(
            MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine, ch_axis=1
        )
        return nn.Sequential(nn.Linear(7, 7), fake, nn.Linear(7, 5))

    _resumes(root / "observers", make, [3], "bf16")


def _others(root):
    _takes_its_own_local_state_dict()
    _observers(root)
    for check in (_upgrades, _gathers_only_what_is_changed, _refusals, _writes_while_saving):
        check(root)


def test_upgrades_counts_and_refusals(tmp_path):
    run_ranks(_others, 2, tmp_path)


class Transposed(nn.Linear):
    """Is stored as (inputs, outputs)."""

    _version = 3

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "kernel"] = destination.pop(prefix + "weight").T.contiguous()

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 3
        state[prefix + "weight"] = state.pop(prefix + "kernel").T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def _hybrid(root):
    def make():
        return nn.Sequential(Transposed(7, 8), Transposed(8, 5))

    ways = [
        ({"tp_size": 2}, {"tp_plan": {"0": "colwise", "1": "rowwise"}}),
        ({"pp_size": 2}, {"pipeline": ["1"]}),
    ]
    for number, (sizes, plan) in enumerate(ways):
        with case(sizes):
            for seed in (0, 1):
                net, optimizer = plain(make, seed=seed)
                folder = root / str(number)
                with plugin(stage=1, precision="bf16", checkpoint={"directory": folder}, **sizes) as zero:
                    model, _ = zero.configure(net, optimizer, **plan)
                    if not zero.resume():
                        zero.save(1)
                    assert_close(model, plain(make)[0], 0)
            (net := make()).load_state_dict(engines.load(folder / "step-00000001")["model"])
            assert_equal(net.state_dict(), plain(make)[0].state_dict())


def test_under_tensor_and_pipeline_parallelism(tmp_path):
    run_ranks(_hybrid, 2, tmp_path)
