"""Killed and resumed, on the same ranks and on others."""

import os
import random
import signal
import warnings
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import engines
from engines import CheckpointWarning, StateMismatch
from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    STAGES,
    Stack,
    adamw,
    assert_equal,
    build,
    case,
    mlp,
    plain,
    plugin,
    wrap,
    zero_steps,
)
from tests.zero_core.test_optimizers import muon_and_adamw
from tests.zero_core.test_precision import overflowing
from zero_core import ZeroError

ENGINES = ("torch", "fast", "pinned", "decoupled")
RUNS = list(product(STAGES, ("fp32", "bf16"), ENGINES))


def noisy():
    return nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Dropout(0.3), nn.Linear(13, 5))


def moments(model, optimizer):
    names = [name for name, _ in model.named_parameters()]
    return {names[number]: state for number, state in optimizer.state_dict()["state"].items()}


def _job(directory, stage, precision, writer, stop, save_at=None):
    """Up to step `stop`, from wherever the directory says. Epochs have 4 steps."""
    rank = dist.get_rank()
    data = TensorDataset(*(torch.randn(24, n, generator=torch.Generator().manual_seed(n)) for n in (7, 5)))
    zero = plugin(
        stage=stage, precision=precision, max_norm=1.0, checkpoint={"directory": directory, "writer": writer}
    )
    loader = zero.prepare_dataloader(data, batch_size=3, shuffle=True)
    net = build(noisy)
    optimizer = adamw(net)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    model, optimizer = zero.configure(net, optimizer, scheduler=scheduler)
    torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)
    step, losses = zero.resume(), {}
    while step < stop:
        for x, y in loader:
            step += 1
            loss = (model(x).float() - y).pow(2).mean() * (1 + random.random() + np.random.rand())
            optimizer.backward(loss)
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
            losses[step] = loss.item()
            if step == save_at:
                handle = zero.save(step)
            if step == stop:
                break
    if save_at:
        handle.wait()
    draws = [torch.rand(()).item(), random.random(), np.random.rand()]
    return zero, {
        "last": [losses[n] for n in losses if n > 3],
        "draws": draws,
        "weights": model.full_state_dict(),
        "moments": moments(model, optimizer),
    }


def _until_killed(root):
    alive = []
    for stage, precision, writer in RUNS:
        with case(stage, precision, writer):
            alive.append(_job(root / f"{stage}-{precision}-{writer}", stage, precision, writer, 4, save_at=3))
            if (stage, precision) != (2, "bf16"):
                alive.pop()[0].close()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    root = tmp_path_factory.mktemp("killed")
    assert run_ranks(_until_killed, 2, root, killed=True) == [None, None]
    return root


def _resumed(root):
    for stage, precision in product(STAGES, ("fp32", "bf16")):
        zero, uninterrupted = _job(root / "never", stage, precision, "fast", 6)
        zero.close()
        for writer in ENGINES:
            with case(stage, precision, writer):
                zero, resumed = _job(root / f"{stage}-{precision}-{writer}", stage, precision, writer, 6)
                assert zero.checkpointer.steps() == [3]
                zero.close()
                assert_equal(resumed, uninterrupted)


def test_a_killed_run_resumes_exactly(killed):
    run_ranks(_resumed, 2, killed)


def _elsewhere(root):
    warnings.simplefilter("ignore", CheckpointWarning)
    for number, (saved_stage, stage) in enumerate(product(STAGES, STAGES)):
        # Over the world sizes, each pair of stages meets several engines and both precisions.
        turn = number + dist.get_world_size()
        saved_precision, precision = ("fp32", "bf16")[turn % 2], ("fp32", "bf16", "fp16")[turn % 3]
        directory = root / f"{saved_stage}-{saved_precision}-{ENGINES[turn // 2 % 4]}"
        with case(directory, stage, precision):
            replicas = 2 if dist.get_world_size() == 4 and number % 3 == 0 else 1
            zero, model, optimizer = wrap(
                noisy,
                seed=5,
                stage=stage,
                precision=precision,
                extra_dp_size=replicas,
                checkpoint={"directory": directory, "writer": ENGINES[number % 4]},
            )
            assert zero.resume() == 3
            saved = engines.load(directory / "step-00000003")
            assert_equal(model.full_state_dict(), saved["model"])
            assert_equal(moments(model, optimizer), saved["optimizer"]["state"])
            zero.close()


