"""Writing a job's history. Callers only add to a queue, and a thread of its own does the rest."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import math
import threading
import time
from typing import NamedTuple

from engines.catalog.history import HistoryEvent, HistoryFile
from engines.format.manifest import Summary
from engines.saving.handle import Unstarted
from engines.saving.run import SaveRun
from engines.storage.location import Location

log = logging.getLogger("engines")
_SETTLE_SECONDS = 0.05
"""After a save's end, for the trainer to get going again and to finish counting its stall."""
_PAUSE_SECONDS = 1.0
_CLOSING_SECONDS = 10.0
_MOST_METRICS, _LONGEST_TEXT = 32, 500


class _Save(NamedTuple):
    run: SaveRun | Unstarted
    summary: Summary | None
    time: float


class HistoryWriter:
    """Rank 0's. It writes nothing until the job shows that it trains, by a save or by `maybe_save`."""

    def __init__(self, directory: Location, timeout: float) -> None:
        self._file, self._timeout = HistoryFile(directory.within(0)), min(timeout, _CLOSING_SECONDS)
        self._held = [HistoryEvent("start", time.time())]
        """What is written only if the job goes on to train."""
        self._saves: collections.deque[_Save] = collections.deque()
        self._events: collections.deque[HistoryEvent] = collections.deque()
        self._committed: list[SaveRun | Unstarted] = []
        """Those that a tier may yet persist."""
        self._newest: str | None = None
        self._reached: tuple[int, float] | None = None
        self._last_step = -1
        self._thread: threading.Thread | None = None
        self._woken, self._closing = threading.Event(), threading.Event()
        self._training, self._worked = False, True

    def loaded(self, step: int, duration: float) -> None:
        resume = HistoryEvent("resume", time.time() - duration, step, duration=round(duration, 6))
        self._held = [*(event for event in self._held if event.kind == "start"), resume]

    def reached(self, step: int) -> None:
        """From `maybe_save`, at every step."""
        self._reached = step, time.time()
        if self._held and self._held[-1].kind == "resume":
            self._trains_at(step)
            self._wake()
        self._last_step = step

    def saving(self, run: SaveRun | Unstarted, summary: Summary | None, started: float) -> None:
        """`started` is by `time.perf_counter`. A save that could not be started has no summary."""
        self._trains_at(run.step or 0)
        self._saves.append(_Save(run, summary, time.time() - (time.perf_counter() - started)))
        self._last_step = run.step or 0
        self._wake()

    def close(self) -> None:
        """Once all saves have ended. Storage that does not answer is not waited for long."""
        if not self._training:
            return
        self._closing.set()
        self._woken.set()
        if self._thread is None:
            self._run()
        else:
            self._thread.join(self._timeout)

    def _trains_at(self, step: int) -> None:
        held, self._held = self._held, []
        # A load in the middle of a job is a resume only if training then goes back.
        if not self._training or step <= self._last_step:
            self._events.extend(held)
        self._training = True

    def _wake(self) -> None:
        self._woken.set()
        if self._thread is None:
            with contextlib.suppress(RuntimeError):  # No thread can be started during the exit.
                thread = threading.Thread(target=self._run, name="zero-ckpt-history", daemon=True)
                thread.start()
                self._thread = thread

    def _run(self) -> None:
        written = -math.inf
        while not self._closing.is_set():
            # After a write that has failed, the next event brings the next try.
            self._woken.wait(_PAUSE_SECONDS if self._file.is_behind and self._worked else None)
            self._woken.clear()
            if self._saves and not (self._file.is_behind and self._worked):
                self._saves[0].run.outcome.ended.wait()
            if self._closing.wait(_SETTLE_SECONDS):
                break
            self._collect()
            if time.monotonic() - written >= _PAUSE_SECONDS:
                self._worked, written = self._write(), time.monotonic()
            if self._saves:
                self._woken.set()
        self._collect()
        now = time.time()
        step, at = self._reached or (None, now)
        self._file.add(HistoryEvent("end", now, step, duration=round(max(0, now - at), 6)))
        if self._newest is None or not self._write(self._newest):
            self._write()

    def _collect(self) -> None:
        while self._events:
            self._file.add(self._events.popleft())
        while self._saves and self._saves[0].run.outcome.ended.is_set():
            save = self._saves.popleft()
            self._file.add(_event_of(save))
            if save.run.duration is not None:
                self._committed.append(save.run)
        runs, self._committed = self._committed, []
        for run in runs:
            if run.copy is None or run.copy.persisted:
                self._newest = run.path.rstrip("/").rpartition("/")[2]
            elif not run.copy.done():
                self._committed.append(run)
            elif (error := run.copy.outcome.error) is not None:
                self._file.add(HistoryEvent("persist", time.time(), run.step, failure=_text(error)))

    def _write(self, folder_name: str | None = None) -> bool:
        try:
            if self._file.is_behind:
                self._file.write(folder_name)
        except Exception as error:  # The saves say what is wrong with the storage.
            log.debug("The history is not written for now: %s", error)
            return False
        return True


def _event_of(save: _Save) -> HistoryEvent:
    run, summary = save.run, save.summary
    metrics = itertools.islice(summary.metrics.items() if summary else (), _MOST_METRICS)
    return HistoryEvent(
        "save",
        save.time,
        run.step,
        id=summary.id if summary else None,
        stall=round(run.stall, 6),
        duration=None if run.duration is None else round(run.duration, 6),
        nbytes=summary.tensor_bytes if summary else None,
        world_size=summary.world_size if summary else None,
        metrics={_text(name): value for name, value in metrics},
        failure=_text(run.outcome.error) if run.duration is None and run.outcome.error else None,
    )


def _text(text: object) -> str:
    return str(text)[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
