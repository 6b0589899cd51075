"""Objects that plain PyTorch saves and loads, and that ask more than a model with AdamW does."""

import copy
import types

import pytest
import torch
from torch import nn

import engines
from engines.state import rng
from engines.testing.ranks import run_ranks


def trained(outputs=3, kind=torch.optim.AdamW, steps=1):
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, outputs))
    optimizer = kind(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def reload(directory, saved, live, **options):
    with engines.Checkpointer(directory) as ckpt:
        ckpt.save(1, saved)
        return ckpt.load(live, **options)


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_new_head_keeps_its_own_optimizer_state(tmp_path, steps, kind):
    saved, live = trained(3, kind), trained(7, kind, steps)
    before = copy.deepcopy(live["optimizer"].state_dict()["state"])
    assert reload(tmp_path, saved, live, strict=False).mismatched
    body = {k: v for k, v in saved["optimizer"].state_dict()["state"].items() if k < 2}
    assert_same(live["optimizer"].state_dict()["state"], before | body)


def test_a_parameter_that_the_checkpoint_lacks_keeps_its_optimizer_state(tmp_path):
    saved, live = trained(), trained(steps=2)
    saved["optimizer"] = torch.optim.AdamW(saved["model"][0].parameters())
    before = copy.deepcopy(live["optimizer"].state_dict()["state"])
    assert reload(tmp_path, saved, live, strict=False).missing
    assert_same(live["optimizer"].state_dict()["state"], {2: before[2], 3: before[3]})


@pytest.mark.parametrize("difference", ["kind", "count"])
def test_an_optimizer_that_does_not_fit_is_left_alone(tmp_path, difference):
    optimizer = trained(steps=2)["optimizer"]
    before = copy.deepcopy(optimizer.state_dict())
    other = (
        trained(kind=torch.optim.RMSprop)["optimizer"]
        if difference == "kind"
        else torch.optim.AdamW(nn.Linear(2, 2).parameters())
    )
    assert reload(tmp_path, {"optimizer": other}, {"optimizer": optimizer}, strict=False).mismatched
    assert_same(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


def test_objects_in_a_namespace_are_loaded_in_place(tmp_path):
    saved, live = trained(), trained(steps=0)
    run = types.SimpleNamespace(**live, epoch=0)
    state = {"run": run}
    reload(tmp_path, {"run": types.SimpleNamespace(**saved, epoch=3)}, state)
    assert state["run"] is run and run.model is live["model"] and run.epoch == 3
    assert_same(live["model"].state_dict(), saved["model"].state_dict())
    assert_same(live["optimizer"].state_dict()["state"], saved["optimizer"].state_dict()["state"])


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def test_a_module_whose_methods_take_no_options(tmp_path):
    saved, live = Average(), Average()
    reload(tmp_path, {"ema": saved}, {"ema": live})
    assert_same(live.state_dict(), saved.state_dict())


class Seen(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.seen = torch.arange(count)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_extra_state_may_change_its_shape(tmp_path):
    live = nn.Sequential(Seen(0))
    reload(tmp_path, {"model": nn.Sequential(Seen(5))}, {"model": live})
    assert_same(live[0].seen, torch.arange(5))


def test_quantization_observers_take_the_saved_shapes(tmp_path):
    observers = pytest.importorskip("torch.ao.quantization.observer")
    saved, live = (nn.Sequential(observers.PerChannelMinMaxObserver()) for _ in range(2))
    saved(torch.randn(3, 4))
    reload(tmp_path, {"model": saved}, {"model": live})
    assert_same(live.state_dict(), saved.state_dict())


def test_a_negated_view_is_no_tie(tmp_path):
    values = torch.randn(3, dtype=torch.complex64)
    engines.save([values.imag, values.conj().imag], tmp_path / "c")
    assert_same(engines.load(tmp_path / "c"), [values.imag, -values.imag])


def test_a_generator_of_an_absent_device_is_not_damage(tmp_path, monkeypatch):
    engines.save(torch.Generator(), tmp_path / "c")

    def absent(device):
        raise RuntimeError("no driver")

    monkeypatch.setattr(torch, "Generator", absent)
    with pytest.raises(engines.CheckpointError, match="no driver") as caught:
        engines.load(tmp_path / "c")
    assert not isinstance(caught.value, engines.CorruptCheckpoint)


def test_an_accelerator_that_is_not_started_yet_gets_its_generator_back(tmp_path, monkeypatch):
    calls = []
    device = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        init=lambda: calls.append("init"),
        get_rng_state=lambda: torch.arange(4, dtype=torch.uint8),
        set_rng_state=lambda state: calls.append(state.tolist()),
    )
    accelerator = types.SimpleNamespace(current_accelerator=lambda: "cuda")
    fake = vars(torch) | {"accelerator": accelerator, "get_device_module": lambda _: device}
    monkeypatch.setattr(rng, "torch", types.SimpleNamespace(**fake))
    with engines.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"rng": engines.RngState()})
        device.is_initialized = lambda: False
        ckpt.load({"rng": engines.RngState()})
    assert calls == ["init", [0, 1, 2, 3]]


@pytest.mark.parametrize("start", [0, 4])
def test_a_tensor_whose_memory_was_freed_is_refused(tmp_path, start):
    freed = torch.ones(4096)[start:]
    freed.untyped_storage().resize_(0)
    with engines.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(engines.SaveFailed, match=r"w cannot be saved.*no memory"):
            ckpt.save(1, {"w": freed})
        ckpt.save(1, {"w": torch.ones(4096 - start)})
        with pytest.raises(engines.StateMismatch, match=r"w: .*no memory"):
            ckpt.load({"w": freed})


def wrapped_shards(directory):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.two_tensor import TwoTensor

    mesh = init_device_mesh("cpu", (1,))
    saved, live, wrapped = (
        {"w": DTensor.from_local(local, mesh, [Shard(0)])}
        for local in (
            AsyncCollectiveTensor(torch.arange(4.0)),
            AsyncCollectiveTensor(torch.zeros(4)),
            TwoTensor(torch.ones(4), torch.ones(4)),
        )
    )
    with engines.Checkpointer(directory) as ckpt:
        ckpt.save(1, saved)
        ckpt.load(live)
        assert live["w"].to_local().tolist() == [0, 1, 2, 3]
        with pytest.raises(engines.StateMismatch, match="shards of TwoTensor here, but a plain"):
            ckpt.load(wrapped)


def test_dtensors_whose_shards_are_wrapper_subclasses(tmp_path):
    run_ranks(wrapped_shards, 1, tmp_path)
