import pytest
import torch
import torch.distributed as dist

import engines
from engines.staging.devices import HostBuffer
from engines.testing.ranks import run_ranks
from tests.engines.support import ASYNC, ENGINES
from tests.gpu.support import keep_busy


@pytest.mark.parametrize("writer", ENGINES)
def test_saves_and_loads_are_ordered_with_the_callers_stream(tmp_path, writer):
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        engines.Checkpointer(tmp_path, writer=writer) as checkpointer,
    ):
        state = {
            "flat": torch.zeros(5_000_001, device="cuda"),
            "turned": torch.zeros(300, 700, device="cuda").T,
        }
        keep_busy()
        for tensor in state.values():
            tensor += 1
        checkpointer.save(1, state)
        keep_busy()
        for tensor in state.values():
            tensor += 1
        checkpointer.load(state)
        assert all(tensor.eq(1).all() for tensor in state.values())


@pytest.mark.parametrize("writer", ASYNC)
def test_a_lazy_save_is_copied_before_the_next_step(tmp_path, writer):
    model = torch.nn.Linear(2048, 2048, device="cuda")
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}
    with engines.Checkpointer(tmp_path, writer=writer, snapshot="lazy") as checkpointer:
        expected = {}
        for step in range(3):
            model(torch.randn(8, 2048, device="cuda")).sum().backward()
            state["optimizer"].step()
            expected[checkpointer.save(step, state).path] = model.weight.detach().clone()
    assert all(
        torch.equal(engines.load(path)["model"]["weight"], weight.cpu()) for path, weight in expected.items()
    )


def test_a_host_buffer_is_pinned_until_it_is_closed():
    buffer = HostBuffer(4 << 20)
    tensor = torch.frombuffer(buffer.view, dtype=torch.uint8)
    buffer.pin(torch.device("cuda", 0))
    assert tensor.is_pinned()
    buffer.close()
    assert not tensor.is_pinned()


def nccl_job(directory):
    state = {"weight": torch.arange(3_000_000, device="cuda"), "rng": engines.RngState()}
    torch.cuda.manual_seed(dist.get_rank())
    with engines.Checkpointer(directory, writer="decoupled", share_reads="always") as checkpointer:
        checkpointer.save(1, state)
        draw = torch.rand(1, device="cuda")
        state["weight"].zero_()
        checkpointer.load(state)
    return torch.equal(state["weight"].cpu(), torch.arange(3_000_000)) and torch.equal(
        draw, torch.rand(1, device="cuda")
    )


def test_ranks_under_nccl(tmp_path):
    assert all(run_ranks(nccl_job, min(torch.cuda.device_count(), 2), tmp_path, backend="nccl"))
