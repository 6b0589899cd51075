"""An evaluation job beside a trainer. The trainer acts in the follower's pauses, or under its reads."""

import itertools
import os
import warnings

import pytest
import torch
import torch.distributed as dist

import engines
from engines.loading import following
from engines.reader.transfer import Transfer
from engines.runtime import waiting
from engines.testing import run_ranks
from tests.engines.faults.states import blank, flip, folder, make, rank, version_of
from zero_core import ZeroPlugin

pytestmark = pytest.mark.filterwarnings("error::engines.CheckpointWarning")
LARGE = 200_000
"""Three tensors of this size take three blocks of 1 MiB."""


def shared(state):
    return {key: value for key, value in state.items() if key != "own"}


def save(ckpt, *steps, size=600, version=None):
    for step in steps:
        ckpt.save(step, shared(make(version or step, size))).wait()


def followed(directory, after=None, size=600, keys=None, **options):
    """Each step with its version, once all values are seen to be that version's."""
    state, seen = shared(blank(size)), []
    keys = {"read_threads": 1, "read_block_size": 1 << 20} | (keys or {})
    for step in engines.Checkpointer(directory, **keys).follow(state, **{"timeout": 0} | options):
        seen.append((step, version_of(state)))
        (after or {}).pop(step, lambda: None)()
    return seen, state


def steps_of(*arguments, **options):
    seen, _ = followed(*arguments, **options)
    assert all(step == version for step, version in seen)
    return [step for step, _ in seen]


def under_reads(patch, actions):
    """Run the next action after the first block of each load has reached its tensors, and lose open files."""
    place = Transfer.place

    def placing(self, block, data):
        copies = place(self, block, data)
        if not hasattr(self, "acted") and actions:
            self.acted = actions.pop(0)()
            while self._open:  # As on NFS and on object stores, where an open file does not outlive its name.
                self._open.popitem()[1].close()
        return copies

    patch.setattr(Transfer, "place", placing)


@pytest.fixture
def trainer(tmp_path):
    with engines.Checkpointer(tmp_path, keep_last=3) as ckpt:
        yield ckpt


def test_it_starts_at_the_newest_or_at_a_step_and_goes_on_in_order(tmp_path, trainer):
    save(trainer, 1, 2, 3)
    assert steps_of(tmp_path, start=0) == [1, 2, 3] and steps_of(tmp_path, start=2) == [2, 3]
    assert steps_of(tmp_path, {3: lambda: save(trainer, 4, 5)}) == [3, 4, 5]
    assert steps_of(tmp_path, {5: lambda: save(trainer, 6, 7)}, latest_only=True) == [5, 7]


def test_one_that_falls_behind_goes_on_with_what_is_kept_and_says_so(tmp_path, trainer, caplog):
    save(trainer, 1, 2, 3)
    assert steps_of(tmp_path, {1: lambda: save(trainer, 4, 5)}, start=0) == [1, 3, 4, 5]
    assert "pruned before it loaded them: [2]" in caplog.text


def test_a_step_saved_again_and_a_restart_from_an_earlier_step_are_new(tmp_path):
    def restart(origin, step, version):
        with engines.Checkpointer(tmp_path) as ckpt:
            ckpt.load(shared(blank()), origin)
            save(ckpt, step, version=version)

    with engines.Checkpointer(tmp_path) as first:
        save(first, 4, 9)
    after = {9: lambda: (restart(4, 9, 10), restart(4, 5, 11)), 5: lambda: restart(5, 6, 12)}
    assert followed(tmp_path, after)[0] == [(9, 9), (9, 10), (5, 11), (6, 12)]


def test_it_waits_for_the_directory_and_makes_nothing(tmp_path, monkeypatch):
    run = tmp_path / "run"
    with pytest.warns(engines.CheckpointWarning, match="found no checkpoint in .*run within 0 s"):
        assert steps_of(run) == []
    assert os.listdir(tmp_path) == []

    def polls(*pauses):
        yield 0
        if not run.exists():
            with engines.Checkpointer(run) as ckpt:
                save(ckpt, 1, 2)
            yield 599
        yield 600

    monkeypatch.setattr(following, "polls", polls)
    assert steps_of(run, timeout=600) == [1, 2]


def test_a_load_that_pruning_or_another_save_overtakes_halfway_mixes_nothing(tmp_path, trainer, monkeypatch):
    save(trainer, 1, 2, 3, size=LARGE)
    losses = [lambda: save(trainer, 4, size=LARGE), lambda: save(trainer, 5, size=LARGE)]
    under_reads(monkeypatch, [*losses, lambda: save(trainer, 5, size=LARGE, version=6)])
    assert followed(tmp_path, size=LARGE, start=0)[0] == [(5, 6)]


def test_damaged_checkpoints_are_skipped_and_the_loop_ends_on_a_whole_step(tmp_path):
    with engines.Checkpointer(tmp_path) as ckpt:
        save(ckpt, 1, 2, 3, 4, size=LARGE)
    flip(folder(tmp_path, 2) / "manifest.json", 100)
    flip(max(folder(tmp_path, 4).glob("*.safetensors")), -1)
    with pytest.warns(engines.CheckpointWarning) as told:
        seen, state = followed(tmp_path, size=LARGE, start=0)
    assert seen == [(1, 1), (3, 3)] and version_of(state) == 3
    assert [str(each.message)[:22] for each in told] == ["follow() skips step 2.", "follow() skips step 4."]
    with pytest.warns(engines.CheckpointWarning, match="skips step 4"):
        assert steps_of(tmp_path, size=LARGE) == [3]
    with pytest.warns(engines.CheckpointWarning) as told:
        assert steps_of(tmp_path, size=LARGE, start=4) == []
    assert "partly overwritten" in str(told[-1].message)


