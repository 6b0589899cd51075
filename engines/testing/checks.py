"""The conformance checks. Each runs on every rank of a job of its own, with `Faults` installed."""

from __future__ import annotations

import copy
import errno
import os
import signal
import threading
import time
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from engines import Checkpointer, PerRank, Piece, Sharded, load, open_checkpoint, save
from engines.format import names
from engines.staging.snapshot import Snapshot
from engines.testing.trial import Trial, assorted, failure_of, require, require_equal, weights

_left_open: list[Checkpointer] = []


def round_trips(trial: Trial) -> None:
    states = [weights(1, 5), assorted(), {"plain": 3}, {}, weights(2)]
    with trial.checkpointer() as checkpointer:
        checkpointer.prepare(states[0])
        for step, state in enumerate(states):
            handle = checkpointer.save(step, state)
            handle.wait()
            require_equal(load(handle.path), state, f"step {step}")
        checkpointer.save(step, weights(3))
        live = weights(0)
        require(checkpointer.resume(live) == step, "resume() did not find the newest step")
        require_equal(live, weights(3), "a step that was saved twice")
    require_equal(trial.stored(step), weights(3), "the last step")


def single_folder(trial: Trial) -> None:
    for seed in (1, 2):
        save(weights(seed), trial.folder / "single", writer=dict(trial.writer))
        require_equal(load(trial.folder / "single"), weights(seed), "the folder of engines.save")


def isolation(trial: Trial) -> None:
    size = 2_500_001
    with trial.checkpointer() as checkpointer:
        state, *later = (weights(seed, size) for seed in (1, 2, 3))
        with trial.writes_held():
            for step, following in enumerate(later, 1):
                checkpointer.save(step, state)
                state["plain"].update(following.pop("plain"))
                for key, value in following.items():
                    state[key].copy_(value)
        checkpointer.wait()
        for step in checkpointer.steps():
            checkpointer.load(state, step)
            require_equal(state, weights(step, size), f"step {step}, whose state changed after save(),")
        require(checkpointer.steps()[-1:] == [2], "the saves did not commit in order")
        require(not state["large"].is_shared(), "a live tensor was moved to shared memory")


def deferred_snapshots(trial: Trial) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(301, 703), torch.nn.BatchNorm1d(703))
    optimizer = torch.optim.AdamW(model.parameters())
    admit = Snapshot._admit  # noqa: SLF001  (no public call can delay an engine's reads)

    def admit_late(snapshot: Snapshot, file: Any, count: int) -> None:
        if file.deferred and count:
            time.sleep(0.1 * count / file.size)
        admit(snapshot, file, count)

    def train() -> None:
        model(torch.rand(4, 301)).square().sum().backward()
        optimizer.step()

    train()
    with (
        trial.checkpointer(snapshot="lazy") as checkpointer,
        mock.patch.object(Snapshot, "_admit", admit_late),
    ):
        for step in (1, 2):
            moments = [optimizer.state[parameter] for parameter in model.parameters()]
            expected = copy.deepcopy([model.state_dict(), moments])
            with trial.writes_held():
                handle = checkpointer.save(step, {"model": model, "optimizer": optimizer})
                train()
            handle.wait()
            found = load(handle.path)
            moments = [found["optimizer"]["state"][name] for name, _ in model.named_parameters()]
            require_equal([found["model"], moments], expected, f"step {step}, which training overtook,")


def retention(trial: Trial) -> None:
    state = weights(0) | {"frozen": weights(9)["large"]}
    with trial.checkpointer(keep_last=2, incremental=True) as checkpointer:
        for step in (9, 10, 11, 5):
            state["large"] += 1
            checkpointer.save(step, state)
    require_equal(trial.stored(5), state, "the newest of several incremental saves")
    with Checkpointer(trial.directory) as reader:
        steps = reader.steps()
    require(len(steps) <= 2 and steps[-1] == 5, f"steps 9, 10, 11 and 5 with keep_last=2 left {steps}")


def compression(trial: Trial) -> None:
    state = assorted() | weights(1, 2_500_001)
    with trial.checkpointer(compression="zstd", incremental=True) as checkpointer:
        for step in (1, 2):
            state["large"][-1] += 1
            checkpointer.save(step, state).wait()
    require_equal(trial.stored(2), state, "a compressed save")
    with open_checkpoint(trial.directory / names.step_folder(2)) as checkpoint:
        shrank = checkpoint.file_bytes < checkpoint.summary.tensor_bytes
    require(shrank, "the checkpoint in the directory is not compressed")


