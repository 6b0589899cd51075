"""bf16 and fp16, master weights, loss scaling and float8."""

import copy
import dataclasses
import logging
from collections import UserDict, namedtuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    STAGES,
    Stack,
    adamw,
    assert_close,
    assert_equal,
    build,
    case,
    compare,
    mlp,
    mse,
    plain,
    plugin,
    reference_steps,
    sgd,
    wrap,
    zero_steps,
)
from zero_core import ZeroError, ZeroPlugin, ZeroWarning
from zero_core.precision import cast


def _mixed_precision_reference(dtype, steps, scale):
    """Masters in fp32, forward and backward in `dtype`, gradients halved and summed in `dtype`."""
    master = build(Stack)
    optimizer = adamw(master)
    for step in steps:
        copies = [copy.deepcopy(master).to(dtype) for _ in range(2)]
        for rank, half in enumerate(copies):
            (mse(lambda x, half=half: half(x.to(dtype)), step, rank) * scale).backward()
        for param, first, second in zip(
            master.parameters(), *(half.parameters() for half in copies), strict=True
        ):
            param.grad = (first.grad / 2 + second.grad / 2).float() / scale
        optimizer.step()
        optimizer.zero_grad()
    return master


def _half_precision():
    for stage in STAGES:
        for precision, dtype, scale in (("bf16", torch.bfloat16, 1), ("fp16", torch.float16, 256)):
            with case(stage, precision):
                _, model, optimizer = wrap(Stack, stage=stage, precision=precision, initial_scale=256)
                assert {param.dtype for param in model.parameters()} == {dtype}
                assert_equal(model.full_state_dict(), build(Stack).state_dict())
                zero_steps(model, optimizer, range(3))
                assert_close(model, _mixed_precision_reference(dtype, range(3), scale), 1e-6)
        with case(stage):
            model, optimizer, *_ = compare(
                stage=stage, precision="bf16", master_weights=False, tolerance=0.03
            )
            assert model.memory()["master_weights"] == 0
            assert optimizer.state_dict()["state"][0]["exp_avg"].dtype == torch.bfloat16
            compare(
                Stack,
                sgd,
                stage=stage,
                precision="bf16",
                communication_dtype="fp32",
                cpu_offload=True,
                max_norm=0.5,
                micros=lambda step: 2,
                tolerance=0.02,
            )
            _, model, _ = wrap(stage=stage, precision="bf16", cast_inputs=False)
            with pytest.raises(RuntimeError, match="dtype"):
                mse(model, 0)


def test_half_precision_steps_on_exact_masters():
    run_ranks(_half_precision, 2)


def _narrow_wires():
    for stage in STAGES:
        reference = build(Stack)
        for rank in range(3):
            (mse(reference, 0, rank) / 3).backward()
        for options, error in (
            ({"communication_dtype": "bf16"}, 0.02),
            ({"communication_dtype": "fp16"}, 0.002),
            ({"fp8_communication": True}, 0.1),
        ):
            with case(stage, options):
                _, model, _ = wrap(Stack, stage=stage, **options)
                # Far outside float8's own range, so that only a scaled transfer can pass.
                size = 1e-6 if "fp8_communication" in options else 1
                (mse(model, 0) * size).backward()
                found = torch.cat(
                    [model.full_grads()[name].flatten() for name, _ in reference.named_parameters()]
                )
                exact = torch.cat([param.grad.flatten() for param in reference.parameters()]) * size
                assert error / 100 < (found - exact).norm() / exact.norm() < error
                everyone = [None] * 3
                dist.all_gather_object(everyone, found)
                assert_equal(everyone[0], everyone[2])


@pytest.mark.slow
def test_gradients_on_narrow_wires():
    run_ranks(_narrow_wires, 3)


def overflowing(at):
    def loss(model, step, rank, micro=0):
        return mse(model, step, rank) * (torch.inf if step in at and rank == 1 else 1)

    return loss


def _loss_scale():
    options = {
        "initial_scale": 64,
        "min_scale": 8,
        "max_scale": 256,
        "growth_factor": 4,
        "backoff_factor": 0.25,
        "growth_interval": 2,
        "hysteresis": 2,
    }
    for stage in STAGES:
        with case(stage):
            _, model, optimizer = wrap(
                stage=stage, precision="fp16", max_norm=0.5, fp8_communication=stage == 2, **options
            )
            scales, skipped, bad = [], [], (4, 5, 6, 7)
            for step in range(10):
                before = model.full_state_dict()
                zero_steps(model, optimizer, [step], overflowing(bad))
                scales.append(optimizer.loss_scale), skipped.append(optimizer.step_was_skipped)
                assert torch.equal(before["0.bias"], model.full_state_dict()["0.bias"]) == (step in bad)
            assert scales == [64, 256, 256, 256, 256, 64, 16, 8, 8, 32]
            assert skipped == [step in bad for step in range(10)]
            reference, reference_optimizer = plain()
            reference_steps(reference, reference_optimizer, [0, 1, 2, 3, 8, 9], max_norm=0.5)
            assert_close(model, reference, 0.02 if stage == 2 else 0.005)
            with pytest.raises(ZeroError, match=r"optimizer\.backward\(loss\)"):
                mse(model, 0).backward()
            optimizer.zero_grad()
            optimizer.backward(mse(model, 0))
            with pytest.raises(ZeroError, match="clip_grad_norm_"):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            norm = reference_steps(reference, reference_optimizer, [0])[0]
            assert optimizer.clip_grad_norm_(1.0).item() == pytest.approx(norm, rel=0.05)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    run_ranks(_loss_scale, 2)