def test_the_options_of_a_load_apply_and_bad_arguments_are_refused_at_the_call(tmp_path, trainer):
    save(trainer, 1, 2)
    ckpt, state = engines.Checkpointer(tmp_path), {"model": {"a": torch.zeros(600)}}
    with pytest.raises(engines.StateMismatch, match="model/b"):
        next(ckpt.follow(state))
    with pytest.warns(engines.CheckpointWarning, match="Only a part") as told:
        assert list(ckpt.follow(state, start=0, timeout=0, strict=False)) == [1, 2]
    assert len(told) == 1 and torch.equal(state["model"]["a"], make(2)["model"]["a"])
    with pytest.warns(engines.CheckpointWarning, match="has no ema"):
        assert list(ckpt.follow({"version": 0, "ema": 0}, timeout=0, optional=["ema"])) == [2]
    for bad in ({"timeout": -1}, {"timeout": "10m"}, {"timeout": float("nan")}, {"start": -1}):
        with pytest.raises((engines.CheckpointError, ValueError), match=r"timeout|step"):
            ckpt.follow(state, **bad)
    with pytest.raises(engines.CheckpointNotFound, match="one checkpoint, not a directory"):
        next(engines.Checkpointer(folder(tmp_path, 2)).follow(state))


def test_a_renamed_and_grown_model_follows_too(tmp_path, trainer):
    saved = {step: torch.nn.ModuleDict({"old": torch.nn.Embedding(3, 2)}) for step in (1, 2)}
    for step, model in saved.items():
        trainer.save(step, {"model": model}).wait()
    live = torch.nn.ModuleDict({"new": torch.nn.Embedding(4, 2)})
    changes = {"rename": {"old.": "new."}, "resize": True}
    loop = engines.Checkpointer(tmp_path).follow({"model": live}, start=0, timeout=0, **changes)
    assert [torch.equal(live.new.weight[:3], saved[step].old.weight) for step in loop] == [True, True]


def test_on_an_object_store_it_only_reads_and_ten_minutes_take_few_requests(s3, monkeypatch):
    with engines.Checkpointer(s3.url, storage_options=s3.options, keep_last=8) as ckpt:
        save(ckpt, *range(1, 9))
        keys = {"storage_options": s3.options_for("evaluator")}
        with s3.recording() as seen:
            assert steps_of(s3.url, {8: lambda: save(ckpt, 9)}, keys=keys) == [8, 9]
    assert {each.method for each in seen if each.client == "evaluator"} == {"LIST", "GET", "HEAD"}
    loop = engines.Checkpointer(s3.url, **keys).follow(shared(blank()), timeout=0)
    assert next(loop) == 9
    with s3.recording() as look:
        assert list(loop) == []
    clock = type("Clock", (), {"now": 0, "monotonic": lambda self: self.now})()
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(waiting, "time", clock)
    looks = list(itertools.takewhile(lambda waited: waited < 600, waiting.polls(*following._REMOTE_PAUSES)))
    monkeypatch.undo()
    assert 0 < len(look) <= 3 and len(looks) < 150


def _net(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 3))


def _evaluate(directory):
    """Rank 0 is the trainer too, and overtakes the first load while the other rank is at it."""
    warnings.simplefilter("error", engines.CheckpointWarning)
    plain, sharded = [], []
    for share in ("never", "always"):
        with engines.Checkpointer(directory / share, collective=False, keep_last=2) as trainer:
            if rank() == 0:
                save(trainer, 1, 2, size=12 * LARGE)
            dist.barrier()
            with pytest.MonkeyPatch.context() as patch:
                under_reads(patch, [lambda: save(trainer, 3, size=12 * LARGE)] if rank() == 0 else [])
                plain += steps_of(directory / share, size=12 * LARGE, keys={"share_reads": share}, start=0)
    with warnings.catch_warnings(), engines.Checkpointer(directory / f"node{rank()}", keep_last=2) as trainer:
        warnings.simplefilter("ignore")  # That the ranks share no folder.
        save(trainer, 1, 2)
        plain += steps_of(directory / f"node{1 - rank()}", {2: lambda: save(trainer, 3, 4)})
    for stage in (2, 3):
        with ZeroPlugin(stage=stage, checkpoint={"directory": directory / "zero"}) as zero:
            net = _net(0)
            model, *_ = zero.configure(net, torch.optim.AdamW(net.parameters()))
            loader = zero.prepare_dataloader(list(range(8)), 2)
            generator, position, extra = torch.get_rng_state(), loader.state_dict(), {"tokens": 0}
            for step in zero.follow(extra, start=0, timeout=0):
                assert torch.equal(torch.get_rng_state(), generator) and loader.state_dict() == position
                with torch.random.fork_rng(devices=[]), torch.no_grad():
                    inputs = torch.ones(2, 5)
                    torch.testing.assert_close(model.eval()(inputs), _net(step).eval()(inputs))
                sharded.append((step, extra["tokens"]))
    return plain, sharded


def test_all_ranks_get_the_same_steps_also_under_zero(tmp_path):
    with engines.Checkpointer(tmp_path / "zero") as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"model": _net(step), "tokens": 10 * step})
    assert run_ranks(_evaluate, 2, tmp_path) == [([2, 3, 2, 3, 2, 3, 4], [(1, 10), (2, 20)] * 2)] * 2
