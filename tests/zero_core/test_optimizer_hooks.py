"""An optimizer's hooks see whole steps and whole state dicts, whenever they were registered."""

import itertools
import warnings

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    STAGES,
    assert_equal,
    case,
    mse,
    plain,
    plugin,
    reference_steps,
    sgd,
    zero_steps,
)


def follow(optimizer, seen):
    @torch.no_grad()
    def note(hooked, args, kwargs):
        assert hooked is optimizer and args[0] is optimizer
        seen.append([torch.zeros(p.shape) + p for group in hooked.param_groups for p in group["params"]])

    def halve(hooked, *_):
        for param in hooked.param_groups[0]["params"]:
            param.grad.nan_to_num_().mul_(0.5)

    return [
        optimizer.register_step_pre_hook(note),
        optimizer.register_step_pre_hook(halve),
        optimizer.register_step_post_hook(note),
    ]


def _steps():
    expected = []
    reference, optimizer = plain(make_optimizer=sgd)
    follow(optimizer, expected)
    reference_steps(reference, optimizer, range(3))
    for stage, precision, early in itertools.product(STAGES, ("fp32", "bf16"), (True, False)):
        with case(stage, precision, early):
            seen, (model, original) = [], plain(make_optimizer=sgd)
            handles = follow(original, seen) if early else []
            model, optimizer = plugin(stage=stage, precision=precision).configure(model, original)
            handles = handles or follow(original, seen)
            zero_steps(model, optimizer, range(3))
            for handle in handles:
                handle.remove()
            zero_steps(model, optimizer, [3])
            tolerance = 1e-5 if precision == "fp32" else 0.01
            torch.testing.assert_close(seen, expected, atol=tolerance, rtol=tolerance)


def _edit_elements(hooked, *_):
    first, second, *rest = hooked.param_groups[0]["params"]
    first.grad = (first.grad * 3).to(first.dtype)
    second.grad.view(-1)[1::2] = 0
    second.grad.mul_(2)
    for param in rest:
        param.grad.data.add_(param.grad.abs(), alpha=0.5)


def _reading_gradients():
    def log(hooked, *_):
        norms.append(sum(param.grad.norm().item() for param in hooked.param_groups[0]["params"]))

    reference, optimizer = plain(make_optimizer=sgd)
    optimizer.register_step_pre_hook(_edit_elements)
    reference_steps(reference, optimizer, range(3))
    for stage, precision in itertools.product(STAGES, ("fp32", "bf16")):
        with case(stage, precision), warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            norms, (model, original) = [], plain(make_optimizer=sgd)
            original.register_step_pre_hook(_edit_elements)
            if dist.get_rank() == 0:
                original.register_step_pre_hook(log)
            model, optimizer = plugin(stage=stage, precision=precision).configure(model, original)
            zero_steps(model, optimizer, range(3))
            tolerance = 1e-5 if precision == "fp32" else 0.02
            torch.testing.assert_close(
                model.full_state_dict(), reference.state_dict(), atol=tolerance, rtol=tolerance
            )
            assert len(norms) == (0 if dist.get_rank() else 3) and all(norms)
            assert any("this rank's part" in str(warning.message) for warning in told) == (stage > 0)


def _once_for_each_step_that_is_taken():
    calls, (model, original) = [], plain()
    original.register_step_pre_hook(lambda *_: calls.append("before"))
    original.register_step_post_hook(lambda *_: calls.append("after"))
    model, optimizer = plugin(stage=2, precision="fp16").configure(model, original)
    optimizer.backward(mse(model, 0) * torch.inf)
    optimizer.step(), optimizer.zero_grad()
    assert optimizer.step_was_skipped and not calls
    model, optimizer = plugin(stage=2).configure(*plain())
    with register_optimizer_step_post_hook(lambda hooked, *_: calls.append(hooked)):
        zero_steps(model, optimizer, range(2))
    assert calls == [optimizer] * 2


def _before_a_closure():
    calls, (model, original) = [], plain()
    original.register_step_pre_hook(lambda *_: calls.append("before"))
    original.register_step_post_hook(lambda *_: calls.append("after"))
    model, optimizer = plugin(stage=2).configure(model, original)
    optimizer.step(lambda: calls.append("closure") or optimizer.backward(mse(model, 0)))
    assert calls == ["before", "closure", "after"]


def _state_dicts(root):
    def start(early, tag):
        model, original = plain()
        kept = {"tag": tag}

        def hook_up(optimizer):
            def after_load(hooked):
                kept["shapes"] = [p.shape for p in hooked.param_groups[0]["params"]]

            def after_save(_, state):
                kept["saved"] = [entry["exp_avg"].shape for entry in state["state"].values()]
                state["tag"] = kept["tag"]

            optimizer.register_state_dict_post_hook(after_save)
            optimizer.register_load_state_dict_pre_hook(lambda _, state: kept.update(tag=state.pop("tag")))
            optimizer.register_load_state_dict_post_hook(after_load)

        if early:
            hook_up(original)
        zero = plugin(stage=2, checkpoint={"directory": root / str(early), "writer": "fast"})
        model, optimizer = zero.configure(model, original)
        if not early:
            hook_up(optimizer)
        return zero, model, optimizer, kept

    for early in (True, False):
        zero, model, optimizer, kept = start(early, torch.arange(3))
        shapes = [p.shape for p in model.parameters()]
        with zero:
            zero_steps(model, optimizer, [0])
            whole = optimizer.state_dict()
            assert kept["saved"] == shapes
            zero.save(1)
        for load in (lambda: zero.resume(), lambda: optimizer.load_state_dict(whole)):  # noqa: B023
            zero, _, optimizer, kept = start(early, None)
            with zero:
                load()
            assert_equal(kept["tag"], torch.arange(3))
            assert kept["shapes"] == shapes and "tag" in whole


def _all(root):
    _steps()
    _reading_gradients()
    _once_for_each_step_that_is_taken()
    _before_a_closure()
    _state_dicts(root)


def test_hooks_run_around_the_whole_call(tmp_path):
    run_ranks(_all, 2, tmp_path)
