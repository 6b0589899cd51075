"""The one runner: it times entries in interleaved rounds, and then weighs each in a pass of its own."""

from __future__ import annotations

import contextlib
import gc
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from engines.bench.harness.job import progress, together
from engines.bench.harness.meters import Meters, metered
from engines.bench.harness.report import Row
from engines.bench.harness.settings import BenchError, Settings


class Entrant(ABC):
    """One row of a report. Every rank makes the same calls, and a `BenchError` fails this row alone."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.opened = contextlib.ExitStack()
        """Closed after the last round, and again after weighing."""

    def warm_up(self) -> None:  # noqa: B027
        """Called once, before the rounds."""

    @abstractmethod
    def measure(self) -> dict[str, float]:
        """One round's samples."""

    def weigh(self, meters: Meters) -> dict[str, float]:
        """Figures for memory. What is opened anew here counts too."""
        return {}

    def close(self) -> None:
        with noting_failure(self.row):
            together(self.opened.close)


def run_rounds(
    entries: Sequence[Entrant], settings: Settings, *, before_round: Callable[[], None] = lambda: None
) -> list[Row]:
    def weigh(entry: Entrant) -> None:
        with contextlib.closing(entry):
            entry.row.values |= entry.weigh(meters)

    with _old_objects_frozen():
        try:
            _each("preparing", entries, lambda entry: entry.warm_up())
            for number in range(1, settings.rounds + 1):
                before_round()
                # A new order each round and the same on each rank, so nobody always follows one neighbour.
                order = random.Random(number).sample(entries, len(entries))
                _each(f"round {number} of {settings.rounds}", order, lambda e: e.row.add(e.measure()))
        finally:
            for entry in entries:
                entry.close()
        if settings.memory:
            with metered(settings.device) as meters:
                _each("memory", [entry for entry in entries if entry.row.kind != "limit"], weigh)
    return [entry.row for entry in entries]


@contextlib.contextmanager
def noting_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except BenchError as error:
        row.error = row.error or str(error)


def _each(title: str, entries: Iterable[Entrant], call: Callable[[Entrant], None]) -> None:
    """An entry that fails drops out, and the others go on."""
    for entry in entries:
        if entry.row.error is None:
            progress(f"{title}: {entry.row.name}")
            gc.collect()  # Nobody is to pay for collecting another's garbage.
            with noting_failure(entry.row):
                call(entry)


@contextlib.contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Leaves what exists by now out of every collection, which keeps those between rounds short."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
