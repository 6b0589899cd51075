import errno
import os
import signal
import threading

import pytest
import torch

import engines
from engines import HistoryEvent
from engines.catalog import history
from engines.catalog.history import HistoryFile
from engines.storage.local import LocalLocation
from engines.storage.resolve import resolve
from engines.testing import run_ranks
from tests.engines.cli.samples import files, fill
from tests.engines.faults.disk import until


def story(directory, **options):
    return [(event.kind, event.step) for event in engines.read_history(directory, **options).events]


def _job(directory, stop, killed):
    state = {"w": torch.zeros(5)}
    with engines.Checkpointer(directory, keep_last=1, every_steps=2, writer="pinned") as ckpt:
        for step in range(ckpt.resume(state) + 1, stop + 1):
            ckpt.maybe_save(step, state, metrics={"loss": step})
        if killed:
            until(lambda: any(event.step == stop - 1 for event in history.read(resolve(directory))))
            os.kill(os.getpid(), signal.SIGKILL)


def test_saves_and_resumes_outlast_pruning_and_kills(tmp_path, cli):
    run = tmp_path / "run"
    run_ranks(_job, 2, run, 5, False)
    with pytest.raises(Exception, match=r"SIGKILL|-9"):
        run_ranks(_job, 1, run, 7, True)
    _job(run, 8, False)
    assert story(run) == [
        *[("start", None), ("save", 2), ("save", 4), ("end", 5)],
        *[("start", None), ("resume", 4), ("save", 6)],
        *[("start", None), ("resume", 6), ("save", 8), ("end", 8)],
    ]
    found = cli("history", run, "--json", "--plot", tmp_path / "plot.svg").json
    saves = [event for event in found["events"] if event["kind"] == "save"]
    assert [(s["world_size"], s["nbytes"], s["metrics"]["loss"], s["kept"]) for s in saves] == [
        *[(2, 20, 2, False), (2, 20, 4, False), (1, 20, 6, False), (1, 20, 8, True)]
    ]
    assert all(save["stall"] > 0 and save["duration"] > 0 for save in saves)
    assert 0 < found["lost_share"] <= found["lost_share_at_most"] <= 1
    assert (
        "4 saves and 2 resumes" in cli("history", run).out and "<svg" in (tmp_path / "plot.svg").read_text()
    )
    assert os.listdir(run) == ["step-00000008"] and len([*run.glob(f"*/{history.PREFIX}*")]) == 1


def test_the_time_lost(tmp_path):
    def save(at, step, **more):
        return HistoryEvent("save", at, step, stall=1, duration=5, **more)

    events = [
        *[HistoryEvent("start", 0), save(100, 1), save(201, 2, failure="full")],
        # Killed at some time after 206, and started again much later.
        *[HistoryEvent("start", 5000), HistoryEvent("resume", 5000, 1, duration=10), save(5110, 2)],
        HistoryEvent("end", 5141, 3, duration=0),
        *[HistoryEvent("start", 9000), HistoryEvent("resume", 9000, 2, duration=10), save(9110, 4)],
        HistoryEvent("end", 9115, 4, duration=5),
    ]
    file = HistoryFile(resolve(tmp_path))
    for event in events:
        file.add(event)
    file.write()
    found = engines.read_history(tmp_path)
    assert (found.running, found.stalled, found.resuming) == (206 + 141 + 115, 4, 20)
    assert (found.redone, found.perhaps_redone) == (100 + 30, 100)
    assert (found.lost_share, found.lost_share_at_most) == (154 / 462, 254 / (462 + 96))


def test_a_failure_is_recorded_and_the_record_fails_and_delays_no_save(tmp_path, monkeypatch):
    write, create, free, tried = LocalLocation.write, LocalLocation.create, threading.Event(), []

    def slow_and_failing(self, name, *args, **keywords):
        if name.startswith(history.PREFIX) and not tried:
            tried.append(name)
            assert free.wait(30)
            raise OSError(errno.EIO, "Input/output error")
        write(self, name, *args, **keywords)

    def full(self, name, *args, **keywords):
        if self.path().endswith("2"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(self, name, *args, **keywords)

    monkeypatch.setattr(LocalLocation, "write", slow_and_failing)
    monkeypatch.setattr(LocalLocation, "create", full)
    with engines.Checkpointer(tmp_path, on_failure="warn") as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {"w": torch.ones(1)})
            until(lambda: tried)
        free.set()
    failures = [event.failure for event in engines.read_history(tmp_path).events if event.kind == "save"]
    assert failures[::2] == [None, None] and "No space left" in failures[1]


def test_only_training_is_recorded(tmp_path):
    before = files(fill(tmp_path, {1: 0, 2: 0}))
    with engines.Checkpointer(tmp_path) as ckpt:
        ckpt.resume({"model": None})
    assert files(tmp_path) == before
    with engines.Checkpointer(tmp_path) as ckpt:
        for loaded, step in ((2, 3), (1, 4), (1, 2)):  # The second load is followed by no step back.
            ckpt.load({"model": None}, loaded)
            ckpt.save(step, {"model": 1})
    assert story(tmp_path)[5:-1] == [("resume", 2), ("save", 3), ("save", 4), ("resume", 1), ("save", 2)]


def test_the_record_is_bounded_and_stands_damage(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(history, "MAX_BYTES", 500)
    file = HistoryFile(resolve(tmp_path))
    for step in range(30):
        file.add(HistoryEvent("save", step, step, stall=0.5))
        file.write()
    (path,) = tmp_path.iterdir()
    assert path.stat().st_size <= 500 and story(tmp_path)[-2:] == [("save", 28), ("save", 29)]
    path.write_bytes(path.read_bytes().replace(b'"step":28', b'"step":\xff'))
    assert story(tmp_path)[-2:] == [("save", 27), ("save", 29)]
    path.unlink()
    assert "no history" in cli("history", tmp_path).err
    engines.save({}, tmp_path / "step-00000007")
    assert "No job has left its timings" in cli("history", tmp_path).out


def test_pruning_the_folder_in_which_the_record_rests_keeps_the_record(tmp_path, cli):
    before = story(fill(tmp_path, {1: 0}))
    engines.save({}, tmp_path / "step-00000002")
    cli("prune", tmp_path, "--keep-last", 1)
    assert story(tmp_path) == [*before, ("save", 2)] and not (tmp_path / "step-00000001").exists()


def test_in_an_object_store(s3):
    for step in (1, 2):
        with engines.Checkpointer(s3.url, storage_options=s3.options, keep_last=1) as ckpt:
            ckpt.resume({"n": 0})
            ckpt.save(step, {"n": step})
    kinds = [kind for kind, _ in story(s3.url, storage_options=s3.options)]
    assert kinds == ["start", "save", "end", "start", "resume", "save", "end"]
    assert all("step-00000002/" in key for key in s3.keys())  # noqa: SIM118
