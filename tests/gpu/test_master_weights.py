"""Edits of half-precision weights on a GPU: what steps and saves make of them, and at what cost."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

import engines
from engines.staging.snapshot import Snapshot
from tests.gpu.counts import counting
from tests.gpu.support import keep_busy, many_tensors, run_on_gpus
from tests.zero_core.reference import Stack, assert_equal, build, case, sgd, wrap
from tests.zero_core.test_deferred import _install_gate
from zero_core import ZeroPlugin
from zero_core.sharding import edits

EDITED = ("first.weight", "gain", "blocks.1.up.bias")


def _step(model, optimizer, width=7):
    optimizer.backward(model(torch.ones(2, width, device="cuda")).mean())
    optimizer.step()
    optimizer.zero_grad()


def _fill(model, value):
    keep_busy()
    for name in EDITED:
        model.module.get_parameter(name).data.fill_(value)


def _filled(state, value):
    return state | {name: torch.full_like(state[name], value) for name in EDITED}


def _saves(root, gate):
    cases = [
        *product((1, 3), (False, True), ("eager", "auto", "lazy")),
        (0, False, "auto"),
        (2, True, "auto"),
    ]
    for stage, offload, snapshot in cases:
        checkpoint = {
            "directory": root / f"{stage}{offload}{snapshot}",
            "writer": "pinned",
            "snapshot": snapshot,
        }
        zero, model, optimizer = wrap(
            Stack, sgd, stage=stage, precision="bf16", cpu_offload=offload, checkpoint=checkpoint
        )
        with zero, case(stage, offload, snapshot):
            _step(model, optimizer)
            masters = model.full_state_dict()
            weights = [param.detach().clone() for param in model.parameters()]
            for number, value in enumerate((None, 5.0, 6.0, None)):
                if value:
                    _fill(model, value)
                gate.clear()
                handle = zero.save(number)
                if snapshot != "lazy":
                    _fill(model, -7.0)
                gate.set()
                handle.wait()
                assert_equal(
                    engines.load(handle.path)["model"], _filled(masters, value) if value else masters
                )
                # Putting the weights back must bring back every bit of the masters.
                for param, weight in zip(model.parameters(), weights, strict=True):
                    param.data.copy_(weight)
            _step(model, optimizer)
            assert zero.resume() == 3
            assert_equal(model.full_state_dict(), masters)


def _steps():
    for stage, offload in product((1, 2, 3), (False, True)):
        with case(stage, offload):
            _, model, optimizer = wrap(Stack, sgd, stage=stage, precision="bf16", cpu_offload=offload)
            optimizer.param_groups[0]["lr"] = 0.0
            _fill(model, 5.0)
            _step(model, optimizer)
            assert_equal(model.full_state_dict(), _filled(dict(build(Stack).state_dict()), 5.0))


def _values(root):
    # Then some parameters of `Stack` are cut into several blocks, and others share one.
    edits._BLOCK = 80
    with torch.cuda.stream(torch.cuda.Stream()):
        _steps()
        _saves(root, _install_gate())


def test_edits_count_up_to_the_call_and_no_further(tmp_path):
    run_on_gpus(_values, 2, tmp_path)


def _costs(root, stage):
    kernels = {}
    for precision, offload in (("fp32", False), ("bf16", False), ("bf16", True)):
        net, checkpoint = (
            many_tensors(),
            {"directory": root / f"{precision}{offload}", "writer": "pinned"},
        )
        options = {"stage": stage, "precision": precision, "cpu_offload": offload}
        with ZeroPlugin(checkpoint=checkpoint, **options) as zero, case(options):
            model, optimizer = zero.configure(net, torch.optim.AdamW(net.parameters(), fused=True))
            _step(model, optimizer, 32)
            optimizer.backward(model(torch.ones(2, 32, device="cuda")).mean())
            with counting() as step:
                optimizer.step()
            kernels[precision, offload] = step.kernels
            assert offload or step.host_waits == 0
            if precision == "bf16":
                _check_saves_and_loads(zero, model)
    assert kernels["bf16", False] <= kernels["fp32", False] + 8


def _check_saves_and_loads(zero, model):
    # Two waits, for the masters and the samples. A plan takes two more, and the second save's edits one.
    for number in (1, 2):
        with counting() as counts:
            seen = _waits_at_first_read(partial(zero.save, number))
        assert seen <= 5 - number, counts
        assert counts.kept_device_bytes <= 0
        for param in model.parameters():
            param.data.add_(1)
    assert model.memory()["host_copies"] > 0
    with counting() as load:
        zero.resume()
    assert load.blocking_copies == 0
    assert load.host_waits < 20


def _waits_at_first_read(save):
    """The host's waits in `save`, up to the moment at which a file of masters may be read."""
    import simcuda

    def waits():
        return sum(count for key, count in simcuda.counts().items() if key.startswith("wait "))

    def admit(self, file, count, original=Snapshot._admit):
        original(self, file, count)
        if file.deferred:
            seen.append(waits())

    seen, before = [], waits()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Snapshot, "_admit", admit)
        save().wait()
    return seen[0] - before


@pytest.mark.simulation
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_no_wait_or_kernel_is_spent_on_each_parameter(tmp_path, stage):
    run_on_gpus(_costs, 2, tmp_path, stage)


def _peak(root):
    # The first is too large to be compared whole, and the rest are joined.
    sizes = [24_000_000, *[2_000_000] * 3]
    net = nn.ParameterList(torch.ones(size) for size in sizes)
    with ZeroPlugin(precision="bf16", checkpoint={"directory": root, "writer": "pinned"}) as zero:
        model, _ = zero.configure(net, sgd(net))
        for number, copied in enumerate((0, 4 * sum(sizes), 0)):
            for param in model.parameters():
                param.data.fill_(2 if copied else 1)
            with counting() as counts:
                zero.save(number).wait()
            assert counts.peak_device_bytes <= 64_000_000
            assert counts.kept_device_bytes == 0
            assert model.memory()["host_copies"] == copied


@pytest.mark.simulation
def test_a_save_takes_at_most_64_megabytes_of_the_device(tmp_path):
    run_on_gpus(_peak, 1, tmp_path)
