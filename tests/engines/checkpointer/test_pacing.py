"""`max_overhead` on one rank, by a clock that only the test moves."""

import itertools
import logging
import random

import pytest

import engines
from engines.checkpointer.pacing import Pacer
from engines.checkpointer.triggers import Triggers, calls_ahead
from tests.engines.faults.disk import Disk, until
from tests.engines.faults.states import contents, make

SHARE = 0.03


class Loop:
    """A job whose true losses are known. Each figure is a number, or a function of the time."""

    def __init__(self, seconds, *, step=0.1, stall=0.02, fence=0, slowdown=0, duration=1, fails=False):
        self.now, self.lost, self.saves = 0.0, 0.0, []
        pacer, ends_at, at_fence = Pacer(SHARE, lambda: self.now), None, 0

        def value(figure):
            return figure(self.now) if callable(figure) else figure

        while self.now < seconds:
            plain = value(step)
            beside = 0 if ends_at is None else min(plain, max(0, ends_at - self.now))
            loss = beside * slowdown + at_fence
            over = self.now + plain + loss
            pacer.stalled(at_fence)
            if ends_at is not None and ends_at <= over:
                self.now, ends_at = max(self.now, ends_at), None
                pacer.ended(failed=value(fails))
                pacer.settled()
            self.now, self.lost, at_fence = over, self.lost + loss, 0
            pacer.stepped()
            if pacer.affordable():
                assert ends_at is None
                self.saves.append(began := self.now)
                self.now, self.lost = began + value(stall), self.lost + value(stall)
                pacer.saved(began, self.now - began, over=duration == 0)
                ends_at, at_fence = self.now + value(duration), fence
        self.used = self.lost / self.now / SHARE
        self.gaps = [later - earlier for earlier, later in itertools.pairwise(self.saves)]


def _noisy(seed, spread):
    generator = random.Random(seed)
    return lambda now: 0.1 * generator.lognormvariate(0, spread)


