"""The simulation notices what it should, and only that."""

import copy
import re
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.gpu.counts import counting
from tests.gpu.races import watching
from tests.gpu.support import run_on_gpus

pytestmark = pytest.mark.simulation


def read_on_another_stream(wait):
    x, side = torch.ones(6, device="cuda"), torch.cuda.Stream()
    if wait:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x * 2
    side.synchronize()


def free_while_another_stream_reads(wait):
    x, side = torch.ones(6, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x * 2
    if wait:
        x.record_stream(side)
    del x
    torch.ones(6, device="cuda")


def reuse_a_pinned_source(wait):
    host = torch.ones(6, pin_memory=True)
    host.to("cuda", non_blocking=True)
    if wait:
        torch.cuda.current_stream().synchronize()
    host.zero_()


@pytest.mark.parametrize(
    ("program", "report"),
    [
        (read_on_another_stream, "aten::mul.* reads .* wrote on stream 0, with no wait between"),
        (free_while_another_stream_reads, "memory that was freed after aten::mul"),
        (reuse_a_pinned_source, "pinned memory changed before the host had waited"),
    ],
)
def test_a_missing_wait_is_reported(program, report):
    program(wait=True)
    torch.cuda.synchronize()
    with watching() as races:
        program(wait=False)
        torch.cuda.synchronize()
    assert re.search(report, races[0])
    assert "test_simulation.py" in races[0]


def test_an_asynchronous_copy_arrives_only_when_waited_for():
    host = torch.zeros(6, pin_memory=True)
    host.copy_(torch.ones(6, device="cuda"), non_blocking=True)
    assert host.sum() == 0
    torch.cuda.current_stream().synchronize()
    assert host.sum() == 6


def test_devices_may_not_be_mixed():
    x = torch.ones(6, device="cuda")
    for other in (torch.ones(6), torch.ones(6, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other


def test_a_device_address_cannot_be_read():
    program = "import ctypes, torch; x = torch.ones(4, device='cuda'); ctypes.string_at(x.data_ptr(), 4)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGSEGV


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_gives_the_cpus_values(kind):
    weights = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.to(device).parameters(), **kind)
        for _ in range(2):
            model(torch.randn(4, 6).to(device)).sum().backward()
            optimizer.step()
        weights.append(model.cpu().state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_may_turn_fp16_into_fp32(function):
    results = []
    for device in ("cpu", "cuda"):
        x = torch.arange(6.0, dtype=torch.float16, device=device).requires_grad_()
        y = function(x, 0, dtype=torch.float32)
        results.append((y.cpu(), torch.autograd.grad(y[2], x)[0].cpu()))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_device_tensor_can_be_copied_and_saved(tmp_path):
    x = torch.arange(6.0, device="cuda")
    torch.save(x, tmp_path / "x.pt")
    torch.testing.assert_close([copy.deepcopy(x), torch.load(tmp_path / "x.pt")], [x, x], atol=0, rtol=0)


def test_the_generator_of_a_device_can_be_restored():
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    assert not torch.equal(first, torch.rand(3, device="cuda"))
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.rand(3, device="cuda"))


def test_counts():
    xs, host = [torch.ones(256, device="cuda") for _ in range(3)], torch.empty(3, 256, pin_memory=True)
    version = xs[0]._version
    with counting() as counts:
        torch._foreach_mul_(xs, 2)
        for row, x in zip(host, xs, strict=True):
            row.copy_(x, non_blocking=True)
        xs[0].cpu()
        xs[0].clone()
        xs.append(torch.empty(100, device="cuda"))
    assert xs[0]._version > version
    assert (counts.kernels, counts.host_waits) == (1, 1)
    assert (counts.pinned_copies, counts.pageable_copies, counts.blocking_copies) == (3, 1, 1)
    assert (counts.peak_copies_in_flight, counts.bytes_to_host, counts.bytes_to_device) == (3, 4096, 0)
    assert (counts.kept_device_bytes, counts.peak_device_bytes) == (400, 1024)


def test_a_full_device_refuses_to_allocate():
    import simcuda

    total = torch.cuda.mem_get_info()[1]
    simcuda.set_capacity(torch.cuda.memory_allocated() + 1000)
    try:
        torch.empty(250, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(251, device="cuda")
    finally:
        simcuda.set_capacity(total)


def _collectives():
    x, host_group = torch.full((4,), dist.get_rank() + 1.0, device="cuda"), dist.new_group(backend="gloo")
    with counting() as counts:
        dist.all_reduce(x)
        dist.all_reduce(torch.ones(1), group=host_group)
        dist.all_reduce(torch.ones(1), group=host_group, async_op=True).wait()
    assert x.tolist() == [3] * 4
    assert counts.collectives == ["all_reduce"]
    assert (len(counts.host_collectives), counts.blocking_host_collectives) == (2, 1)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    work = dist.all_reduce(x, async_op=True)
    if dist.get_rank() == 1:
        x * 2
    work.wait()


def test_collectives_are_counted_and_a_race_on_any_rank_is_reported():
    with watching() as races:
        run_on_gpus(_collectives, 2)
    assert len(races) == 1
    assert "what nccl all_reduce wrote" in races[0]