def _copy_in_place(model, state):
    for name, param in model.named_parameters():
        param.data.copy_(state[name])


def _rebind(model, state):
    for name, param in model.named_parameters():
        param.data = state[name].to(param.dtype)


def _stale_masters():
    other = build(Stack, 9).state_dict()
    rounded = {key: value.bfloat16().float() for key, value in other.items()}
    ways = [
        (lambda model, state: model.load_state_dict(state), other),
        (lambda model, state: model.module.load_state_dict(state), rounded),
        (_copy_in_place, rounded),
        (_rebind, rounded),
    ]
    for stage in STAGES:
        for number, (load, expected) in enumerate(ways):
            with case(stage, number):
                _, model, optimizer = wrap(Stack, stage=stage, precision="bf16", overlap_allgather=True)
                zero_steps(model, optimizer, [0])
                load(model, other)
                optimizer.param_groups[0]["lr"] = 0.0
                for step in (1, 2):
                    found = model.full_state_dict()
                    # An element whose new value rounds as the old one did keeps its master's other bits.
                    found = (
                        found if expected is other else {k: v.bfloat16().float() for k, v in found.items()}
                    )
                    assert_equal(found, expected)
                    zero_steps(model, optimizer, [step])


def test_edited_weights_win_over_masters():
    run_ranks(_stale_masters, 2)


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(7))
        self.register_buffer("mixer", torch.eye(7), persistent=False)
        self.layers = nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 6), nn.BatchNorm1d(6), nn.Linear(6, 5))

    def forward(self, x):
        return self.layers(x @ self.mixer + self.table)


def _buffers():
    for stage in STAGES:
        _, model, optimizer = wrap(Buffered, sgd, stage=stage, precision="bf16")
        reference, reference_optimizer = plain(Buffered, sgd)
        zero_steps(model, optimizer, range(2))
        reference_steps(reference, reference_optimizer, range(2))
        state = model.full_state_dict()
        assert_equal(model.table, reference.table)
        assert state["layers.2.running_var"].dtype == torch.float32
        for name, param in reference.named_parameters():
            torch.testing.assert_close(state[name], param.data, atol=0.02, rtol=0)


def test_buffers_keep_fp32():
    run_ranks(_buffers, 2)


def test_inputs_are_cast_through_containers():
    @dataclasses.dataclass(frozen=True)
    class Record:
        values: object

    pair = namedtuple("Pair", "first second")
    ids, x = torch.arange(3), torch.ones(2)
    untouched = [ids, "text"]
    given = {"a": [pair(x, ids)], "b": UserDict(c=Record((x,))), "d": untouched}
    result = cast(given, torch.bfloat16)
    assert result["a"][0].first.dtype == result["b"]["c"].values[0].dtype == torch.bfloat16
    assert result["a"][0].second is ids
    assert result["d"] is untouched
    assert given["b"]["c"].values[0] is x


def _float8():
    def make():
        return nn.Sequential(nn.Linear(7, 16), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 5))

    for stage in (2, 3):
        model, _, reference, _ = compare(make, sgd, stage=stage, use_fp8=True, tolerance=0.02)
        assert [type(layer).__name__.removeprefix("FSDP") for layer in model.module][:2] == [
            "Linear",
            "Float8Linear",
        ]
        assert (model.full_state_dict()["1.weight"] - reference[1].weight).abs().max() > 1e-5
    with pytest.warns(ZeroWarning, match="multiples of 16"):
        plugin(use_fp8=True).configure(mlp())


def test_float8_linear_layers():
    pytest.importorskip("torchao")
    run_ranks(_float8, 2)


def _verbose():
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("zero_core").addHandler(handler)
    net = build()
    model, optimizer = ZeroPlugin(precision="fp16", initial_scale=8, verbose=True).configure(net, adamw(net))
    zero_steps(model, optimizer, range(3), overflowing([0]))
    return records


def test_verbose_logs_overflows_and_memory():
    first, second = run_ranks(_verbose, 2)
    assert sum("Overflow at loss scale 8" in line for line in first + second) == 1
    assert "Rank 1 holds at the first step: weights" in second[-1]
    assert "optimizer state" in second[-1]