def _share(seed: int) -> dict[str, Any]:
    """Uneven shards, of which the last rank has none."""
    whole, rank = weights(seed)["large"], dist.get_rank()
    cuts = [0, 100_003, *[len(whole)] * dist.get_world_size()]
    start, stop = cuts[rank : rank + 2]
    pieces = [Piece(whole[start:stop], start=start)] if start < stop else []
    return weights(seed) | {"large": Sharded(tuple(whole.shape), whole.dtype, pieces)}


def several_ranks(trial: Trial) -> None:
    rank = dist.get_rank()
    with trial.checkpointer() as checkpointer:
        for step in range(1, 4):
            time.sleep(0.02 * ((rank + step) % 3))
            checkpointer.save(step, _share(step) | {"own": PerRank(torch.full((3,), rank))})
            total = torch.tensor([step])
            dist.all_reduce(total)
            require(total.item() == step * dist.get_world_size(), "a save disturbed the job's collectives")
        live = weights(0) | {"own": PerRank(torch.zeros(3, dtype=torch.int64))}
        require(checkpointer.resume(live) == 3, "resume() did not find the newest step")
        require_equal(live.pop("own").value, torch.full((3,), rank), "this rank's own state")
        require_equal(live, weights(3), "the ranks' state")
        checkpointer.save(4, _share(4))
        dist.destroy_process_group()
    require_equal(trial.stored(4), weights(4), "a save that outlived the process group")


def failures(trial: Trial) -> None:
    """The last rank's disk is full."""
    culprit = dist.get_world_size() - 1
    with trial.checkpointer(keep_last=1) as checkpointer:
        checkpointer.save(1, weights(1)).wait()
        dist.barrier()
        # Only the second save's files: an engine may still be copying the first's somewhere.
        trial.faults.fail(f"step-00000002/.*-rank{culprit:05d}")
        error = failure_of(checkpointer, 2, _share(2) if culprit else weights(2))
        told = (error.rank, error.errno) == (culprit, errno.ENOSPC)
        require(told, f"a full disk on rank {culprit} was reported without its rank or errno: {error}")
        dist.barrier()
        trial.faults.mend()
        left = [path.name for path in trial.folder.glob("**/step-00000002/*-rank*")]
        require(not left, f"a failed save left {left} behind")
        live = weights(0)
        require(checkpointer.resume(live) == 1, "the checkpoint before a failed save is not the newest")
        require_equal(live, weights(1), "the checkpoint before a failed save")
        checkpointer.save(3, weights(3))
    require_equal(trial.stored(3), weights(3), "the save after a failed one")


def exit_without_waiting(trial: Trial) -> None:
    _left_open.append(trial.checkpointer())
    _left_open[-1].save(1, weights(1)).wait()
    trial.hold_briefly()
    _left_open[-1].save(2, weights(2))


def die_after_commit(trial: Trial) -> None:
    _left_open.append(trial.checkpointer(keep_last=1))
    _left_open[-1].save(1, weights(1)).wait()
    with trial.writes_held():
        _left_open[-1].save(2, weights(2)).wait()
        os.kill(os.getpid(), signal.SIGKILL)


def die_while_writing(trial: Trial) -> None:
    def die() -> None:
        trial.faults.await_held()
        os.kill(os.getpid(), signal.SIGKILL)

    _left_open.append(trial.checkpointer(keep_last=1))
    _left_open[-1].save(1, weights(1)).wait()
    trial.faults.hold("step-00000002")
    threading.Thread(target=die).start()
    _left_open[-1].save(2, weights(2)).wait()


def restart(trial: Trial, steps: tuple[int, ...]) -> None:
    trial.faults.mend()
    with trial.checkpointer(keep_last=1) as checkpointer:
        live = weights(0)
        step = checkpointer.resume(live)
        require(step in steps, f"after a kill the job resumed at step {step}, not at one of {steps}")
        require_equal(live, weights(step), "the checkpoint that survived a kill")
        checkpointer.save(3, weights(3))
    require_equal(trial.stored(3), weights(3), "the first save after a kill")
    left = [path.name for path in trial.directory.iterdir() if path.name != "step-00000003"]
    require(not left, f"the restarted job left {left} in the directory")
