"""Saves, failures, prunes, damage and resumes in random order, against a model of the directory."""

import contextlib
import errno
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

import engines
from tests.engines.faults.disk import DATA, MANIFEST, Disk
from tests.engines.faults.states import ENGINES, blank, debris, flip, folder, make, version_of

STEPS = st.integers(0, 7)


@dataclass
class Saved:
    version: int
    loss: int
    harm: str | None = None
    known: bool = False
    """Whether retention knows of the harm."""


class Directory(RuleBasedStateMachine):
    def __init__(self, parent, writers):
        super().__init__()
        self.writers, self.stack = writers, contextlib.ExitStack()
        home = self.stack.enter_context(tempfile.TemporaryDirectory(dir=parent))
        self.disk = self.stack.enter_context(Disk(Path(home)))
        self.saved, self.version, self.ckpt = {}, 0, None  # By step, oldest save first.

    def teardown(self):
        with self.stack:
            if self.ckpt is not None:
                self.ckpt.close()

    @initialize(
        last=st.integers(1, 3), every=st.sampled_from([None, 4]), best=st.sampled_from([None, "loss"])
    )
    def first_job(self, last, every, best):
        self.new_job(0, last, every, best, incremental=False)

    @rule(
        writer=st.integers(0, 3),
        last=st.sampled_from([None, 1, 2, 3]),
        every=st.sampled_from([None, 3, 4]),
        best=st.sampled_from([None, "loss"]),
        incremental=st.booleans(),
    )
    def new_job(self, writer, last, every, best, incremental):
        if self.ckpt is not None:
            self.ckpt.close()
        self.rules, self.skipped = (last, every, best), []
        self.inherited, self.loaded = self.version, False  # Whether it loaded before its first save.
        keys = {"keep_last": last, "keep_every": every, "keep_best": best, "incremental": incremental}
        self.ckpt = engines.Checkpointer(
            self.disk.root, writer=self.writers[writer % len(self.writers)], **keys
        )

    def attempt(self, step, loss):
        for saved in self.skipped:
            saved.known = True
        self.version += 1
        self.ckpt.save(step, make(self.version, 40), metrics={"loss": loss}).wait()

    @rule(step=STEPS, loss=st.integers(0, 5))
    def save(self, step, loss):
        self.attempt(step, loss)
        self.saved.pop(step, None)
        self.saved[step] = Saved(self.version, loss)
        last, every, best = self.rules
        reached = max(step for step, saved in self.saved.items() if saved.version > self.inherited)
        ahead = {step for step in self.saved if step > reached and not self.loaded}
        sound = [step for step, saved in self.saved.items() if not saved.known and step not in ahead]
        recent = sound[-(last or 1) :]
        kept = {*ahead, *recent, *(step for step in self.saved if every and step % every == 0)}
        if best:
            kept.add(min(reversed(sound), key=lambda step: self.saved[step].loss))
        oldest = self.saved[recent[0]].version if len(recent) == (last or 1) else 0
        if any(self.rules):
            self.saved = {
                step: saved
                for step, saved in self.saved.items()
                if step in kept or (saved.known and saved.version > oldest)
            }

    @rule(
        step=STEPS, where=st.sampled_from([("pwrite", DATA), ("fsync", r"\d\.json"), ("create", "pending")])
    )
    def save_fails(self, step, where):
        self.fail(step, where)

    @precondition(lambda self: all(saved.harm != "manifest.json" for saved in self.saved.values()))
    @rule(step=STEPS)
    def commit_fails(self, step):
        self.fail(step, ("replace", MANIFEST))

    def fail(self, step, where):
        self.disk.fail(*where, errno.ENOSPC)
        with pytest.raises(engines.SaveFailed):
            self.attempt(step, 0)
        self.disk.mend()

    @precondition(lambda self: any(not saved.harm for saved in self.saved.values()))
    @rule(
        data=st.data(),
        harm=st.sampled_from(["manifest.json", "*rank*.json", "*rank*.[sp]*"]),
        gone=st.booleans(),
    )
    def damage(self, data, harm, gone):
        step = data.draw(st.sampled_from([step for step, saved in self.saved.items() if not saved.harm]))
        file = min(folder(self.disk.root, step).glob(harm))
        file.unlink() if gone else flip(file, 100)
        self.saved[step].harm, self.saved[step].known = harm, harm == "manifest.json"

    @precondition(lambda self: self.saved)
    @rule(data=st.data())
    def removed_by_hand(self, data):
        step = data.draw(st.sampled_from(list(self.saved)))
        shutil.rmtree(folder(self.disk.root, step))
        del self.saved[step]

    @rule()
    def resume(self):
        state, newest_first = blank(40), list(self.saved.items())[::-1]
        sound = next((index for index, (_, saved) in enumerate(newest_first) if not saved.harm), None)
        self.skipped += [saved for _, saved in newest_first[:sound]]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if sound is None and self.saved:
                with pytest.raises(engines.CorruptCheckpoint, match="none is valid"):
                    self.ckpt.resume(state)
                return
            found = self.ckpt.resume(state), version_of(state)
        step, saved = newest_first[sound] if self.saved else (0, Saved(-1, 0))
        assert found == (step, saved.version)
        self.loaded |= bool(self.saved) and self.version == self.inherited
        assert sum(w.category is engines.CheckpointWarning for w in caught) == (sound or 0)

    @rule(step=STEPS)
    def load(self, step):
        if (saved := self.saved.get(step)) and not saved.harm:
            self.ckpt.load(state := blank(40), step)
            assert version_of(state) == saved.version
            self.loaded |= self.version == self.inherited
            return
        self.skipped += [saved] if saved else []
        with pytest.raises(engines.CorruptCheckpoint if saved else engines.CheckpointNotFound):
            self.ckpt.load(blank(40), step)

    @invariant()
    def the_directory_is_as_modelled(self):
        assert self.ckpt.steps() == [step for step, s in self.saved.items() if s.harm != "manifest.json"]
        assert sorted(self.disk.root.glob("step-*")) == [
            folder(self.disk.root, s) for s in sorted(self.saved)
        ]
        if self.saved and not any(saved.harm for saved in self.saved.values()):
            assert debris(self.disk.root) == []


@pytest.mark.parametrize(
    ("writers", "examples"), [(ENGINES[:3], 10), pytest.param(ENGINES, 100, marks=pytest.mark.slow)]
)
def test_against_the_model(scratch, writers, examples):
    config = settings(
        max_examples=examples,
        stateful_step_count=30,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_machine(seed(3)(lambda: Directory(scratch.parent, writers)), settings=config)
