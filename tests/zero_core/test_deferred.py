"""A deferred save holds the values of the moment of `save()`.

The copy is held back until the trainer waits at a fence, so anything that changes state without waiting
is certain to do so before the copy.
"""

import copy
import threading
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn

import engines
from engines import SaveFailed
from engines.staging.snapshot import Snapshot
from engines.testing.ranks import run_ranks
from tests.zero_core.reference import STAGES, assert_equal, build, case, mse, wrap, zero_steps
from tests.zero_core.test_optimizers import Averaging
from tests.zero_core.test_precision import overflowing
from tests.zero_core.test_resume import moments


def _install_gate():
    gate, admit, wait = threading.Event(), Snapshot._admit, engines.Fence.wait

    def gated(self, file, count):
        if file.deferred and not gate.wait(60):
            raise TimeoutError
        admit(self, file, count)

    def opening(self):
        if self._waits:
            gate.set()
        wait(self)

    Snapshot._admit, engines.Fence.wait = gated, opening
    return gate


def normed():
    return nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13), nn.ReLU(), nn.Linear(13, 5))


def _start(directory, stage, precision, snapshot, writer="pinned", **options):
    checkpoint = {"directory": directory, "writer": writer, "snapshot": snapshot}
    zero, model, optimizer = wrap(
        normed, stage=stage, precision=precision, initial_scale=64, checkpoint=checkpoint, **options
    )
    zero_steps(model, optimizer, [0])
    return zero, model, optimizer


def _check(handle, weights, state):
    handle.wait()
    saved = engines.load(handle.path)
    assert_equal(saved["model"], weights)
    assert_equal(saved["optimizer"]["state"], state)
    return saved


def _training_goes_on(root):
    gate = _install_gate()
    for stage, precision, snapshot in product(STAGES, ("fp32", "bf16", "fp16"), ("auto", "lazy")):
        with case(stage, precision, snapshot):
            writer = "decoupled" if (stage, precision) == (2, "bf16") else "pinned"
            zero, model, optimizer = _start(
                root / f"{stage}{precision}{snapshot}",
                stage,
                precision,
                snapshot,
                writer,
                overlap_allgather=True,
            )
            with zero:
                average = build(normed)
                weights, state, mean = (
                    model.full_state_dict(),
                    moments(model, optimizer),
                    copy.deepcopy(average.state_dict()),
                )
                gate.clear()
                handle = zero.save(1, {"average": average})
                if precision == "fp16":
                    zero_steps(model, optimizer, [1], overflowing([1]))
                    assert optimizer.step_was_skipped
                with zero.no_sync():
                    optimizer.backward(mse(model, 2))
                optimizer.backward(mse(model, 3))
                optimizer.clip_grad_norm_(0.1)
                with torch.no_grad():
                    for target, param in zip(average.parameters(), model.parameters(), strict=True):
                        target.lerp_(param.float(), 0.5)
                assert not gate.is_set()
                assert not handle.done()
                dist.barrier()
                optimizer.step()
                # A rank that writes none of the replicated state has nothing to wait for.
                assert gate.is_set() or stage == 0
                gate.set()
                assert_equal(_check(handle, weights, state)["average"], dict(mean))


def test_training_goes_on_during_the_copy(tmp_path):
    run_ranks(_training_goes_on, 2, tmp_path)


def _interruptions(root):
    gate = _install_gate()

    def load(zero, model, optimizer):
        threading.Timer(0.05, gate.set).start()
        zero.checkpointer.load({"model": model, "optimizer": optimizer}, step=1)

    def load_state_dicts(zero, model, optimizer):
        model.load_state_dict(build(normed, 9).state_dict())
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {}})

    def edit_state(zero, model, optimizer):
        for state in optimizer.state.values():
            state["exp_avg"].data.zero_()

    def edit_weights(zero, model, optimizer):
        for param in model.parameters():
            param.data.add_(1)

    for stage, precision, snapshot in product((1, 3), ("fp32", "bf16"), ("auto", "lazy")):
        zero, model, optimizer = _start(root / f"{stage}{precision}{snapshot}", stage, precision, snapshot)
        with zero:
            gate.set()
            zero.save(1).wait()
            for number, action in enumerate(
                (load, load_state_dicts, edit_state, edit_weights)[: 4 if snapshot == "auto" else 3], 2
            ):
                with case(stage, precision, snapshot, action):
                    zero_steps(model, optimizer, [number])
                    with torch.no_grad():
                        model.module[0].bias.mul_(2)
                    weights, state = model.full_state_dict(), moments(model, optimizer)
                    gate.clear()
                    handle = zero.save(number)
                    action(zero, model, optimizer)
                    gate.set()
                    _check(handle, weights, state)


@pytest.mark.slow
def test_loads_and_edits_during_the_copy(tmp_path):
    run_ranks(_interruptions, 2, tmp_path)


def _limits(root):
    gate = _install_gate()
    for stage, precision in ((2, "fp32"), (2, "bf16"), (3, "bf16")):
        zero, model, _ = _start(root / f"{stage}{precision}", stage, precision, "lazy")
        with zero, case(stage, precision):
            gate.clear()
            handle = zero.save(1)
            with torch.no_grad():
                model.module[0].weight.add_(1)
            gate.set()
            with pytest.raises(SaveFailed, match="changed before its deferred copy"):
                handle.wait()
    gate.clear()
    zero, model, optimizer = _start(
        root / "own", 2, "bf16", "lazy", make_optimizer=lambda m: Averaging(m.parameters(), momentum=0.9)
    )
    with zero:
        # Nothing is deferred for an optimizer that can move weights outside its step.
        _check(zero.save(1), model.full_state_dict(), moments(model, optimizer))
        assert not gate.is_set()


def test_what_no_fence_guards(tmp_path):
    run_ranks(_limits, 2, tmp_path)


def _copies(root):
    for snapshot in ("eager", "auto", "lazy"):
        zero, model, _ = _start(root / snapshot, 2, "bf16", snapshot)
        with zero, case(snapshot):
            zero.save(1).wait()
            cast = sum(param.nbytes for param in model.parameters() if param.dtype == torch.bfloat16)
            assert model.memory()["host_copies"] == (cast if snapshot == "auto" else 0)


def test_memory_shows_the_copy_of_the_weights_that_a_save_keeps(tmp_path):
    run_ranks(_copies, 1, tmp_path)
