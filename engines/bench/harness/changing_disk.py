"""A local folder whose speed follows a timetable, and that answers nothing at all during an outage."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

from engines.bench.harness.slow_disk import SlowWriter, link_of
from engines.storage.local import LocalLocation
from engines.storage.location import FileWriter


class Phase(NamedTuple):
    seconds: float
    rate: int | None
    """In bytes a second. `None` is an outage."""


@dataclass
class Timetable:
    """It travels to a writer process with each save, and the monotonic clock is the same there."""

    phases: list[Phase]
    start: float | None = None
    """Until it is set, and after the last phase, the folder is as fast as its disk."""

    def phase_at(self, moment: float) -> int | None:
        if (end := self.start) is not None:
            for index, phase in enumerate(self.phases):
                if moment < (end := end + phase.seconds):
                    return index
        return None

    def await_rate(self) -> int:
        """Block during an outage."""
        while (index := self.phase_at(time.monotonic())) is not None:
            if (rate := self.phases[index].rate) is not None:
                return rate
            time.sleep(0.05)
        return 0


def changing(timetable: Timetable) -> contextlib.AbstractContextManager[Any]:
    """Local folders that are opened in the block follow the timetable from then on."""
    return mock.patch("engines.storage.resolve.LocalLocation", functools.partial(_ChangingFolder, timetable))


def _after_outage(method: Callable[..., Any]) -> Any:
    def call(self: _ChangingFolder, *arguments: Any, **options: Any) -> Any:
        self.timetable.await_rate()
        return method(self, *arguments, **options)

    return call


class _ChangingFolder(LocalLocation):
    def __init__(self, timetable: Timetable, folder: str, **options: Any) -> None:
        super().__init__(folder, **options)
        self.timetable = timetable

    names = _after_outage(LocalLocation.names)
    size = _after_outage(LocalLocation.size)
    read = _after_outage(LocalLocation.read)
    write = _after_outage(LocalLocation.write)
    delete = _after_outage(LocalLocation.delete)
    make = _after_outage(LocalLocation.make)
    sync = _after_outage(LocalLocation.sync)

    def create(self, *arguments: Any, **options: Any) -> FileWriter:
        self.timetable.await_rate()
        return _ChangingWriter(super().create(*arguments, **options), self.timetable)


class _ChangingWriter(SlowWriter):
    def __init__(self, file: FileWriter, timetable: Timetable) -> None:
        super().__init__(file, link_of(0))
        self._timetable = timetable

    def write(self, offset: int, data: memoryview) -> None:
        self._link = link_of(self._timetable.await_rate())
        super().write(offset, data)
