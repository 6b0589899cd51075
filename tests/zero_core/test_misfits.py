"""With strict=False, what does not fit is left alone, under ZeRO exactly as without it."""

import pytest
import torch
from torch import nn

import engines
from engines.testing import run_ranks
from zero_core import ZeroPlugin


class Traced(torch.optim.Optimizer):
    zero_sharding = "elementwise"

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                trace = self.state[param].setdefault("trace", torch.zeros_like(param))
                param.sub_(trace.mul_(0.9).add_(param.grad), alpha=group["lr"])


def adamw(params):
    return torch.optim.AdamW(params, lr=1e-4)


# The saved optimizer, the live one, and the live head's width.
CASES = [
    (lambda params: torch.optim.SGD(params, lr=0.5, momentum=0.9), adamw, 3),
    (lambda params: torch.optim.SGD(params, lr=0.5), adamw, 3),
    (Traced, Traced, 5),
    (adamw, adamw, 5),
]


def net(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, width))


def step(model, optimizer):
    model(torch.ones(2, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _compare(home, stage):
    for index, (saved, live, width) in enumerate(CASES):
        with engines.Checkpointer(home / str(index)) as ckpt:
            step(model := net(3), optimizer := saved(model.parameters()))
            ckpt.save(1, {"model": model, "optimizer": optimizer})
            step(plain := net(width), plain_optimizer := live(plain.parameters()))
            expected = ckpt.load({"optimizer": plain_optimizer, "model": plain}, strict=False)
            step(plain, plain_optimizer)
        with ZeroPlugin(stage=stage, checkpoint={"directory": home / str(index)}) as zero:
            model, optimizer = zero.configure(model := net(width), live(model.parameters()))
            step(model, optimizer)
            result = zero.checkpointer.load({"optimizer": optimizer, "model": model}, strict=False)
            step(model, optimizer)
            assert result.mismatched == expected.mismatched != []
            assert optimizer.param_groups[0]["lr"] == plain_optimizer.defaults["lr"]
            torch.testing.assert_close(model.full_state_dict(), dict(plain.state_dict()))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_misfit_optimizer_or_head_is_left_as_plain_pytorch_leaves_it(tmp_path, stage):
    run_ranks(_compare, 2, tmp_path, stage)
