"""How one rank's writer keeps track of those that it depends on, and lets itself be seen.

Slow is not dead. A rank counts as failed only if it says so, if its trainer and its writer are known to be
gone, or if nothing has moved for `timeout`. A name that storage does not show is never taken as evidence.

While the board is attached, files are looked at only every few seconds, and only by a rank that waits, in
case another's writer has outlived its trainer. Such a writer rewrites its marker to show that it lives, its
piece table is its receipt, and the going of its marker tells it that the save has ended.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Collection

from engines.catalog import liveness
from engines.catalog.liveness import Heartbeat, HeartbeatReader, Identity
from engines.commit.spec import SaveSpec
from engines.errors import CheckpointError
from engines.format import documents, names, table
from engines.format.checksums import digest
from engines.format.manifest import Part
from engines.runtime.control import Failure
from engines.runtime.waiting import Ticker, polls
from engines.runtime.workers import Workers
from engines.storage import retry
from engines.storage.location import Location

log = logging.getLogger("engines")
CLEARED = "the folder was cleared by someone else while the save was being written"
_TICK_SECONDS = 0.25
_LOOK_SECONDS = 5.0
_PROBE_SECONDS = 2.0
_PROBES = 8
_START_SECONDS = 2.0
_DEPARTURE_SECONDS = 5.0
_READ_THREADS = 32
_REQUESTS_A_SECOND = 500
"""Of each kind, from all the ranks that wait for one coordinator together."""


class PeerWatch:
    """Does its looking on a thread, so that a writer's own waits touch no storage."""

    def __init__(self, ticket: SaveSpec) -> None:
        self._ticket, self._board, self._control = ticket, ticket.board, ticket.control
        self._folder = ticket.folder.within(0)  # The next tick is the retry.
        self.parts: dict[int, Part] = {}
        """The coordinator's receipts. Nothing that happens to these ranks matters any more."""
        self.waiting = False
        """Set while this rank has nothing to do but wait for the others."""
        self.trouble: Failure | None = None
        """For a rank that waits for the verdict: why none may come."""
        self._gone: set[int] = set()
        self._readers: dict[int, HeartbeatReader] = {}
        self._spacing = 0 if ticket.coordinates else ticket.site.size / _REQUESTS_A_SECOND
        # Some stores take only one write a second to a name.
        self._beat_seconds = max(1, min(liveness.BEAT_SECONDS, ticket.timeout / 4), self._spacing / 3)
        self._last: dict[str, float] = {}
        self._ticked = self._quiet = self._doubt = 0.0
        self._moved, self._noted, self._probed, self._hopeless = (0, 0), 0, 0, False
        self._ticker: Ticker | None = None

    def start(self, folder: Location | None = None) -> None:
        """Begin to watch, after marking the save in `folder` as unfinished."""
        if folder is not None:
            self._beat(folder)
        self._ticked = time.monotonic()
        self._last = dict.fromkeys(("beat", "note", "look", "probe"), self._ticked)
        self._ticker = Ticker(self._tick, max(_TICK_SECONDS, self._spacing / 4))

    def stop(self) -> None:
        if self._ticker is not None:
            self._ticker.stop()

    @property
    def awaited(self) -> list[int]:
        return [rank for rank in self._ticket.site.peers if rank not in self.parts]

    def reported(self) -> Failure | None:
        """What a writer that may have no board has left word of."""
        with contextlib.suppress(OSError):
            return Failure.decode(self._folder.read(self._marker("failed"), 1 << 16))
        return None

    def await_departures(self, failure: Failure) -> Collection[int]:
        """Give the others a while to learn of the failure. Returns those that may still write files."""
        staying = set(self._ticket.site.peers)
        excused = {failure.rank} if failure.inferred else set()
        self._last["look"] = -math.inf
        for waited in polls(0.002):
            self._control.progress += 1
            staying -= self._board.departures()
            if staying and (self._gone or not self._board.attached) and self._due("look", 1):
                listing = set(self._folder.names())
                staying = {
                    rank
                    for rank in staying
                    if self._marker("beat", rank) in listing
                    and names.table_file(self._ticket.id, rank) not in listing
                    and not (rank in self._gone and self._fate(rank))
                }
            if staying <= excused or waited > _DEPARTURE_SECONDS:
                break
        return staying - self.parts.keys()

    def _marker(self, kind: str, rank: int | None = None) -> str:
        return names.marker(self._ticket.id, kind, rank)

    def _due(self, what: str, seconds: float) -> bool:
        if due := time.monotonic() - self._last.get(what, -math.inf) >= seconds:
            self._last[what] = time.monotonic()
        return due

    def _beat(self, folder: Location) -> None:
        progress = liveness.HOPELESS if self._hopeless else self._control.progress
        beat = Heartbeat(Identity.own(), self._ticket.id, time.time(), progress)
        try:
            folder.write(self._marker("beat", self._ticket.rank), beat.encode())
        finally:
            self._last["beat"] = time.monotonic()

    def _tick(self) -> None:
        ticket, now = self._ticket, time.monotonic()
        # A long gap means that this process was suspended, and perhaps the others with it.
        passed, self._ticked = min(now - self._ticked, self._spacing + 1), now
        # The coordinator's beat is for other jobs, which must not take the save for a dead one's.
        beats = ticket.coordinates or not (self._board.attached or self.waiting)
        if beats and self._due("beat", self._beat_seconds):
            with contextlib.suppress(OSError):
                self._beat(self._folder)
        if not ticket.site.peers:
            return
        self._track_progress(passed)
        verdict = self._board.verdict()
        failure = (verdict and verdict.failure) or self._stall() or self._judge(passed)
        if failure and self.waiting and not ticket.coordinates:
            self.trouble = self.trouble or failure  # The manifest may be in place all the same.
        elif failure:
            self._control.abandon(failure)

    def _track_progress(self, passed: float) -> None:
        if self.waiting:
            self._control.progress += 1  # Its own watchdog is not to judge the others.
            moved = self._board.noted("moved"), len(self.parts)
            quiet = self._quiet + passed if moved == self._moved else 0.0
            if self._ticket.coordinates and self._quiet <= retry.WARN_SECONDS < quiet:
                log.warning(
                    "Still waiting for rank %s to write to %s: no progress for %.0f s of %g (timeout).",
                    *(
                        ", ".join(map(str, self.awaited[:16])),
                        self._folder.path(),
                        quiet,
                        self._ticket.timeout,
                    ),
                )
            self._moved, self._quiet = moved, quiet
        elif self._noted != self._control.progress and self._due("note", max(self._spacing, 1)):
            self._noted = self._control.progress
            self._board.note("moved")

    def _stall(self) -> Failure | None:
        ticket = self._ticket
        # Whoever knows more speaks first: the rank itself, then the coordinator.
        margin = (self._beat_seconds + 2) * (1 if ticket.coordinates else 2) + self._spacing
        if not self.waiting or self._quiet < ticket.timeout + margin or not (awaited := self.awaited):
            return None
        cause = f"its writer made no progress for {ticket.timeout:g} s (checkpoint.timeout)"
        return self._inferred(awaited[0], cause)

    def _judge(self, passed: float) -> Failure | None:
        if not (awaited := self.awaited):
            return None
        self._find_gone(awaited)
        gone = [rank for rank in awaited if rank in self._gone]
        if not (gone or not self._board.attached or self._quiet > self._ticket.timeout / 2):
            self._doubt = 0.0
            return self._look() if self.waiting and self._due("look", _LOOK_SECONDS + self._spacing) else None
        self._doubt += passed
        if not self._due("look", max(min(self._doubt / 2, self._beat_seconds), 0.5, self._spacing)):
            return None
        # One at a time is enough, since the save needs them all.
        rank = (gone or awaited)[0]
        cause = self._fate(rank)
        # After that, since a writer leaves its piece table or its failure before it goes.
        if (failure := self._look()) or cause is None or rank in self.parts:
            return failure
        return self.reported() or self._inferred(rank, cause)

    def _find_gone(self, awaited: list[int]) -> None:
        site = self._ticket.site
        self._gone.update(rank for rank in awaited if site.peers[rank].alive() is False)
        far = [rank for rank in awaited if rank in site.lifelines and rank not in self._gone]
        if far and self._due("probe", _PROBE_SECONDS + self._spacing):
            self._probed += _PROBES
            turn = {far[(self._probed + index) % len(far)] for index in range(_PROBES)}
            self._gone.update(rank for rank in turn if site.lifelines[rank].answers() is False)

    def _fate(self, rank: int) -> str | None:
        """What has put an end to a rank's writer, if anything has."""
        site = self._ticket.site
        reader = self._readers.setdefault(rank, HeartbeatReader(self._folder, self._marker("beat", rank)))
        earlier = reader.beat
        reader.look()
        beat = reader.beat
        if earlier and beat and earlier.progress != beat.progress:
            self._quiet = 0.0
        alive = beat.who.alive() if beat else None
        silent = alive is None and reader.silent > max(liveness.SILENCE_SECONDS, 3 * self._beat_seconds)
        if rank in self._gone:
            if not reader.present:
                return "it died, and has no writer" if reader.silent > _START_SECONDS else None
            if alive is False or (beat and beat.who == site.peers[rank]):
                return "its writer process died"
            return "it died, and its writer has fallen silent" if silent else None
        # The job is broken, and the rank's machine may be lost. The save stays open, but holds nobody up.
        self._hopeless = (
            silent and self._board.lost and not (rank in site.lifelines and site.lifelines[rank].answers())
        )
        if self._hopeless and self.waiting and not self._ticket.coordinates:
            return "the job has ended, and its writer has fallen silent"
        return None

    def _look(self) -> Failure | None:
        ticket = self._ticket
        if ticket.coordinates:
            listing = set(self._folder.names())
            if self._marker("failed") in listing or (self.waiting and self._marker("pending") not in listing):
                return self.reported() or Failure(ticket.rank, CLEARED, self._folder.path())
            self._read_tables([rank for rank in self.awaited if names.table_file(ticket.id, rank) in listing])
        elif not self.waiting:
            return self.reported()
        elif liveness.read_beat(self._folder, self._marker("beat", ticket.rank)) is None:
            return self.reported() or self._inferred(ticket.site.coordinator, "its writer gave up")
        return None

    def _read_tables(self, ranks: list[int]) -> None:
        def read(rank: int, _: int) -> None:
            with contextlib.suppress(CheckpointError):
                self.parts[rank] = read_part(self._folder, self._ticket.id, rank)

        self.parts.update({part.rank: part for part in self._board.receipts()})
        if ranks := [rank for rank in ranks if rank not in self.parts]:
            with Workers(min(len(ranks), _READ_THREADS), "receipts") as workers:
                workers.each(read, ranks)

    def _inferred(self, rank: int, cause: str) -> Failure:
        return Failure(rank, cause, self._folder.path(), inferred=True)


def read_part(folder: Location, save: str, rank: int) -> Part:
    """A rank's receipt, from the piece table that it puts in place once its data is durable."""
    name = names.table_file(save, rank)
    data = folder.read(name, documents.MAX_BYTES)
    files = table.decode(data, Part(rank, len(data), digest(data), 0), folder.path(name)).files
    return table.part_for(rank, data, [(file.size, file.frames) for file in files])
