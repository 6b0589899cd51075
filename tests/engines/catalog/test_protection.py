"""Retention protects the run: from divergence, a forgotten `resume()`, and checkpoints that resist."""

import errno
import json
import math
import os

import pytest
import torch
import torch.distributed as dist

import engines
from engines.catalog.entries import list_entries
from engines.cli import main
from engines.loading.listing import list_beside_writer
from engines.storage.resolve import resolve
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import Disk
from tests.engines.faults.states import ENGINES, folder, rank

NAN, INF = math.nan, math.inf
quiet = pytest.mark.filterwarnings("error::engines.CheckpointWarning")


def state(value=1.0):
    """With all that is not finite by design."""
    mask = torch.full((4, 4), -INF).triu(1)
    return {"w": torch.full((10,), float(value)), "mask": mask, "best": torch.tensor(INF), "plain": INF}


def steps(directory):
    return [entry.step for entry in list_entries(resolve(directory))]


def run(directory, values, first=1, **keys):
    with engines.Checkpointer(directory, **keys) as ckpt:
        if first > 1:
            ckpt.resume(state())
        for step, (weight, loss) in enumerate(values, first):
            ckpt.save(step, state(weight), metrics={"loss": loss, "best_loss": INF})
    return steps(directory)


@pytest.mark.parametrize(
    ("writer", "bad"), [*zip(ENGINES, [(NAN, 1), (-INF, 1), (1, NAN), (1, INF)], strict=True)]
)
def test_the_last_finite_checkpoint_stays_until_there_is_another(tmp_path, writer, bad):
    with pytest.warns(engines.CheckpointWarning, match="Step 3 looks diverged") as said:
        assert run(tmp_path, [(1, 1)] * 2 + [bad] * 3, keep_last=2, writer=writer) == [2, 4, 5]
    assert len(said) == 1
    with pytest.warns(engines.CheckpointWarning, match="looks diverged") as said:
        assert run(tmp_path, [bad], first=6, keep_last=1) == [2, 6]
    assert "load(state, step=2)" in str(said[0].message)
    with pytest.warns(engines.CheckpointWarning):
        assert run(tmp_path, [(1, 1)], first=7, keep_last=1) == [7]


@quiet
def test_what_is_not_finite_by_design_is_no_divergence(tmp_path):
    with engines.Checkpointer(tmp_path, keep_last=1) as ckpt:
        for step, (norm, best) in enumerate([(1, INF), (1, INF), (1, 0.5), (NAN, 0.5), (INF, 0.5)]):
            ckpt.save(step, state(), metrics={"train/grad_norm": norm, "val_loss": best})
            assert ckpt.steps() == [step]
    assert '"version":1' in (folder(tmp_path, 4) / "manifest.json").read_text()


@pytest.mark.filterwarnings("ignore::engines.CheckpointWarning")
def test_a_false_alarm_hides_no_real_one_and_a_diverged_score_is_not_the_best(tmp_path):
    assert run(tmp_path / "a", [(1, 1), (1, NAN), (1, NAN), (NAN, NAN), (NAN, NAN)], keep_last=1) == [1, 3, 5]
    assert run(tmp_path / "b", [(1, 1), (1, 2), (NAN, 0), (NAN, 0)], keep_best="loss") == [1, 2, 4]


def _one_shard_diverges(directory):
    with engines.Checkpointer(directory, keep_last=1) as ckpt:
        for step in (1, 2, 3):
            own = torch.full((8,), NAN if step > 1 and rank() else 1.0)
            ckpt.save(
                step,
                {"w": engines.Sharded((16,), own.dtype, [engines.Piece(own, None, 8 * dist.get_rank())])},
            )


def test_one_ranks_shard_counts(tmp_path):
    run_ranks(_one_shard_diverges, 2, tmp_path)
    assert steps(tmp_path) == [1, 3]