@pytest.mark.parametrize(
    "job",
    [
        {"stall": 0.2},
        {"stall": 0.01, "fence": 0.2},
        {"stall": 0.01, "slowdown": 0.3},
        {"stall": 0.01, "slowdown": 2},
        {"stall": 1.0, "duration": 0},
        {"slowdown": 0.3, "step": _noisy(0, 0.1)},
        {"slowdown": 0.3, "step": _noisy(1, 0.4)},
        {"slowdown": 0.3, "step": lambda now: 0.05 * (1 + now // 100 % 3)},
        {"slowdown": 0.1, "duration": lambda now: 0.5 + now // 50 % 10},
        {"stall": lambda now: 0.1 if now // 200 % 2 else 0.5},
    ],
)
def test_the_share_is_used_and_kept(job):
    assert 0.7 < Loop(1500, **job).used < 1.2


def test_cheap_saves_follow_each_other_but_leave_steps_to_compare_with():
    assert 0.8 < len(Loop(1000, step=10, stall=0.01).saves) / 100 < 1
    assert max(Loop(100, stall=0.001, duration=5).gaps) < 6


def test_a_pause_or_a_change_of_pace_during_a_save_is_not_charged_to_it():
    pauses = iter([100])
    loop = Loop(400, duration=200, step=lambda now: next(pauses, 0.1) if now > 1 else 0.1)
    assert loop.gaps[0] < 210
    for before, after in [(0.1, 0.2), (0.2, 0.1)]:
        assert max(Loop(200, duration=20, step=lambda now, b=before, a=after: b if now < 5 else a).gaps) < 30


def test_no_burst_follows_an_outage():
    loop = Loop(200, stall=0.1, duration=lambda now: 60 if 20 < now < 24 else 1)
    assert max(loop.gaps) < 65 and min(loop.gaps) >= 0.1 / SHARE - 1e-6


def test_failed_saves_are_tried_less_and_less_often_until_one_succeeds():
    gaps = Loop(300, stall=0.001, duration=0.01, fails=lambda now: now < 150).gaps
    assert [round(gap) for gap in gaps[:10]] == [1, 2, 4, 8, 16, 32, 60, 60, 0, 0]


def test_only_a_large_job_with_quick_steps_decides_calls_ahead():
    assert calls_ahead(64, [0.001] * 64) == calls_ahead(4096, [1.5] * 64) == calls_ahead(4096, []) == 0
    assert calls_ahead(4096, [0.125] * 64) == 15
    assert calls_ahead(4096, [0.001] * 63 + [3]) == 0
    assert calls_ahead(4096, [0.001] * 2) == 2


class Clocked:
    """A real `Checkpointer` whose steps take a second, and whose calls of `save` take `stall`."""

    def __init__(self, directory, stall, **keys):
        self.now, self.ckpt = 0.0, engines.Checkpointer(directory, auto_prepare=False, **keys)
        self.ckpt._triggers = Triggers(self.ckpt.config, self.ckpt._saver, lambda: self.now)
        save = self.ckpt._saver.save

        def slow_save(request):
            self.now += stall
            return save(request)

        self.ckpt._saver.save = slow_save

    def run(self, steps):
        saved = []
        for step in steps:
            self.now += 1
            if self.ckpt.maybe_save(step, make(step)):
                saved.append(step)
        return saved


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [3, 13, 23, 33]),
        ({"every_seconds": 7}, [3, 10, 17, 24, 31, 38]),
        # Those that must be made are paid for too.
        ({"every_steps": 15}, [3, 13, 15, 30]),
        ({"keep_every": 15}, [3, 13, 15, 30]),
    ],
)
def test_with_other_keys(tmp_path, keys, expected):
    job = Clocked(tmp_path, 1.05, max_overhead=0.1, keep_last=2, **keys)
    with job.ckpt:
        assert job.run(range(1, 41)) == expected
    assert contents(tmp_path) == {step: step for step in expected[-2:]}


def test_nothing_waits_for_a_save_in_flight_and_none_begins_just_before_a_step_that_must_save(tmp_path):
    with Disk(tmp_path) as disk:
        job = Clocked(disk.root, 0, writer="pinned", max_overhead=0.5, every_seconds=8, keep_every=16)
        with job.ckpt:
            disk.hold()
            assert job.run(range(1, 13)) == [3]
            disk.mend()
            job.ckpt.wait()
            assert job.run([13]) == [13]  # It is overdue.
            job.now += 4
            job.ckpt.wait()
            until(lambda: job.ckpt._triggers._pacer._save.ended)
            assert job.run([14, 15, 16]) == [16]


@pytest.mark.parametrize("writer", ["pinned", "decoupled"])
def test_a_save_that_begins_in_an_outage_holds_up_nothing(tmp_path, writer):
    with Disk(tmp_path) as disk, engines.Checkpointer(disk.root, writer=writer, max_overhead=0.5) as ckpt:
        ckpt.save(1, make(1)).wait()
        disk.hold("mkdir|create", "step-")
        saving = ckpt.save(2, make(2))
        saving.wait_staged(timeout=30)
        assert not saving.done()
        disk.mend()
    assert contents(disk.root) == {1: 1, 2: 2}


def test_a_failed_save_is_raised_by_a_later_call(tmp_path):
    with Disk(tmp_path) as disk:
        job = Clocked(disk.root, 0, writer="pinned", max_overhead=0.5, keep_last=1)
        disk.fail("pwrite", "safetensors", times=1)
        with job.ckpt:
            assert job.run([1, 2, 3]) == [3]
            until(lambda: job.ckpt._saver.queue.idle)
            with pytest.raises(engines.SaveFailed, match="step 3"):
                job.run([4, 5])
            assert job.run([6]) == [6]


def test_bad_settings(tmp_path, caplog):
    for share in (0, 1, 3, -0.1, True, float("nan"), "often"):
        with pytest.raises(engines.ConfigError, match="max_overhead"):
            engines.Checkpointer(tmp_path, max_overhead=share)
    with pytest.raises(engines.ConfigError, match="max_overhead"):
        engines.FolderWriter(max_overhead=0.03)
    with caplog.at_level(logging.WARNING), engines.Checkpointer(tmp_path, max_overhead=0.03) as ckpt:
        assert ckpt.maybe_save(1, {}) is None
    assert "Set keep_last" in caplog.text
