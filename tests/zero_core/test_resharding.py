"""Training goes on at another world size, with any optimizer, as if it had never stopped."""

import warnings

import pytest
import torch
from torch import nn

import engines
from engines import CheckpointWarning
from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    STAGES,
    Stack,
    adamw,
    assert_close,
    case,
    mlp,
    plain,
    reference_steps,
    wrap,
    zero_steps,
)
from tests.zero_core.test_optimizers import Counting, eight_bit, muon_and_adamw, named, wide


class Tiny(nn.Module):
    """Most ranks own nothing of it."""

    def __init__(self):
        super().__init__()
        self.six, self.one, self.scalar = (nn.Parameter(torch.randn(shape)) for shape in ((6,), (1,), ()))

    def forward(self, x):
        return (x[:, :6] * self.six)[:, :5] * self.one + self.scalar


def tied():
    model = Stack()
    model.blocks[2].up.weight = model.blocks[1].up.weight
    return model


def counting(model):
    return Counting(model.parameters())


TRAVELLERS = [
    *((mlp, adamw, stage) for stage in STAGES),
    *((Tiny, adamw, stage) for stage in (1, 3)),
    *((tied, adamw, stage) for stage in (2, 3)),
    *(
        (mlp, make, stage)
        for stage in (2, 3)
        for make in (named("NAdam"), named("SGD", momentum=0.9), named("Adagrad"), counting)
    ),
    (mlp, named("Adafactor"), 2),
    (mlp, muon_and_adamw, 1),
]


def _depart(root, travellers):
    for number, (make, make_optimizer, stage) in enumerate(travellers()):
        zero, model, optimizer = wrap(
            make, make_optimizer, stage=stage, checkpoint={"directory": root / str(number)}
        )
        with zero:
            zero_steps(model, optimizer, range(3))
            zero.save(3)


def _arrive(root, travellers):
    warnings.simplefilter("ignore", CheckpointWarning)
    for number, (make, make_optimizer, stage) in enumerate(travellers()):
        with case(number, make, stage):
            zero, model, optimizer = wrap(
                make, make_optimizer, seed=5, stage=stage, checkpoint={"directory": root / str(number)}
            )
            with zero:
                assert zero.resume() == 3
            zero_steps(model, optimizer, range(3, 6))
            reference, reference_optimizer = plain(make, make_optimizer)
            reference_steps(reference, reference_optimizer, range(6))
            assert_close(model, reference, 1e-3 if make_optimizer in (muon_and_adamw, eight_bit) else 5e-5)
            if make_optimizer is counting:
                state = optimizer.state_dict()
                assert state["param_groups"][0]["calls"] == 6
                assert [repr(state["state"][0][key]) for key in ("step", "nothing", "label")] == [
                    "6",
                    "None",
                    "'toy'",
                ]


def _travellers():
    return TRAVELLERS


@pytest.mark.slow
def test_training_goes_on_at_another_size(tmp_path):
    run_ranks(_depart, 4, tmp_path, _travellers)
    run_ranks(_arrive, 3, tmp_path, _travellers)
    for number in (6, 7):
        with engines.open_checkpoint(tmp_path / str(number) / "step-00000003") as checkpoint:
            weights = checkpoint.tree()["model"]
            assert weights["blocks.2.up.weight"].name == weights["blocks.1.up.weight"].name


def _quantized_travellers():
    return [(wide, eight_bit, 2)]


def test_eight_bit_state_travels(tmp_path):
    pytest.importorskip("bitsandbytes")
    run_ranks(_depart, 2, tmp_path, _quantized_travellers)
    run_ranks(_arrive, 1, tmp_path, _quantized_travellers)
