"""`cpu_offload`: the values that a step gives, and the copies that it takes."""

from itertools import product

import pytest
import torch
from torch import nn

from tests.gpu.counts import counting
from tests.gpu.support import keep_busy, many_tensors, run_on_gpus
from tests.zero_core.reference import (
    Stack,
    assert_close,
    batch,
    case,
    compare,
    plain,
    reference_backward,
    sgd,
    wrap,
    zero_steps,
)
from zero_core import ZeroPlugin
from zero_core.sharding import offload


def mse(model, step, rank=None, micro=0):
    x, y = batch(step, rank, micro)
    output = model(x).float()
    return (output - y.to(output.device, non_blocking=True)).pow(2).mean()


def _stages():
    return (0, 1, 2, 3) if torch.distributed.get_world_size() > 1 else (2,)


def _against_plain_pytorch():
    # Small enough for these models to be copied in blocks, and for backward to be held back.
    offload._BLOCK, offload._BATCH_BYTES = 32, 512
    for stage in _stages():
        compare(Stack, loss=mse, stage=stage, cpu_offload=True, max_norm=0.5, micros=lambda step: 1 + step)


def _against_the_device():
    def overflowing(model, step, rank, micro):
        return mse(model, step, rank, micro) * (torch.inf if (step, rank, micro) == (1, 0, 0) else 1)

    for stage, (precision, loss) in product(_stages()[-2:], (("bf16", mse), ("fp16", overflowing))):
        with case(stage, precision):
            models = []
            for offloaded in (False, True):
                options = {"precision": precision, "initial_scale": 64, "cpu_offload": offloaded}
                _, model, optimizer = wrap(Stack, sgd, stage=stage, max_norm=0.5, **options)
                zero_steps(model, optimizer, range(2), loss, lambda step: 2)
                assert optimizer.step_was_skipped == (precision == "fp16")
                keep_busy()
                model.module.head.bias.data.fill_(3)
                zero_steps(model, optimizer, [2], loss)
                models.append(model.full_state_dict())
            assert models[1]["head.bias"].min() > 2.5
            torch.testing.assert_close(*models, atol=5e-4, rtol=0)


class Optimistic(torch.optim.Optimizer):
    """Keeps the last gradient without copying it."""

    zero_sharding = "elementwise"

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            param.sub_(param.grad - 0.5 * state.get("last", 0), alpha=0.1)
            state["last"] = param.grad


def _loops_that_touch_gradients():
    for stage in _stages()[-2:]:
        with case(stage):
            compare(make_optimizer=Optimistic, loss=mse, stage=stage, cpu_offload=True)
            pairs = wrap(make_optimizer=sgd, stage=stage, cpu_offload=True)[1:], plain(make_optimizer=sgd)
            for model, optimizer in pairs:
                wrapped = model is pairs[0][0]
                late = next(model.parameters()).requires_grad_(False)
                for step in range(3):
                    late.requires_grad_(step > 0)
                    for discard in (True, False):
                        keep_busy()
                        mse(model, step).backward() if wrapped else reference_backward(model, step, mse)
                        if discard:
                            optimizer.zero_grad(set_to_none=step == 1)
                    for param in filter(lambda param: param.grad is not None, model.parameters()):
                        param.grad.mul_(0.5)
                    optimizer.step()
            assert_close(pairs[0][0], pairs[1][0])


def _closures():
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=3)

    _, model, optimizer = wrap(make_optimizer=lbfgs, stage=0, cpu_offload=True)
    reference, reference_optimizer = plain(make_optimizer=lbfgs)

    def evaluate(net):
        net.zero_grad()
        keep_busy()
        # Every rank takes rank 0's rows.
        (loss := mse(net, 0, 0)).backward()
        return loss.detach()

    optimizer.step(lambda: evaluate(model))
    reference_optimizer.step(lambda: evaluate(reference))
    assert_close(model, reference, 1e-4)


def _values():
    with torch.cuda.stream(torch.cuda.Stream()):
        _closures()
        _against_the_device()
        _loops_that_touch_gradients()
        _against_plain_pytorch()


@pytest.mark.parametrize("ranks", [1, 2])
def test_offloaded_steps_give_the_right_values(ranks):
    run_on_gpus(_values, ranks)


def _copies():
    alone = torch.distributed.get_world_size() == 1
    for stage, precision in [(2, "bf16")] if alone else [(1, "fp16"), (2, "fp32"), (3, "bf16")]:
        net = many_tensors()
        zero = ZeroPlugin(
            stage=stage,
            precision=precision,
            cpu_offload=True,
            max_norm=0.1,
            **{"initial_scale": 2} if precision == "fp16" else {},
        )
        model, optimizer = zero.configure(net, torch.optim.AdamW(net.parameters(), fused=True))
        x = torch.randn(4, 32, device="cuda")
        optimizer.backward(model(x).mean())
        optimizer.step()
        optimizer.zero_grad()
        with counting() as first:
            optimizer.backward(model(x).mean())
        with counting() as second:
            optimizer.backward(model(x).mean())
        with counting() as step:
            optimizer.step()
        with case(stage, first, second, step):
            assert not optimizer.step_was_skipped
            assert first.bytes_to_host == model.memory()["master_weights"]
            assert (first.host_waits, second.host_waits) == (0, 1)
            assert first.blocking_copies == second.blocking_copies == 0
            # The norm goes to the device to be summed over the ranks, and comes back to clip.
            assert step.blocking_copies == 2
            assert step.host_waits <= 6
            assert first.pinnings == second.pinnings == step.pinnings == 0


@pytest.mark.simulation
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_offloaded_step_blocks_for_no_parameter_and_pins_nothing(ranks):
    run_on_gpus(_copies, ranks)


def _backlog():
    offload._BATCH_BYTES = 64 * 64 * 4
    net = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(20)))
    model, _ = ZeroPlugin(cpu_offload=True).configure(net, sgd(net))
    with counting() as counts:
        model(torch.ones(64)).sum().backward()
    return counts.peak_copies_in_flight


@pytest.mark.simulation
def test_backward_gets_only_so_far_ahead_of_the_copies():
    # The input's own copy may be among them.
    assert run_on_gpus(_backlog, 1)[0] in (3, 4)