@pytest.mark.filterwarnings("ignore::engines.CheckpointWarning")
def test_a_tier_persists_the_last_finite_checkpoint(tmp_path):
    writer = {"type": "nebula", "local_path": str(tmp_path / "tier"), "persistent_time_interval": 3600}
    assert run(tmp_path / "run", [(1, 1)] * 3 + [(NAN, NAN)] * 3, keep_last=1, writer=writer) == [3, 6]


@pytest.mark.filterwarnings("ignore::engines.CheckpointWarning")
def test_ls_shows_it_and_prune_keeps_it(tmp_path, capsys):
    run(tmp_path, [(1, 1), (1, 1), (NAN, NAN), (NAN, NAN)])
    assert main(["prune", str(tmp_path), "--keep-last", "1"]) == 0 and steps(tmp_path) == [2, 4]
    capsys.readouterr()
    assert main(["ls", str(tmp_path)]) == 0
    _, finite, diverged = capsys.readouterr().out.splitlines()
    assert finite.endswith("the last finite one")
    assert diverged.endswith("diverged: NaN in 1 tensor; loss not finite")
    main(["ls", str(tmp_path), "--json"])
    assert [each["last_finite"] for each in json.loads(capsys.readouterr().out)["checkpoints"]] == [
        True,
        False,
    ]


@pytest.fixture
def old_run(disk):
    with engines.Checkpointer(disk.root) as ckpt:
        for step in (10, 20):
            ckpt.save(step, state())
    return disk.root


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path) as disk:
        yield disk


@pytest.mark.parametrize("writer", ["fast", "decoupled"])
def test_a_job_that_never_loaded_keeps_higher_steps_until_it_has_passed_them(old_run, writer):
    with engines.Checkpointer(old_run, keep_last=1, writer=writer) as ckpt:
        with pytest.warns(engines.CheckpointWarning, match="up to step 20.*resume") as said:
            for step, left in [(1, [10, 20, 1]), (2, [10, 20, 2]), (15, [20, 15]), (25, [25])]:
                ckpt.save(step, state()).wait()
                assert ckpt.steps() == left
        assert len(said) == 1


@quiet
def test_a_job_that_went_back_prunes_what_it_left(old_run):
    with engines.Checkpointer(old_run, keep_last=1) as ckpt:
        ckpt.load(state(), step=10)
        ckpt.save(11, state())
        assert ckpt.steps() == [11]


def test_one_that_cannot_be_removed_stops_no_other_and_warns_once(disk, old_run, caplog):
    disk.fail("create|unlink|replace", "step-00000010", errno.EACCES)
    assert run(old_run, [(1, 1)] * 3, first=21, keep_last=1) == [10, 23]
    assert caplog.text.count("cannot be removed") == 1
    run(old_run, [(1, 1)], first=24)
    assert main(["prune", str(old_run), "--keep-last", "1"]) == 2 and steps(old_run) == [10, 24]
    disk.mend()
    assert run(old_run, [(1, 1)], first=25, keep_last=1) == [25]


@pytest.mark.parametrize("op", ["pwrite", "pwrite|create"], ids=["no blocks", "no inodes"])
def test_prune_works_on_a_full_disk(disk, old_run, op):
    disk.fail(op)
    assert main(["prune", str(old_run), "--keep-last", "1"]) == 0
    assert os.listdir(old_run) == ["step-00000020"]


@pytest.mark.parametrize("keep_every", [None, 10])
def test_a_listing_that_the_writer_overtakes_is_made_again(tmp_path, keep_every):
    with engines.Checkpointer(tmp_path, keep_last=1, keep_every=keep_every) as ckpt:
        ckpt.save(0, state())
        ckpt.save(1, state())
        saves = [3, 2]

        def overtaken(directory):
            named = directory.names()
            if saves:
                ckpt.save(saves.pop(), state())
            return [entry for entry in list_entries(directory) if entry.name in named]

        assert list_beside_writer(resolve(tmp_path), overtaken, 10)[-1].step == 3
