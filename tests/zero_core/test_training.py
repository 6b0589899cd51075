"""Training at every stage agrees with unwrapped PyTorch."""

import copy
import gc
import math
import weakref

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
    batch,
    build,
    case,
    compare,
    mlp,
    mse,
    plain,
    plugin,
    reference_backward,
    reference_steps,
    sgd,
    wrap,
    zero_steps,
)
from zero_core import ZeroError


def _ten_steps():
    for stage in STAGES:
        compare(mlp, steps=10, stage=stage)
        compare(Stack, sgd, steps=4, stage=stage, max_norm=0.5)
        compare(Stack, stage=stage, reduce_bucket_size="1MiB", overlap_communication=False)
        compare(Stack, stage=stage, cpu_offload=True, max_norm=0.5, overlap_allgather=True)
    compare(Stack, stage=3, reshard_after_forward=False)
    compare(Stack, stage=3, wrap=["Block", "blocks.*.up"])


@pytest.mark.parametrize("world", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_steps_agree(world):
    run_ranks(_ten_steps, world)


def _replicas():
    for stage in STAGES:
        compare(Stack, sgd, stage=stage, extra_dp_size=2, max_norm=0.5)
        compare(Stack, sgd, stage=stage, extra_dp_size=4)
        compare(Stack, sgd, stage=stage, extra_dp_size=2, fp8_communication=True, tolerance=0.03)
    sizes = [wrap(stage=3, extra_dp_size=replicas)[1].memory()["weights"] for replicas in (1, 2)]
    assert sizes[0] < sizes[1]
    with pytest.raises(ZeroError, match=r"extra_dp_size is 3.*world size of 4.*1, 2, 4"):
        plugin(extra_dp_size=3)


@pytest.mark.slow
def test_replica_groups():
    run_ranks(_replicas, 4)


def _accumulation():
    for stage in STAGES:
        for no_sync in (False, True):
            compare(Stack, stage=stage, micros=lambda step: (1, 3, 2)[step], no_sync=no_sync, max_norm=0.3)
        for norm_type in (1.0, 3.5, math.inf):
            compare(mlp, sgd, stage=stage, max_norm=0.05, norm_type=norm_type)
        with case("no backward outside no_sync", stage):
            zero, model, optimizer = wrap(Stack, stage=stage)
            reference, reference_optimizer = plain(Stack)
            with zero.no_sync():
                mse(model, 9).backward()
            optimizer.zero_grad()
            with zero.no_sync():
                mse(model, 0).backward()
            optimizer.step()
            reference_steps(reference, reference_optimizer, [0])
            assert_close(model, reference)


def test_accumulation_and_clipping():
    run_ranks(_accumulation, 2)


def _zero_in_place(model):
    for param in model.parameters():
        param.grad.data.zero_()


def _set_to_none(model):
    for param in model.parameters():
        param.grad = None


def _scale(model):
    for param in model.parameters():
        param.grad *= 0.25
        param.grad.data.div_(torch.tensor(3.0))


def _habits():
    clearings = [
        lambda model: model.zero_grad(),
        lambda model: getattr(model, "module", model).zero_grad(),
        lambda model: getattr(model, "module", model).zero_grad(set_to_none=False),
        _zero_in_place,
        _set_to_none,
    ]
    edits = [_scale, lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01)]
    for stage in STAGES:
        for number, habit in enumerate(clearings + edits):
            with case(stage, number):
                _, model, optimizer = wrap(Stack, sgd, stage=stage)
                reference, reference_optimizer = plain(Stack, sgd)
                for step in range(3):
                    loss = mse(model, step)
                    if habit in clearings and step:
                        # Between forward and backward, where stage 3 has some weights gathered.
                        habit(model), habit(reference)
                    loss.backward()
                    reference_backward(reference, step)
                    if habit in edits:
                        habit(model), habit(reference)
                    optimizer.step(), reference_optimizer.step()
                assert_close(model, reference)
        with case("torch's clipping", stage):
            _, model, optimizer = wrap(Stack, sgd, stage=stage)
            reference, reference_optimizer = plain(Stack, sgd)
            mse(model, 0).backward()
            reference_backward(reference, 0)
            assert_close_gradients(model, reference)
            if stage == 0:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            else:
                with pytest.raises(ZeroError, match=r"(gain|first).*optimizer\.clip_grad_norm_"):
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                with pytest.raises(ZeroError, match=r"head\.bias"):
                    model.head.bias.grad.add_(torch.ones(5))
                norm = optimizer.clip_grad_norm_(0.1)
            torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
            optimizer.step(), reference_optimizer.step()
            assert_close(model, reference)
    for stage in (0, 1, 2):
        with case("a gradient that the user keeps is not overwritten", stage):
            _, model, optimizer = wrap(stage=0)
            kept = []
            for step in range(3):
                mse(model, step).backward()
                kept.append((model.module[0].bias.grad, model.module[0].bias.grad.clone()))
                optimizer.zero_grad()
            assert all(torch.equal(*pair) for pair in kept)
        with case("gradients assigned by hand", stage):
            _, model, optimizer = wrap(mlp, sgd, stage=stage)
            reference, reference_optimizer = plain(mlp, sgd)
            for step in range(2):
                params = list(model.parameters())
                for param, grad in zip(params, torch.autograd.grad(mse(model, step), params), strict=True):
                    param.grad = grad
                optimizer.step()
            reference_steps(reference, reference_optimizer, range(2))
            assert_close(model, reference)


