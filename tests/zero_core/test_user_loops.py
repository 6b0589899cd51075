"""Loops as people write them, each run under ZeRO and unwrapped."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import engines
from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    Block,
    Stack,
    assert_close,
    batch,
    build,
    case,
    mse,
    plugin,
    sgd,
    wrap,
    zero_steps,
)
from zero_core import ZeroError, ZeroWarning


def agree(loop, stages, make_model=Stack):
    """`loop(model, optimizer, backward)` must leave the same weights, and return the same, both ways."""
    world, reference = dist.get_world_size(), build(make_model)

    def every_rank(step, loss=mse, **options):
        for rank in range(world):
            (loss(reference, step, rank) / world).backward(**options)

    def under_zero(stage):
        net = build(make_model)
        model, optimizer = plugin(stage=stage).configure(net, sgd(net))

        def this_rank(step, loss=mse, **options):
            optimizer.backward(loss(model, step, dist.get_rank()), **options)

        torch.testing.assert_close(loop(model, optimizer, this_rank), expected)
        assert_close(model, reference)

    expected = loop(reference, sgd(reference), every_rank)
    for stage in stages:
        with case(loop, stage):
            under_zero(stage)


def steps(model, optimizer, backward):
    for step in range(2):
        backward(step)
        optimizer.step()
        optimizer.zero_grad()


def _roll_back(model, optimizer, backward):
    steps(model, optimizer, backward)
    best = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    steps(model, optimizer, backward)
    model.load_state_dict(best[0])
    optimizer.load_state_dict(best[1])
    steps(model, optimizer, backward)


def _perturbed(model, step, rank):
    x, y = batch(step, rank)
    (grad,) = torch.autograd.grad((model(x.requires_grad_()) - y).pow(2).mean(), x)
    return (model(x + 0.1 * grad.sign()) - y).pow(2).mean()


def _adversarial(model, optimizer, backward):
    steps(model, optimizer, lambda step: backward(step, _perturbed))


def _interrupted(model, step, rank):
    loss = mse(model, step, rank) + mse(model, step, rank, 1)
    model.state_dict()
    with torch.no_grad():
        model(torch.ones(1, 7))
    return loss


def _evaluating_before_backward(model, optimizer, backward):
    steps(model, optimizer, lambda step: backward(step, _interrupted))


def _loops():
    for loop in (_roll_back, _adversarial, _evaluating_before_backward):
        agree(loop, [0, 2, 3])
    model, _ = plugin().configure(nn.Linear(2, 2))
    with pytest.raises(ZeroError, match="precision"):
        model.half()


def test_loops_agree_with_unwrapped_pytorch():
    run_ranks(_loops, 2)


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        self.bias.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def _edits_while_gathered(model, optimizer, backward):
    earlier = list(model.parameters())
    for params in (model.parameters, lambda: earlier):
        model(torch.ones(1, 7))
        for param in params():
            param.data.mul_(0.5)
        steps(model, optimizer, backward)


def _edits_and_reads(model, optimizer, backward):
    torch.manual_seed(1)
    nn.init.normal_(model.first.weight, std=0.1)
    nn.init.xavier_uniform_(model.head.weight)
    model.head.weight.data[3] = 0
    model.first.weight.data[:, 1].zero_()
    steps(model, optimizer, backward)
    with torch.no_grad():
        weight = model.head.weight
        return weight.norm().item(), float(weight.abs().max()), weight.sum(0).tolist(), weight[4, 2].item()


def _edits():
    agree(steps, [2, 3], lambda: nn.Sequential(Constrained(7, 9), nn.Tanh(), Constrained(9, 5)))
    agree(_edits_while_gathered, [3])
    agree(_edits_and_reads, [3])
    _, model, optimizer = wrap(Stack, stage=3)
    with pytest.raises(ZeroError, match=r"head\.weight.*weight\.data\[index\] = value"):
        model.head.weight.data[1].zero_()
    model.module.head = nn.Linear(7, 5)
    with pytest.raises(ZeroError, match=r"head\.weight was put into the model after configure"):
        zero_steps(model, optimizer, [0])


def test_edits_of_weights_are_kept():
    run_ranks(_edits, 2)


class Policy(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0)


def _likelihood(model, step, rank):
    x, y = batch(step, rank)
    return -model(x).log_prob(y).mean()


class Boxed(Block):
    def forward(self, box):
        return SimpleNamespace(x=super().forward(box.x))


def _boxed(model, step, rank):
    return model(SimpleNamespace(x=batch(step, rank)[0])).x.pow(2).mean()


def _inner_features(model, step, rank):
    features = []
    with model.blocks[1].up.register_forward_hook(lambda *args: features.append(args[2])):
        model(batch(step, rank)[0])
    return features[0].pow(2).mean()


def _masked():
    model = Stack()
    model.head.weight.register_hook(torch.zeros_like)
    return model


def _hooked(model, optimizer, backward):
    with model.blocks[0].up.weight.register_hook(lambda grad: 3 * grad):
        steps(model, optimizer, backward)
    steps(model, optimizer, backward)


def _side_doors():
    for loss, make_model in (
        (_likelihood, lambda: Policy(7, 5)),
        (_boxed, lambda: nn.Sequential(Boxed(), Boxed())),
        (_inner_features, Stack),
    ):
        agree(lambda m, o, backward, loss=loss: steps(m, o, lambda n: backward(n, loss)), [3], make_model)
    agree(_hooked, [2, 3], _masked)
    _, model, optimizer = wrap(stage=3)
    with pytest.raises(ZeroError, match="inputs="):
        optimizer.backward(mse(model, 0), inputs=list(model.parameters()))


def test_gradients_that_take_a_side_door():
    run_ranks(_side_doors, 2)


def _inference_mode(folder):
    options = {"stage": 3, "precision": "bf16"}
    zero, model, optimizer = wrap(**options, checkpoint={"directory": folder, "writer": "pinned"})
    with zero:
        with torch.inference_mode():
            mse(model, 0)
            zero.save(0)
        zero_steps(model, optimizer, [0])
        zero.save(1)
    _, twin, twin_optimizer = wrap(**options)
    zero_steps(twin, twin_optimizer, [0])
    torch.testing.assert_close(model.full_state_dict(), twin.full_state_dict(), atol=0, rtol=0)


def test_training_follows_inference_mode(tmp_path):
    run_ranks(_inference_mode, 2, tmp_path)


def _clipped_overflow():
    _, model, optimizer = wrap(stage=2, precision="fp16")
    optimizer.backward(model(torch.ones(2, 7))[:, 0].float().sum() * 0.6)
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    assert optimizer.step_was_skipped


def test_clipping_by_value_hides_no_overflow():
    run_ranks(_clipped_overflow, 2)


def _left_out(folder):
    zero, _, optimizer = wrap(checkpoint={"directory": folder})
    with zero:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        with pytest.warns(ZeroWarning, match="scheduler that is not being saved"):
            zero.save(1)
        with warnings.catch_warnings(action="error"):
            zero.save(2, {"decay": scheduler})
            zero.resume({"decay": scheduler})
        with pytest.warns(ZeroWarning, match=r"prepare_dataloader\(\) comes after resume"):
            zero.prepare_dataloader(range(4))
        with pytest.warns(ZeroWarning, match=r"configure\(\) comes after resume"):
            zero.configure(net := build(), sgd(net))


def test_what_a_resume_would_miss_brings_a_warning(tmp_path):
    run_ranks(_left_out, 1, tmp_path)


def _two_more_batches(folder):
    with plugin(stage=2, checkpoint={"directory": folder}) as zero:
        loader = zero.prepare_dataloader(range(48), global_batch_size=8, shuffle=True)
        zero.configure(net := build(), sgd(net))
        extra = {"cursor": engines.PerRank(-1)}
        if zero.checkpointer.steps():
            with pytest.warns(UserWarning, match="cursor is PerRank state"):
                start = zero.resume(extra)
            assert extra["cursor"].value == -1
        else:
            start = 0
        batches = iter(loader)
        samples = next(batches).tolist() + next(batches).tolist()
        handle = zero.save(start + 2, {"cursor": engines.PerRank(zero.rank)})
    return samples, handle.path


def test_the_loader_and_cursors_across_world_sizes(tmp_path):
    samples = []
    for world in (4, 2, 4):
        results = run_ranks(_two_more_batches, world, tmp_path)
        samples += [sample for own, _ in results for sample in own]
        assert list(engines.load(results[0][1])["cursor"]) == list(range(world))
    assert sorted(samples) == list(range(48))
