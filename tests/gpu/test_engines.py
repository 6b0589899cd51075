"""Every engine saves and loads plain PyTorch state on the device, in order with the caller's stream."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import engines
from engines.staging.devices import HostBuffer
from tests.gpu.support import (
    BACKGROUND,
    INSTALLED,
    case,
    keep_busy,
    own_stream,
    run_on_gpus,
    up_to,
    writer,
)
from tests.zero_core.reference import assert_equal


def awkward_state():
    """Larger than a block, of several layouts and dtypes, and partly on the host."""
    numbers = torch.arange(2_500_001, device="cuda")
    return {
        "flat": numbers.float(),
        "turned": numbers[:210_000].view(300, 700).float().T,
        "gaps": numbers.int()[1:2001:2],
        "bf16": numbers[:101].bfloat16(),
        "fp16": numbers[:103].half(),
        "scalar": numbers[7].double(),
        "empty": numbers[:0].clone(),
        "host": torch.arange(5.0),
    }


def save_and_load(folder, name, **keys):
    state = awkward_state()
    expected = {key: tensor.cpu() + 1 for key, tensor in state.items()}
    with own_stream(), engines.Checkpointer(folder / "run", writer=writer(name, folder), **keys) as ckpt:
        keep_busy()
        for tensor in state.values():
            tensor += 1
        ckpt.save(1, state)
        keep_busy()
        for tensor in state.values():
            tensor += 1
        ckpt.load(state)
        assert_equal({key: tensor.cpu() for key, tensor in state.items()}, expected)
    assert_equal(engines.load(folder / "run/step-00000001"), expected)


@pytest.mark.parametrize("name", INSTALLED)
def test_saves_and_loads_are_ordered_with_the_callers_stream(tmp_path, name):
    save_and_load(tmp_path, name)


@pytest.mark.simulation
@pytest.mark.parametrize("name", INSTALLED)
def test_memory_that_cannot_be_pinned_still_gives_the_right_values(tmp_path, name, monkeypatch):
    monkeypatch.setenv("SIMCUDA_NO_PINNING", "1")
    save_and_load(tmp_path, name)


@pytest.mark.parametrize("incremental", [False, True], ids=["whole", "incremental"])
@pytest.mark.parametrize("name", BACKGROUND)
def test_a_lazy_save_is_copied_before_the_next_step(tmp_path, name, incremental):
    keys = {"writer": writer(name, tmp_path), "snapshot": "lazy", "incremental": incremental}
    with own_stream(), engines.Checkpointer(tmp_path / "run", **keys) as checkpointer:
        model = nn.Linear(1024, 1024, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in range(3):
            keep_busy()
            model(torch.randn(8, 1024, device="cuda")).sum().backward()
            optimizer.step()
            if step < 2:
                expected = model.weight.detach().clone(), optimizer.state[model.weight]["exp_avg"].clone()
                checkpointer.save(step, {"model": model, "optimizer": optimizer})
        checkpointer.load({"model": model, "optimizer": optimizer})
        assert_equal((model.weight, optimizer.state[model.weight]["exp_avg"]), expected)


@pytest.mark.gpu(devices=2)
@pytest.mark.parametrize("name", INSTALLED)
def test_a_state_may_span_devices_and_load_onto_others(tmp_path, name):
    state = {f"on {index}": torch.arange(300_000.0, device=f"cuda:{index}") + index for index in (0, 1)}
    swapped = {f"on {index}": torch.zeros(300_000, device=f"cuda:{1 - index}") for index in (0, 1)}
    with engines.Checkpointer(tmp_path / "run", writer=writer(name, tmp_path)) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.load(swapped)
    torch.testing.assert_close(swapped, state, atol=0, rtol=0, check_device=False)
    assert torch.cuda.current_device() == 0


def test_a_host_buffer_is_pinned_until_it_is_closed():
    buffer = HostBuffer(4 << 20)
    tensor = torch.frombuffer(buffer.view, dtype=torch.uint8)
    buffer.pin(torch.device("cuda", 0))
    assert tensor.is_pinned()
    buffer.close()
    assert not tensor.is_pinned()


def _ddp_state(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 300), nn.Dropout(), nn.Linear(300, 300)).cuda()
    return {
        "model": nn.parallel.DistributedDataParallel(model),
        "optimizer": torch.optim.AdamW(model.parameters(), fused=True),
        "scaler": torch.amp.GradScaler(init_scale=4.0, growth_interval=3),
        "rng": engines.RngState(),
    }


def _ddp_steps(state, count):
    for _ in range(count):
        with torch.autocast("cuda", torch.float16):
            loss = state["model"](torch.randn(4, 7, device="cuda")).square().mean()
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["optimizer"].zero_grad()
    values = state["model"].state_dict(), state["optimizer"].state_dict()["state"]
    return copy.deepcopy(values), state["scaler"].get_scale()


def _ddp(folder):
    for number, name in enumerate(INSTALLED):
        keys = {"writer": writer(name, folder), "share_reads": ["always", "never"][number % 2]}
        keys |= {"snapshot": "lazy"} if name in BACKGROUND else {}
        with case(name), own_stream(), engines.Checkpointer(folder / name, **keys) as checkpointer:
            state = _ddp_state(dist.get_rank())
            _ddp_steps(state, 2)
            checkpointer.save(2, state)
            uninterrupted = _ddp_steps(state, 2)
            state = _ddp_state(9)
            assert checkpointer.resume(state) == 2
            assert_equal(_ddp_steps(state, 2), uninterrupted)
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def test_ddp_resumes_exactly_and_each_rank_keeps_to_its_own_gpu(tmp_path):
    assert run_on_gpus(_ddp, up_to(2), tmp_path) == [[rank] for rank in range(up_to(2))]