def assert_close_gradients(model, reference):
    expected = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
    torch.testing.assert_close(model.full_grads(), expected)


@pytest.mark.slow
def test_habits_that_touch_grad():
    run_ranks(_habits, 2)


def _batch_norm():
    def make():
        return nn.Sequential(nn.Linear(7, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 5))

    for stage in STAGES:
        _, model, optimizer = wrap(make, stage=stage)
        reference, reference_optimizer = plain(make)
        zero_steps(model, optimizer, range(3))
        for step in range(3):
            (mse(reference, step, 0) / 2).backward()
            first_ranks = copy.deepcopy(dict(reference.named_buffers()))
            (mse(reference, step, 1) / 2).backward()
            reference.load_state_dict(first_ranks, strict=False)
            reference_optimizer.step(), reference_optimizer.zero_grad()
        assert_close(model, reference)
        torch.testing.assert_close(model.module[1].running_var, reference[1].running_var)


def test_buffers_are_the_first_ranks():
    run_ranks(_batch_norm, 2)


def _averages():
    for stage in STAGES:
        with case(stage):
            net = build(Stack)
            average, early = copy.deepcopy(net), list(net.parameters())
            model, optimizer = plugin(stage=stage, overlap_allgather=True).configure(net, adamw(net))
            reference, reference_optimizer = plain(Stack)
            expected = copy.deepcopy(reference)
            for step in range(3):
                zero_steps(model, optimizer, [step])
                reference_steps(reference, reference_optimizer, [step])
                for target, source in (
                    (average, early if step else model.parameters()),
                    (expected, reference.parameters()),
                ):
                    for mean, param in zip(target.parameters(), source, strict=True):
                        mean.data.mul_(0.5).add_(param.data * 0.5)
            torch.testing.assert_close(average.state_dict(), expected.state_dict())
            if stage == 3:
                with pytest.raises(ZeroError, match="full_state_dict"):
                    copy.deepcopy(model)
                continue
            zero_steps(model, optimizer, [3])
            twin = copy.deepcopy(model.module)
            assert_equal(twin.state_dict(), model.full_state_dict())
            assert {type(param) for param in twin.parameters()} == {nn.Parameter}
            assert type(copy.deepcopy(model)) is Stack


def test_moving_averages():
    run_ranks(_averages, 2)


