"""Optimizer state with no dimensions is on the device or the host as plain PyTorch would have it."""

from functools import partial

import torch

from tests.gpu.support import run_on_gpus, up_to
from tests.gpu.test_offload_pipeline import mse
from tests.zero_core.reference import Stack, assert_close, case, plain, plugin, reference_steps, zero_steps

CASES = [
    (partial(torch.optim.Adagrad, initial_accumulator_value=0.1), 1, {"step"}),
    (partial(torch.optim.Adagrad, initial_accumulator_value=0.1), 3, {"step"}),
    (partial(torch.optim.NAdam, eps=1e-4), 2, {"step", "mu_product"}),
    (partial(torch.optim.AdamW, eps=1e-4, fused=True), 2, set()),
]


def _on_host(optimizer):
    """By key, the places that the state is in."""
    return {(key, value.is_cpu) for state in optimizer.state.values() for key, value in state.items()}


def _scalars(root):
    for number, (kind, stage, host_keys) in enumerate(CASES):
        reference, net = (plain(Stack, lambda model, kind=kind: kind(model.parameters())) for _ in range(2))
        for pair in (reference, net):
            reference_steps(*pair, [0], mse)
        with plugin(stage=stage, checkpoint={"directory": root / str(number)}) as zero, case(kind, stage):
            model, optimizer = zero.configure(*net)
            expected = {(key, key in host_keys) for key, _ in _on_host(reference[1])}
            assert _on_host(optimizer) == expected
            zero_steps(model, optimizer, [1], mse)
            zero.save(1).wait()
            zero_steps(model, optimizer, [9], mse)
            zero.resume()
            assert _on_host(optimizer) == expected
            zero_steps(model, optimizer, [2], mse)
            optimizer.load_state_dict(optimizer.state_dict())
            assert _on_host(optimizer) == expected
            zero_steps(model, optimizer, [3], mse)
            reference_steps(*reference, [1, 2, 3], mse)
            assert_close(model, reference[0])
    net, optimizer = plain(Stack, lambda model: torch.optim.Adagrad(model.parameters()))
    _, optimizer = plugin(stage=0, precision="bf16", master_weights=False).configure(net, optimizer)
    assert optimizer.state[net.gain]["sum"].dtype == torch.bfloat16


def test_scalar_state_from_before_configure_and_from_loads(tmp_path):
    run_on_gpus(_scalars, up_to(2), tmp_path)
