"""The real planning, commit and load planning of jobs far larger than this machine, without their data."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from engines.bench.harness.disk import fsync, remove
from engines.bench.harness.settings import BenchError
from engines.bench.suites.large_model import JobLayout
from engines.bench.suites.simulated_ranks import TIMEOUT, Coordinator, Crowd, plan
from engines.bench.suites.simulated_store import Bucket, SimulatedStore
from engines.catalog.lease import Lease
from engines.catalog.liveness import Identity
from engines.catalog.retention import Retention
from engines.commit.board import Board
from engines.commit.spec import FolderGroup
from engines.commit.ticket import Ticket
from engines.config import CheckpointConfig
from engines.format import manifest, names
from engines.format.checksums import digest
from engines.format.documents import dump
from engines.format.manifest import Part, Summary
from engines.loading.loader import StateLoader
from engines.ranks.team import Team
from engines.reader.plan import Wanted
from engines.reader.session import Session
from engines.reader.source import SavedFiles
from engines.reader.transfer import ReadOptions
from engines.runtime.gc_pause import gc_paused
from engines.saving.planner import Findings
from engines.state.capture import Capture
from engines.storage.local import LocalLocation
from engines.storage.location import Location

_JOB = "0" * 8


class Job:
    """Each step is prepared, untimed, by a method that returns the call to be timed."""

    def __init__(self, layout: JobLayout, folder: str, latency: float) -> None:
        self._layout, self._crowd, self._state = layout, Crowd(layout), layout.state(0)
        self._other = JobLayout(layout.world * 3 // 4, layout.layers, hybrid=False)
        self._directory, self._saved = LocalLocation(os.path.join(folder, "saves")), LocalLocation(folder)
        self.bucket = Bucket()
        self._store, self._sequence = SimulatedStore(self.bucket), 0
        self._leases = [Lease(place, _JOB, TIMEOUT) for place in (self._directory, self._store)]
        self.plan()()
        self._write_for_loads()
        self.commit()()
        self.store_commit()()
        self.bucket.latency = latency

    def close(self) -> None:
        for lease in self._leases:
            lease.release()
        remove(self._saved.path())

    def plan(self) -> Callable[[], None]:
        def run() -> None:
            with gc_paused():
                coordinator = Coordinator(self._layout.world, self._crowd.exchanges)
                self._planner, self._plan = plan(coordinator, self._state)

        return run

    def commit(self) -> Callable[[], None]:
        """From the call of `save`, with every other rank's receipt in, until the save before is removed."""
        folder_name, files = self._next_save()
        folder = Path(self._directory.path(folder_name))
        folder.mkdir()
        for name in files:
            (folder / name).touch()
        fsync(str(folder))
        return self._committing(self._directory, folder_name)

    def store_commit(self) -> Callable[[], None]:
        """The same in an object store."""
        folder_name, files = self._next_save()
        self._store.child(folder_name).files.update(dict.fromkeys(files, b""))
        return self._committing(self._store, folder_name)

    def _next_save(self) -> tuple[str, list[str]]:
        """Its folder's name, and what the other ranks have put there."""
        self._sequence += 1
        save, files = names.save_id(self._sequence, _JOB), []
        for rank in range(1, self._layout.world):
            files += [names.marker(save, "beat", rank), names.table_file(save, rank)]
            files.append(names.data_file(save, rank, 0, "safetensors"))
        return names.step_folder(self._sequence), files

    def _committing(self, directory: Location, folder_name: str) -> Callable[[], None]:
        world, summary, board = self._layout.world, self._summary(self._sequence), Board()
        for rank in range(1, world):
            board.post_receipt(_placeholder(rank))
        peers = dict.fromkeys(range(1, world), Identity("another machine", "", 1, ""))
        site = FolderGroup(directory, 0, world, peers, True, _JOB, Retention(1))
        others = [dump(self._planner.look(Capture(self._state)))] * (world - 1)
        team = Team(TIMEOUT, Coordinator(world, [others]))

        def run() -> None:
            with gc_paused():
                capture = Capture(self._state)
                found = team.agree("save", self._planner.look(capture), self._planner.judge, Findings)
                if found.replan:
                    raise BenchError("The planner did not keep its plan for an unchanged state.")
                planned = self._planner.plan(capture, found, notes={}, omitted=[])
                body = planned.manifest_body()
            ticket = Ticket(
                id=summary.id,
                rank=0,
                site=site,
                folder_name=folder_name,
                files=[],
                per_rank=planned.per_rank,
                summary=summary,
                body=body,
                timeout=TIMEOUT,
                board=board,
            )
            with ticket.begin() as transaction:
                transaction.commit()

        return run

    def load(self) -> Callable[[], None]:
        return self._loading(self._layout)

    def reshard(self) -> Callable[[], None]:
        return self._loading(self._other)

    def _loading(self, layout: JobLayout, needed: set[int] | None = None) -> Callable[[], None]:
        """With `needed`, it only notes there whose piece tables it would read."""
        state = layout.state(layout.world // 5)
        tensors = len(Capture(state).tensors)

        def run() -> None:
            loader = StateLoader(Team(TIMEOUT), CheckpointConfig(), state, strict=False, optional=())
            with (
                gc_paused(),
                contextlib.closing(Session(SavedFiles([self._saved]), ReadOptions())) as session,
            ):
                reads = loader.match(session).plan.reads
                if len(reads) != tensors:
                    raise BenchError(f"The load plans {len(reads)} reads for {tensors} tensors.")
                wanted = Wanted(session.source, reads)
                if needed is not None:
                    needed.update(wanted.ranks)
                else:
                    session.fetch_tables(wanted.ranks)
                    wanted.blocks(session.transfer.block_size)

        return run

    def _write_for_loads(self) -> None:
        """The real manifest, and the real piece tables of those ranks that the two loads read."""
        summary, body = self._summary(0), self._plan.manifest_body()
        parts = [_placeholder(rank) for rank in range(self._layout.world)]
        self._saved.write(names.MANIFEST, manifest.encode(summary, parts, body))
        needed: set[int] = set()
        for layout in (self._layout, self._other):
            self._loading(layout, needed)()
        for rank in needed:
            data, size = self._crowd.piece_table(rank, summary.id)
            self._saved.write(names.table_file(summary.id, rank), data)
            parts[rank] = Part(rank, len(data), digest(data), size)
        data = manifest.encode(summary, parts, body)
        self._saved.write(names.MANIFEST, data)
        self.facts = {"manifest": len(data), "tensor_bytes": summary.tensor_bytes, "tables_read": len(needed)}

    def _summary(self, step: int) -> Summary:
        save, world = names.save_id(step, _JOB), self._layout.world
        return Summary(save, step, time.time(), "simulation", world, self._plan.tensor_bytes)


def _placeholder(rank: int) -> Part:
    return Part(rank, 250_000, "0" * 16, 200_000_000)