@pytest.mark.parametrize("world", [1, 3, 4])
def test_it_loads_at_any_size_stage_and_precision(killed, world):
    run_ranks(_elsewhere, world, killed)


def test_it_loads_into_unwrapped_pytorch(killed):
    for stage, precision, writer in RUNS:
        directory = killed / f"{stage}-{precision}-{writer}"
        model, optimizer = plain(noisy, seed=5)
        with engines.Checkpointer(directory) as checkpointer:
            assert checkpointer.resume({"model": model, "optimizer": optimizer}) == 3
        saved = engines.load(directory / "step-00000003")
        assert saved["model"]["0.weight"].dtype == torch.float32
        assert saved.keys() == {"model", "optimizer", "scheduler", "loader", "rng"}
        assert_equal(dict(model.state_dict()), saved["model"])
        assert_equal(moments(model, optimizer), saved["optimizer"]["state"])


def _from_plain(directory):
    saved = engines.load(directory / "step-00000002")
    for stage, precision in product(STAGES, ("fp32", "bf16")):
        with case(stage, precision), torch.device("meta" if stage == 3 else "cpu"):
            net = Stack()
        with plugin(stage=stage, precision=precision, checkpoint={"directory": directory}) as zero:
            model, optimizer = zero.configure(net, adamw(net))
            with pytest.warns(CheckpointWarning, match="rng"):
                assert zero.resume() == 2
            assert_equal(model.full_state_dict(), dict(saved["model"]))
            assert_equal(moments(model, optimizer), saved["optimizer"]["state"])
            zero_steps(model, optimizer, [2])


def test_a_plain_checkpoint_loads_into_zero_and_fills_a_meta_model(tmp_path):
    model, optimizer = plain(Stack)
    for _ in range(2):
        model(torch.randn(3, 7)).sum().backward()
        optimizer.step()
    with engines.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(2, {"model": model, "optimizer": optimizer})
    run_ranks(_from_plain, 2, tmp_path)


def _no_side_effects(root):
    options = {
        "precision": "fp16",
        "initial_scale": 64,
        "growth_interval": 3,
        "hysteresis": 1,
        "overlap_allgather": True,
    }
    for stage in STAGES:
        ends = []
        for way in ("never", "save", "resume"):
            zero, model, optimizer = wrap(
                stage=stage, checkpoint={"directory": root / str(stage), "writer": "pinned"}, **options
            )
            with zero:
                for step in range(zero.resume() if way == "resume" else 0, 6):
                    if way == "save" and step in (0, 3):
                        zero.save(step)
                    zero_steps(model, optimizer, [step], overflowing([1]))
                    assert optimizer.step_was_skipped == (step == 1)
                ends.append([model.full_state_dict(), moments(model, optimizer), optimizer.loss_scale])
        assert_equal(ends[1], ends[0]), assert_equal(ends[2], ends[0])
        saved = engines.load(root / str(stage) / "step-00000003")["loss_scale"]
        assert saved == {"scale": 32.0, "good_steps": 1, "hysteresis": 0}


def test_saving_and_loading_have_no_side_effects(tmp_path):
    run_ranks(_no_side_effects, 2, tmp_path)


def _edited(root):
    other = {key: value.bfloat16().float() for key, value in build(Stack, 9).state_dict().items()}
    for stage, writer in product(STAGES, ("fast", "pinned")):
        with case(stage, writer):
            zero, model, optimizer = wrap(
                Stack,
                stage=stage,
                precision="bf16",
                checkpoint={"directory": root / f"{stage}{writer}", "writer": writer},
            )
            with zero:
                zero_steps(model, optimizer, [0])
                masters = model.full_state_dict()
                zero.save(1)
                model.module.load_state_dict(other)
                edited = zero.save(2)
                model.module.load_state_dict(masters)
                edited.wait()
                assert_equal(
                    {k: v.bfloat16().float() for k, v in engines.load(edited.path)["model"].items()}, other
                )
                # The weights are back, and the save in between has not cost the masters their low bits.
                assert_equal(model.full_state_dict(), masters)
                model.module.load_state_dict(other)
                zero.checkpointer.load({"model": model}, step=1)
                optimizer.param_groups[0]["lr"] = 0.0
                zero_steps(model, optimizer, [1])
                assert_equal(model.full_state_dict(), masters)


