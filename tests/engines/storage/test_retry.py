import errno
import pickle
import random
import types

import pytest

from engines.runtime.workers import Workers
from engines.storage import retry
from engines.storage.local import LocalLocation
from engines.storage.retry import Patience


@pytest.fixture
def clock(monkeypatch):
    """Sleeping takes no time."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "_warned_at", -retry.WARN_SECONDS)
    return clock


def outage(clock, seconds, code=errno.EAGAIN):
    def operation():
        operation.attempts.append(clock.now)
        if clock.now < seconds:
            raise OSError(code, "SlowDown", "s3://bucket/key")
        return "done"

    operation.attempts = []
    return operation


@pytest.mark.parametrize("timeout", [3, 30, 1800])
def test_an_outage_just_shorter_than_the_timeout_is_sat_out(clock, timeout):
    state, operation = random.getstate(), outage(clock, timeout - 0.3)
    assert Patience(timeout).retry(operation) == "done"
    assert len(operation.attempts) < 30 + timeout / 10 and random.getstate() == state


def test_a_longer_one_ends_at_the_timeout_and_warns_once_a_minute(clock, caplog):
    with pytest.raises(OSError, match=r"SlowDown \(retried for 150 s.*timeout.*s3://bucket/key"):
        Patience(150).retry(outage(clock, 999))
    assert 149 < clock.now <= 150
    waited = [record.args[0] for record in caplog.records]
    assert len(waited) == 2 and 60 <= waited[0] < 76 and "SlowDown" in caplog.text


@pytest.mark.parametrize(
    ("patience", "code", "attempts"),
    [
        (Patience(1800), errno.ENOSPC, 1),
        (Patience(1800), errno.EACCES, 1),
        (Patience(1800), errno.EIO, 5),
        (Patience(0), errno.ESTALE, 1),
        (Patience(), errno.ESTALE, 5),
        (Patience(1800, lambda: True), errno.ESTALE, 5),
    ],
)
def test_what_is_not_waited_for(clock, patience, code, attempts):
    operation = outage(clock, 999, code)
    with pytest.raises(OSError, match="SlowDown"):
        patience.retry(operation)
    assert len(operation.attempts) == attempts


def test_cancelling_cuts_a_pause_short(clock):
    with pytest.raises(OSError, match="SlowDown"):
        Patience(1800, lambda: clock.now > 500).retry(outage(clock, 999))
    assert clock.now < 500.1


@pytest.mark.timeout(30)
def test_one_lanes_error_ends_the_retries_of_the_others(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", ())

    def stale():
        raise OSError(errno.ESTALE, "Stale")

    with Workers(2, "test") as workers, pytest.raises(ZeroDivisionError):
        workers.each(lambda item, lane: 1 / 0 if item else Patience(1800).retry(stale), [0, 1])


def test_children_and_other_processes_inherit_the_timeout(tmp_path):
    folder = LocalLocation(str(tmp_path))
    child = folder.within(7, lambda: True).child("a")
    assert folder.patience.seconds is None and child.patience.cancelled()
    sent = pickle.loads(pickle.dumps(child))
    assert (sent.patience.seconds, sent.patience.cancelled()) == (7, False)
