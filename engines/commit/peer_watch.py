"""How the writers of one save keep track of each other: through files alone, so that they outlive the job."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Collection

from engines.catalog import liveness
from engines.catalog.liveness import Heartbeat, HeartbeatReader, Identity
from engines.commit.spec import SaveSpec
from engines.format import names
from engines.runtime.control import Failure
from engines.runtime.waiting import Ticker, polls

_FIRST_BEAT_SECONDS = 30.0
_ORPHAN_START_SECONDS = 2.0
_RANKS_A_SECOND = 1500


class PeerWatch:
    """Beats for this rank, and gives the save up if a rank that it depends on fails, dies or stalls."""

    def __init__(self, ticket: SaveSpec) -> None:
        self._ticket, self._folder, self._who = ticket, ticket.folder, Identity.own()
        self._pulses = {
            rank: HeartbeatReader(self._folder, self._marker("beat", rank)) for rank in ticket.site.peers
        }
        self.finished: set[int] = set()
        """Ranks whose receipts are in: nothing that happens to them matters any more."""
        self._interval = max(liveness.BEAT_SECONDS, ticket.site.size / _RANKS_A_SECOND)
        self._silence = max(liveness.SILENCE_SECONDS, 5 * self._interval)
        self._lock = threading.Lock()
        self._ticker: Ticker | None = None

    def _marker(self, kind: str, rank: int | None = None) -> str:
        return names.marker(self._ticket.id, kind, rank)

    def start(self) -> None:
        self._beat()
        self._ticker = Ticker(self._tick, self._interval)

    def stop(self) -> None:
        if self._ticker is not None:
            self._ticker.stop()

    def _beat(self) -> None:
        beat = Heartbeat(self._who, self._ticket.id, time.time(), self._ticket.control.progress)
        self._folder.write(self._marker("beat", self._ticket.rank), beat.encode())

    def _tick(self) -> None:
        with contextlib.suppress(OSError):
            self._beat()
        if failure := self.trouble(beating=True):
            self._ticket.control.abandon(failure)

    def reported(self) -> Failure | None:
        try:
            return Failure.decode(self._folder.read(self._marker("failed"), 1 << 16))
        except FileNotFoundError:
            return None

    def trouble(self, *, beating: bool = False) -> Failure | None:
        """`beating` is for the heartbeat's own thread, which must not fall silent while it looks."""
        if not self._pulses:
            return None
        for rank in self._pulses:
            if rank not in self.finished and (cause := self._fate(rank)):
                # A writer posts its receipt, or its failure, before it goes.
                if self._ticket.coordinates and self._folder.exists(self._marker("receipt", rank)):
                    continue
                return self.reported() or Failure(rank, cause, self._folder.path(), inferred=True)
            # Looking at thousands of ranks on slow storage takes longer than a beat may be late.
            if beating and rank % 64 == 63:
                self._beat()
        return self.reported()

    def _fate(self, rank: int) -> str | None:
        """What has put an end to a rank's writer, if anything has."""
        with self._lock:
            pulse = self._pulses[rank]
            pulse.look()
        if pulse.beat is None:
            alive = self._ticket.site.peers[rank].alive()
            patience = {True: self._ticket.timeout, False: _ORPHAN_START_SECONDS, None: _FIRST_BEAT_SECONDS}
            return "its writer never started" if pulse.silent > patience[alive] else None
        alive = pulse.beat.who.alive()
        if alive is False:
            return "its writer process died"
        if not pulse.present and pulse.silent > self._interval:
            return "its writer gave up"
        if alive is None and pulse.silent > self._silence:
            return f"its heartbeat stopped for {pulse.silent:.0f} s"
        if pulse.stalled > self._ticket.timeout + 2 * self._interval:
            return f"its writer made no progress for {self._ticket.timeout:g} s (checkpoint.timeout)"
        return None

    def report(self, failure: Failure) -> Failure:
        """Tell the others, and return the failure that was reported first."""
        with contextlib.suppress(OSError):
            if self._pulses:
                with contextlib.suppress(FileExistsError):
                    self._folder.write(self._marker("failed"), failure.encode(), exclusive=True)
                if failure.inferred:
                    return self.reported() or failure
        return failure

    def leave(self) -> None:
        """Tell the coordinator that this rank knows of the failure, and will touch the folder no more."""
        with contextlib.suppress(OSError):
            self._folder.delete(self._marker("beat", self._ticket.rank))
        with contextlib.suppress(OSError):
            if self._folder.exists(self._marker("pending")):
                self._folder.write(self._marker("left", self._ticket.rank), b"")

    def await_departures(self, excused: Collection[int]) -> None:
        """Give the others a while to read why the save failed, before its files are cleared."""
        staying = set(self._pulses)
        for waited in polls(0.002):
            self._ticket.control.progress += 1
            listing = set(self._folder.names())
            # A rank with no heartbeat is late, or can write nothing. On a full disk none can, nor could we.
            grace = _ORPHAN_START_SECONDS if self._marker("failed") in listing else self._interval
            staying = {
                rank
                for rank in staying
                if self._marker("left", rank) not in listing
                and not self._fate(rank)
                and not (rank in excused and waited > self._interval)
                and (self._marker("beat", rank) in listing or waited < grace)
            }
            if not staying or waited > self._silence:
                return
