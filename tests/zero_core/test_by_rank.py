"""Under ZeRO too, what differs by rank comes back to each rank, and what does not brings no warning."""

import pytest
import torch
from torch import nn

import engines
from engines.testing import run_ranks
from tests.engines.saving.test_by_rank import exchanges, requires, warned
from tests.engines.support import Holder, assert_same
from zero_core import ZeroPlugin


def job(zero, seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Linear(9, 2))
    model, optimizer = zero.configure(net, torch.optim.AdamW(net.parameters(), lr=0.01))

    def step(number):
        batch = torch.randn(5, 4, generator=torch.Generator().manual_seed(10 * number + zero.rank))
        optimizer.backward(model(batch).float().square().mean())
        optimizer.step()
        optimizer.zero_grad()
        return {key: value.clone() for key, value in model.full_state_dict().items()}

    return net, optimizer, step


def drift(directory, stage, precision):
    options = {
        "stage": stage,
        "precision": precision,
        "checkpoint": {"directory": directory, "writer": "pinned"},
    }
    with ZeroPlugin(**options) as zero:
        net, optimizer, step = job(zero, 0)
        with warned() as told:
            step(1)
            assert requires(zero.save(1)) == ()
            for number in (2, 3):
                step(number)
                with exchanges() as seen:
                    zero.save(number, {"loader": Holder({"at": number + zero.rank})})
        assert (told, len(seen)) == ([], 1)
        optimizer.param_groups[0]["lr"] *= 1 + zero.rank
        if stage < 3:
            net[0].weight.data += zero.rank
        with pytest.warns(engines.CheckpointWarning, match="0/lr" + ", model/0.weight: not" * (stage < 3)):
            zero.save(4, {"loader": Holder({"at": 4 + zero.rank})})
        expected = step(5)
    with ZeroPlugin(**options) as zero:
        _, optimizer, step = job(zero, 1)
        zero.resume({"loader": (loader := Holder({}))})
        assert (loader.state, optimizer.param_groups[0]["lr"]) == (
            {"at": 4 + zero.rank},
            0.01 * (1 + zero.rank),
        )
        assert_same(step(5), expected)


def each_stage(directory):
    for stage, precision in [(0, "fp32"), (0, "bf16"), (1, "fp32"), (2, "bf16"), (3, "bf16")]:
        drift(directory / f"{stage}{precision}", stage, precision)


def test_drifted_weights_and_rates_and_a_loader_resume_exactly_at_each_stage(tmp_path):
    run_ranks(each_stage, 2, tmp_path)