def test_a_save_holds_edited_weights(tmp_path):
    run_ranks(_edited, 2, tmp_path)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(7, 7).requires_grad_(False)
        self.down, self.up = nn.Linear(7, 2, bias=False), nn.Linear(2, 7, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted():
    return nn.Sequential(Adapted(), Adapted(), nn.Linear(7, 5))


def _trainable_only(root):
    x = torch.ones(2, 7)
    for stage, precision in product(STAGES, ("fp32", "bf16")):

        def start(make, seed=0, stage=stage, precision=precision, at=stage):
            directory = root / f"{at}{precision}"
            return wrap(
                make,
                seed=seed,
                stage=stage,
                precision=precision,
                checkpoint={"directory": directory, "trainable_only": True},
            )

        with case(stage, precision):
            zero, model, optimizer = start(adapted)
            with zero:
                zero_steps(model, optimizer, range(2))
                model.module[2].requires_grad_(False)
                zero_steps(model, optimizer, [2])
                zero.save(3)
            expected = model.full_state_dict()

            def head_frozen():
                net = adapted()
                net[2].requires_grad_(False)
                return net

            for step, later_stage in ((3, 3 - stage), (4, stage)):
                zero, twin, _ = start(head_frozen, stage=later_stage)
                with zero:
                    assert zero.resume() == step
                    assert_equal(twin.full_state_dict(), expected)
                    with torch.no_grad():
                        assert_equal(twin(x), model(x))
                    handle = zero.save(step + 1)
            with engines.open_checkpoint(handle.path) as checkpoint:
                weights = checkpoint.tree()["model"]
                assert {key for key, stored in weights.items() if stored.omitted} == {
                    key for key in weights if "base" in key
                }
                assert weights["0.down.weight"].shape == (2, 7)
            zero, *_ = start(adapted, seed=5)
            with zero, pytest.raises(StateMismatch, match=r"base\.weight"):
                zero.resume()


def test_trainable_only(tmp_path):
    run_ranks(_trainable_only, 2, tmp_path)


def _whole_job(root):
    def start(seed):
        zero = plugin(
            stage=2, checkpoint={"directory": root, "every_steps": 2, "keep_last": 1, "keep_best": "loss"}
        )
        first, second = build(Stack, seed), build(mlp, seed)
        return zero, [zero.configure(first, muon_and_adamw(first)), zero.configure(second, adamw(second))]

    zero, pairs = start(0)
    with zero:
        zero.prepare({"best": 0.0})
        for step in range(1, 7):
            for model, optimizer in pairs:
                zero_steps(model, optimizer, [step])
            handle = zero.maybe_save(step, {"best": step / 2}, metrics={"loss": abs(step - 2)})
            assert (handle is None) == bool(step % 2)
        assert not zero.should_stop
        with pytest.raises(ZeroError, match="'model'"):
            zero.save(7, {"model": 1})
    zero, twins = start(5)
    with zero:
        extra = {"best": None}
        assert zero.resume(extra) == 6
        assert extra == {"best": 3.0}
        assert zero.checkpointer.steps() == [2, 6]
    for (model, optimizer), (twin, twin_optimizer) in zip(pairs, twins, strict=True):
        zero_steps(model, optimizer, [7]), zero_steps(twin, twin_optimizer, [7])
        assert_equal(twin.full_state_dict(), model.full_state_dict())
    assert set(engines.load(root / "step-00000006")) == {
        "model",
        "model_1",
        "optimizer",
        "optimizer_1",
        "optimizer_2",
        "rng",
        "best",
    }
    zero, model, _ = wrap(partial(Stack, depth=2), stage=3, checkpoint={"directory": root})
    before = model.full_state_dict()
    with zero, pytest.raises(StateMismatch, match=r"blocks\.2"):
        zero.resume()
    assert_equal(model.full_state_dict(), before)


def test_several_models_extras_and_triggers(tmp_path):
    run_ranks(_whole_job, 2, tmp_path)
