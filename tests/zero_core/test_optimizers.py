"""Any optimizer, sharded only as far as is right for it."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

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
    reference_backward,
    reference_steps,
    wrap,
    zero_steps,
)
from zero_core import ZeroError, ZeroWarning

ELEMENTWISE = [
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


def named(name, **options):
    return lambda model: getattr(optim, name)(model.parameters(), **{"lr": 0.01, **options})


def muon_and_adamw(model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    return [
        optim.Muon(matrices, lr=0.01),
        optim.AdamW([p for p in model.parameters() if p.ndim != 2], lr=0.01),
    ]


class Counting(optim.Optimizer):
    """Has state that is no tensor, a counter in its group, and replaces `.data`."""

    zero_sharding = "elementwise"

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "calls": 0})

    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state.update(step=0, nothing=None, label="toy", trace=torch.zeros_like(param))
                state["step"] += 1
                state["trace"].mul_(0.5).add_(param.grad)
                decay = 0.99 if param.ndim > 1 else 1.0
                param.data = param.data * decay - group["lr"] * state["trace"] / (
                    state["step"] + group["calls"]
                )


class Normalised(optim.SGD):
    """Inherits from a known class, but uses a statistic across parameters."""

    def step(self, closure=None):
        grads = [p.grad for group in self.param_groups for p in group["params"]]
        torch._foreach_div_(grads, nn.utils.get_total_norm(grads))
        return super().step(closure)


def test_the_list_of_torch_optimizers_is_whole():
    classes = {
        name
        for name, cls in vars(optim).items()
        if isinstance(cls, type) and issubclass(cls, optim.Optimizer)
    }
    assert classes == {*ELEMENTWISE, "Adafactor", "Muon", "LBFGS", "SparseAdam", "Optimizer"}


def _elementwise():
    makers = [named(name) for name in ELEMENTWISE] + [
        named("Adam", amsgrad=True, foreach=True),
        named("AdamW", fused=True),
        named("Adagrad", initial_accumulator_value=0.3),
        lambda model: Counting(model.parameters()),
    ]
    for stage in (2, 3):
        for make in makers:
            _, optimizer, _, reference_optimizer = compare(
                partial(Stack, depth=2), make, stage=stage, tolerance=1e-4
            )
            found, expected = optimizer.state_dict(), reference_optimizer.state_dict()
            assert found["param_groups"] == expected["param_groups"]
            for state in (*found["state"].values(), *expected["state"].values()):
                assert state.pop("label", "toy") == "toy"
            torch.testing.assert_close(found["state"], expected["state"], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_elementwise_optimizers():
    run_ranks(_elementwise, 3)


def _whole_parameters():
    for stage in (0, 1, 2):
        compare(Stack, named("Adafactor"), stage=stage)
        # Muon works in bf16, which turns a last-bit difference in a gradient into a larger one.
        _, (muon, _), *_ = compare(Stack, muon_and_adamw, stage=stage, max_norm=0.5, tolerance=1e-3)
        counts = [None] * 2
        dist.all_gather_object(counts, len(muon.state))
        assert sum(counts) == (8 if stage else 16)
        assert min(counts) >= 3
    for make in (named("Adafactor"), muon_and_adamw, named("LBFGS")):
        with pytest.raises(ZeroError, match="Use stage 2"):
            wrap(Stack, make, stage=3)
    _, model, (factored, _) = wrap(Stack, lambda m: [named("Adafactor")(m.first), adamw(m.head)], stage=2)
    with pytest.raises(ZeroError, match=r"head\.weight was sharded for another optimizer"):
        factored.add_param_group({"params": [model.head.weight]})


def test_optimizers_that_need_whole_parameters():
    run_ranks(_whole_parameters, 2)


def _unsharded():
    def make(model):
        return Normalised(model.parameters(), lr=0.1, momentum=0.9)

    with pytest.warns(ZeroWarning, match='Normalised is not known.*zero_sharding = "elementwise"'):
        compare(mlp, make, stage=2)
    with pytest.raises(ZeroError, match="zero_sharding"):
        wrap(mlp, make, stage=3)
    warnings.simplefilter("ignore", ZeroWarning)
    lbfgs = named("LBFGS", lr=0.5, max_iter=3, line_search_fn="strong_wolfe")
    for stage, options in ((0, {}), (2, {}), (1, {"cpu_offload": True})):
        with case(stage):
            _, model, optimizer = wrap(mlp, lbfgs, stage=stage, **options)
            reference, reference_optimizer = plain(mlp, lbfgs)
            for step in range(3):

                def closure(model=model, optimizer=optimizer, step=step):
                    optimizer.zero_grad()
                    optimizer.backward(loss := mse(model, step))
                    return loss

                def reference_closure(reference=reference, step=step):
                    reference.zero_grad()
                    reference_backward(reference, step)
                    return (mse(reference, step, 0) + mse(reference, step, 1)).detach() / 2

                torch.testing.assert_close(
                    optimizer.step(closure), reference_optimizer.step(reference_closure), atol=1e-4, rtol=1e-4
                )
            assert_close(model, reference, 1e-4)


def test_other_optimizers_run_unsharded():
    run_ranks(_unsharded, 2)


class Averaging(optim.SGD):
    """Moves the weights outside its step, as schedule-free optimizers do."""

    @torch.no_grad()
    def eval(self):
        for group in self.param_groups:
            torch._foreach_mul_(group["params"], 0.5) if group["params"] else None


def groups(model):
    rest = [*model.first.parameters(), model.gain, *model.head.parameters()]
    return optim.AdamW([{"params": model.blocks.parameters(), "lr": 0.02}, {"params": rest}], lr=0.01)


def _interface():
    for stage in STAGES:
        with case("schedulers and closures", stage):
            net = build(Stack)
            original = groups(net)
            early = optim.lr_scheduler.StepLR(original, 1, 0.5)
            model, optimizer = plugin(stage=stage).configure(net, original, early)
            late = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            reference, reference_optimizer = plain(Stack, groups)
            schedulers = early, late, optim.lr_scheduler.ExponentialLR(reference_optimizer, 0.45)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                for step in range(3):
                    optimizer.step(lambda model=model, step=step: mse(model, step).backward())
                    original.zero_grad()
                    reference_steps(reference, reference_optimizer, [step])
                    for scheduler in schedulers:
                        scheduler.step()
            assert_close(model, reference)
            assert isinstance(optimizer, optim.Optimizer)
            assert optimizer.param_groups[0]["params"][0] is next(model.blocks.parameters())
            for call in (original.step, original.state_dict):
                with pytest.raises(ZeroError, match=r"that configure\(\) returned"):
                    call()
        with case("state dicts", stage):
            _, model, optimizer = wrap(Stack, stage=stage, precision="bf16")
            zero_steps(model, optimizer, range(2))
            stream = io.BytesIO()
            torch.save([model.full_state_dict(), optimizer.state_dict()], stream)
            stream.seek(0)
            weights, moments = torch.load(stream)
            _, twin, twin_optimizer = wrap(Stack, seed=7, stage=stage, precision="bf16")
            twin.load_state_dict(weights), twin_optimizer.load_state_dict(moments)
            reference, reference_optimizer = plain(Stack)
            reference.load_state_dict(weights), reference_optimizer.load_state_dict(moments)
            model.load_state_dict(copy.deepcopy(model.state_dict()))
            zero_steps(model, optimizer, [2]), zero_steps(twin, twin_optimizer, [2])
            assert_equal(twin.full_state_dict(), model.full_state_dict())
            assert model.state_dict().keys() == weights.keys() == dict(model.named_parameters()).keys()
            holder = nn.ModuleDict({"inner": twin})
            holder.load_state_dict(holder.state_dict())
            with pytest.raises(RuntimeError, match="Missing key"):
                model.load_state_dict({})
        with case("an optimizer that has stepped before", stage):
            net, original = plain()
            reference, reference_optimizer = plain()
            reference_steps(net, original, [0]), reference_steps(reference, reference_optimizer, range(3))
            model, optimizer = plugin(stage=stage).configure(net, original)
            zero_steps(model, optimizer, [1, 2])
            assert_close(model, reference)
        with case("methods that move weights", stage):
            _, model, optimizer = wrap(
                mlp, lambda m: Averaging(m.parameters()), stage=stage, precision="bf16"
            )
            optimizer.eval()
            assert_equal(
                model.full_state_dict(), {key: value / 2 for key, value in build().state_dict().items()}
            )
            model(torch.ones(1, 7))


def test_the_optimizer_interface():
    run_ranks(_interface, 2)


def wide():
    return nn.Sequential(nn.Linear(7, 80), nn.Tanh(), nn.Linear(80, 64), nn.Tanh(), nn.Linear(64, 5))


def eight_bit(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(model.parameters(), lr=0.01, eps=1e-4)


def _eight_bit():
    _, optimizer, *_ = compare(wide, eight_bit, stage=2, tolerance=1e-3)
    return [state["state1"].dtype for state in optimizer.state.values()].count(torch.uint8)


def test_bitsandbytes():
    pytest.importorskip("bitsandbytes")
    assert sum(run_ranks(_eight_bit, 2)) == 1
