import queue
import time

import pytest
import torch
from torch.distributed import HashStore

import engines
from engines.ranks.status import SaveStatus
from engines.ranks.watchdog import Watchdog
from engines.runtime.control import Control, Failure
from engines.testing import Faults
from tests.engines.faults.disk import until

STALLED = Failure(0, "stalled")


def watch(control, status, timeout, stuck):
    return Watchdog(control, status, timeout=timeout, stalled=lambda: STALLED, grace=0.1, on_stuck=stuck.put)


def test_stalled_work_is_abandoned_then_posted_and_then_ended():
    control, status, stuck = Control(), SaveStatus(HashStore(), 2, "save"), queue.Queue()
    with watch(control, status, 0.1, stuck):
        assert stuck.get(timeout=30) == control.failure == status.failure() == STALLED


def test_another_ranks_failure_abandons_the_work():
    control, status = Control(), SaveStatus(HashStore(), 2, "save")
    status.decide(failure := Failure(1, "disk full"))
    with watch(control, status, 600, queue.Queue()):
        until(lambda: control.failure == failure)


def test_time_spent_suspended_is_no_stall(monkeypatch):
    control, clock, looks = Control(), time.monotonic, []
    status = SaveStatus(None, 1, "save")
    monkeypatch.setattr(status, "failure", lambda: looks.append(None))
    monkeypatch.setattr(time, "monotonic", lambda: clock() + (3600 if len(looks) > 1 else 0))
    with watch(control, status, 600, queue.Queue()):
        while len(looks) < 5:
            time.sleep(0.01)
    assert control.failure is None


def test_a_save_is_timed_out_although_nobody_waits_for_it(tmp_path, caplog):
    with (
        Faults(tmp_path).installed() as faults,
        engines.Checkpointer(tmp_path / "run", writer="pinned", timeout=1) as ckpt,
    ):
        faults.hold()
        handle = ckpt.save(1, {"w": torch.ones(4)})
        until(lambda: "made no progress for 1 s" in caplog.text, 60)
        faults.mend()
        with pytest.raises(engines.SaveFailed, match="no progress"):
            handle.wait()