def _two_models():
    for stages in ((0, 0), (2, 2), (3, 3), (1, 3)):
        with case(stages):
            nets = [build(lambda: nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))), build(mlp)]
            references = copy.deepcopy(nets)
            pairs = [plugin(stage=s).configure(net, sgd(net)) for s, net in zip(stages, nets, strict=True)]
            teacher, nothing = plugin(stage=stages[0]).configure(build(mlp, 5).requires_grad_(False))
            assert nothing is None

            def loss(first, second, teacher, step, rank):
                x = batch(step, rank)[0]
                return (second(first(x)) - teacher(x)).pow(2).mean()

            reference_optimizers = [sgd(reference) for reference in references]
            for step in range(3):
                loss(pairs[0][0], pairs[1][0], teacher, step, dist.get_rank()).backward()
                for rank in range(2):
                    (loss(*references, build(mlp, 5), step, rank) / 2).backward()
                for optimizer in (pairs[0][1], pairs[1][1], *reference_optimizers):
                    optimizer.step(), optimizer.zero_grad()
            for (model, _), reference in zip(pairs, references, strict=True):
                assert_close(model, reference)


def test_two_models_and_one_without_an_optimizer():
    run_ranks(_two_models, 2)


def _freezing():
    def make():
        model = Stack()
        model.blocks[0].requires_grad_(False)
        model.head.requires_grad_(False)
        return model

    def make_optimizer(model):
        return adamw(nn.ModuleList([model.first, model.blocks]))

    for stage in STAGES:
        for precision, tolerance in (("fp32", 1e-5), ("bf16", 0.02)):
            with case(stage, precision):
                _, model, optimizer = wrap(make, make_optimizer, stage=stage, precision=precision)
                reference, reference_optimizer = plain(make, make_optimizer)
                for step in range(4):
                    for net, each in ((model.module, optimizer), (reference, reference_optimizer)):
                        if step == 1:
                            net.blocks[0].requires_grad_(True), net.blocks[2].requires_grad_(False)
                        if step == 2:
                            each.add_param_group(
                                {"params": net.head.requires_grad_(True).parameters(), "lr": 0.05}
                            )
                    zero_steps(model, optimizer, [step])
                    reference_steps(reference, reference_optimizer, [step])
                assert_close(model, reference, tolerance)
                with pytest.raises(ZeroError, match="not in the model"):
                    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
                assert len(optimizer.param_groups) == 2


def test_freezing_unfreezing_and_new_groups():
    run_ranks(_freezing, 2)


def _compiled():
    for stage in STAGES:
        for where in ("inside", "outside"):
            with case(stage, where):
                torch.compiler.reset()
                net = build(mlp)
                net = torch.compile(net, backend="aot_eager") if where == "inside" else net
                model, optimizer = plugin(stage=stage, overlap_allgather=True).configure(net, adamw(net))
                run = torch.compile(model, backend="aot_eager") if where == "outside" else model
                zero_steps(run, optimizer, range(3))
                reference, reference_optimizer = plain()
                reference_steps(reference, reference_optimizer, range(3))
                assert_close(model, reference)


@pytest.mark.slow
def test_torch_compile():
    run_ranks(_compiled, 2)


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        raise MemoryError


def _recovery():
    for stage in STAGES:
        with case(stage):
            zero, model, optimizer = wrap(Stack, stage=stage)
            hook = model.module.first.register_forward_hook(lambda *args: Failing.apply(args[2]))
            with pytest.raises(MemoryError):
                mse(model, 7).backward()
            hook.remove()
            optimizer.zero_grad()
            zero_steps(model, optimizer, range(2))
            reference, reference_optimizer = plain(Stack)
            reference_steps(reference, reference_optimizer, range(2))
            assert_close(model, reference)
            held = weakref.ref(model.module)
            zero.close()
            del zero, model, optimizer, hook
            gc.collect()
            assert stage == 3 or held() is None


def test_training_goes_on_after_a_failed_backward():
    run_ranks(_recovery, 2)
