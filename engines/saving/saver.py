"""The foreground of a save: capture the state, agree with the other ranks, and hand it to the engine."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, cast

from engines.catalog.lease import Lease
from engines.commit.spec import Commit
from engines.commit.ticket import Ticket
from engines.compression.registry import check_setting
from engines.config import CheckpointConfig
from engines.errors import CheckpointError, DirectoryInUse, SaveFailed
from engines.format import names
from engines.format.manifest import Summary
from engines.frozen_weights import FrozenWeights
from engines.ranks.team import Team
from engines.runs.tier_pins import TierPins
from engines.runtime import exit
from engines.runtime.control import Control
from engines.runtime.gc_pause import gc_paused
from engines.saving.choice import EngineChoice
from engines.saving.destination import Destination
from engines.saving.forecast import forecast
from engines.saving.handle import SaveHandle, Unstarted
from engines.saving.history import HistoryWriter
from engines.saving.opening import Opener
from engines.saving.places import Places
from engines.saving.planner import Findings, SavePlan
from engines.saving.queue import SaveQueue
from engines.saving.request import SaveRequest
from engines.saving.retention_warnings import RetentionWarnings
from engines.saving.run import SaveRun, Work
from engines.saving.tickets import complete_ticket, specs_for, writer_details
from engines.staging.snapshot import CheckedSnapshot, Snapshot
from engines.state.interrupted_steps import watch_steps
from engines.state.renaming import RenameRecord
from engines.storage.location import Location
from engines.tiers.inheritance import find_left
from engines.tiers.manager import TierManager


class _Unreachable(Exception):
    """Under `on_failure: warn`, storage failed while the destination was being taken."""

    def __init__(self, failure: SaveFailed) -> None:
        self.failure = failure


class Saver:
    """Without a `directory`, each request names a folder of its own."""

    def __init__(
        self, config: CheckpointConfig, directory: Location | None, find_team: Callable[[], Team]
    ) -> None:
        self._config, self._directory, self._find_team = config, directory, find_team
        check_setting(config.compression)
        self.choice = EngineChoice(config)
        self.frozen = FrozenWeights() if config.trainable_only else None
        self.base: Commit | None = None
        """The last checkpoint that was saved, or else the first that was loaded."""
        self.renames = RenameRecord()
        self._warnings = RetentionWarnings()
        self._goes_on = config.on_failure == "warn"
        self._last: SaveHandle | None = None
        """Under `on_failure: warn`, the one save whose failure is raised, at the end."""
        self.queue = SaveQueue(self.choice)
        self._tiers = TierManager(config.compression)
        self.places = Places(config, directory, self.choice, self._tiers)
        self.pins = TierPins(config.compression, self._tiers.is_open, self._tiers.inherited)
        self.last_loaded: Summary | None = None
        """Until the next save, which may be of the same step."""
        self._history = None if directory is None else HistoryWriter(directory, config.timeout)
        self._team: Team | None = None
        self._opener: Opener | None = None
        self._used = self._closed = False
        self._closing_lock = threading.RLock()
        self._turn = threading.RLock()
        """Threads share one plan, which must not change between its making and its use."""
        self._pid = os.getpid()
        watch_steps()
        exit.at_exit(self._at_exit)

    @property
    def team(self) -> Team:
        """Collective the first time. Not settled before, so that the process group may be started later."""
        if self._closed or os.getpid() != self._pid:
            raise CheckpointError(
                "This Checkpointer is closed, or belongs to another process. Make a new one."
            )
        if self._team is None:
            team = self._find_team()
            self.choice.agree(team)
            self._team = team
            if team.rank:
                self._history = None
        return self._team

    @property
    def is_unused(self) -> bool:
        """Whether it is open, and has been asked neither to save nor to prepare."""
        return not (self._used or self._closed)

    @property
    def is_alone(self) -> bool:
        """Unlike `team`, this is never collective."""
        return (self._team or self._find_team()).size == 1

    @property
    def _will_save(self) -> bool:
        """A job that only resumes from a directory must not take it from the job that writes there."""
        config = self._config
        return bool(
            config.every_steps or config.every_seconds or config.max_overhead or config.save_on_signal
        )

    def note_load(self, summary: Summary, duration: float) -> None:
        self.last_loaded = summary
        if self._history is not None:
            self._history.loaded(summary.step or 0, duration)

    def note_step(self, step: int) -> None:
        if self._history is not None:
            self._history.reached(step)

    def save(self, request: SaveRequest) -> SaveHandle:
        team = self.team
        with self._turn:
            self.queue.drain(leave=self.choice.engine.max_in_flight - 1)
            engine = self.choice.engine
            try:
                with gc_paused():
                    run, handle = self._launch(request, team)
            except BaseException as error:
                engine.ended(None)  # It may have made a proposal, and will get no `write`.
                if not isinstance(error, _Unreachable):
                    raise
                self._last = self._unstarted(request, error.failure)
                return self._last
            self._last = handle if self._goes_on else None
            if engine.asynchronous:
                run.await_release()
            else:
                run.await_reads(run.outcome.ended)
                if not self._goes_on:
                    handle.wait()
            self._warnings.give()
            return handle

    def _unstarted(self, request: SaveRequest, failure: SaveFailed) -> SaveHandle:
        name = "" if request.step is None else names.step_folder(request.step)
        path = self.places.locations(request.folder)[0].path(name)
        save = Unstarted(request.step, path, stall=time.perf_counter() - request.started)
        failure.__cause__ = failure.__context__ = None  # Their frames hold the state.
        save.outcome.end(failure.with_traceback(None))
        if self._history is not None:
            self._history.saving(save, None, request.started)
        return SaveHandle(save)

    def prepare(self, request: SaveRequest) -> None:
        self._prepare(request, asked=True)
        self._used = True

    def prepare_unasked(self, state: Any) -> None:
        """Collective. It raises no earlier failure, and a lone rank takes its folders in the background."""
        self._prepare(SaveRequest(state), asked=False)

    def prepare_memory(self, objects: Iterable[object]) -> None:
        """For a state with these modules, optimizers and tensors, without a word to the other ranks."""
        team, config = self._team or self._find_team(), self._config
        # Otherwise the engine may yet change, or it is not known which ranks will write.
        if team.size == 1 or ((self._team or not config.fallback) and config.data_parallel == "replica"):
            with self._turn:
                if self.queue.idle:
                    snapshot = forecast(objects, team.size, trainable_only=config.trainable_only)
                    self.queue.warm(snapshot, functools.partial(self._get_ahead, team))

    def _prepare(self, request: SaveRequest, *, asked: bool) -> None:
        team = self.team
        with self._turn:
            if asked or team.size > 1:
                self.queue.drain()
            elif not self.queue.idle:
                return  # It is at it already, and training is not to wait for that.
            with gc_paused():
                plan, _ = self._plan(request, team, saving=False, asked=asked)
            snapshot = Snapshot(plan.layouts, plan.sources, Control())
            snapshot.end()
            self.queue.warm(snapshot, functools.partial(self._get_ahead, team))

    def _get_ahead(self, team: Team) -> None:
        """On the save's thread, which every save and load waits for. Exchanges cannot be held there."""
        writer_details()
        if team.size > 1 or self._directory is None or self.places.taken or not self._will_save:
            return
        # Another Checkpointer of this process may be saving there, and would lose its lease.
        if not any(map(Lease.is_held_here, self.places.locations())):
            self.places.take(team)

    def persist_resumed(self, step: int) -> None:
        """Collective, after a resume: persist a step that only the tiers hold, and restore its replicas."""
        tier, places = self.choice.engine.tier(), self.places
        if tier is None or places.taken:
            return
        with self._tiers.inheriting(step):
            if left := find_left(self.team, places.locations(), step, places.damaged, tier.replicas):
                taken = places.take(self.team)
                if copy := self._tiers.inherit(left, self.team, taken.groups, frozenset(taken.damaged)):
                    self.choice.engine.ended(copy)

    def _launch(self, request: SaveRequest, team: Team) -> tuple[SaveRun, SaveHandle]:
        self._used = True
        plan, agreed = self._plan(request, team, saving=True)
        destination = cast(Destination, self.places.taken)
        # Nothing waits for the engine then, so what only the manifest needs is left to the save's thread.
        late = [group.shared_by_all for group in destination.groups] == [True] and bool(plan.fences)
        late = late and all(layout.deferred for layout in plan.layouts)
        if plan.count_not_finite is not None and not late:
            request.nan_tensors, request.inf_tensors = plan.count_not_finite(None)
        spec, *onward = specs_for(request, plan, destination, team, self.choice.name, with_body=not late)
        spec.replicated = self._tiers.needed
        # Never in a tier, which the trainer may be waiting for.
        (onward[0] if onward else spec).compression = self._config.compression
        copy = self._tiers.copy_for(spec, onward[0], team) if onward else None
        snapshot = CheckedSnapshot(
            plan.layouts, plan.sources, spec.control, plan.capture.before_copy, plan.capture.checks
        )
        base = self.base if self._config.incremental else None
        status = team.status_of(spec.id, coordinator=spec.site.coordinator, members=spec.site.size)
        ticket = Ticket(
            **vars(
                replace(spec, base=base, await_turn=self.queue.turn(snapshot, spec.control), board=status)
            ),
            agreed=agreed,
            onward=Ticket(**vars(onward[0])) if onward else None,
            replica=copy,
            _guard=snapshot.guard,
        )
        if not ticket.site.shared_by_all:
            destination.damaged.add(ticket.id)  # Until every node is known to have it.
        warns = team.rank == 0 and self._directory is not None
        if warns and self._directory is not None and not self.places.has_loaded:
            self._warnings.see_start(request.step or 0, self._directory, destination.earlier_steps)

        def complete() -> None:
            if late:
                complete_ticket(ticket, plan, snapshot.streams)
            if warns:
                self._warnings.see(ticket.summary)

        # First, since a Ctrl-C while threads start must not leave a save that nothing will end.
        self.queue.start_threads()
        run = SaveRun(ticket, snapshot, copy, status, request.started, self._tiers.replication_for(spec))
        handle = SaveHandle(run)
        work = Work(
            engine=self.choice.engine,
            snapshot=snapshot,
            ticket=ticket,
            fences=plan.fences,
            first=[complete] if late else [],
            on_end=functools.partial(self._ended, ticket),
            on_commit=request.on_commit and functools.partial(request.on_commit, handle),
            job_is_ending=lambda: self.queue.flushing,
        )
        self.queue.launch(run, work)
        self.last_loaded = None
        # An import is no part of a run.
        if self._history is not None and "imported_from" not in (request.notes or {}).get("model", {}):
            self._history.saving(run, spec.summary, request.started)
        if not late:
            complete()
        return run, handle

    def _plan(
        self, request: SaveRequest, team: Team, *, saving: bool, asked: bool = True
    ) -> tuple[SavePlan, Any]:
        """Also takes the destination, and gives what the engine decided."""
        places = self.places
        opener = self._opener = self._opener or Opener(
            self._config, team, self._tiers, self.frozen, asynchronous=self.choice.engine.asynchronous
        )
        capture, omitted, agreed = opener.open(
            request,
            self.choice.engine,
            places.taken,
            saving=saving,
            first=self.raise_unreported if asked else None,
        )
        if asked or (team.size > 1 and self._will_save):
            if agreed.needs_destination or places.taken is None:
                places.release()
                self._take_destination(request, team, saving=saving)
            places.pass_on_damage()
        notes = self.renames.added_to(request.notes or {}, request.state)
        plan = opener.planner.plan(capture, cast(Findings, agreed.findings), notes=notes, omitted=omitted)
        return plan, agreed.engine

    def _take_destination(self, request: SaveRequest, team: Team, *, saving: bool) -> None:
        try:
            self.places.take(team, request.folder)
        except SaveFailed as error:
            # No later save would fare better against another job, or against a folder that is refused.
            if saving and self._goes_on and error.rank is not None and not isinstance(error, DirectoryInUse):
                raise _Unreachable(error) from None
            raise

    def _ended(self, ticket: Ticket, commit: Commit | None) -> None:
        if commit is not None:
            self.base = commit
            self.places.committed(commit.id)
            self._tiers.drop_unused_replicas(ticket.spare)

    def raise_unreported(self) -> None:
        """Under `on_failure: warn` they are only let go of. Each was logged as it happened."""
        while True:
            try:
                self.queue.raise_unreported()
                self._tiers.raise_unreported()
                break
            except SaveFailed:
                if not self._goes_on:
                    raise
        self.queue.raise_flush_error()

    def _raise_at_the_end(self) -> None:
        self.raise_unreported()
        if self._last is not None and (failure := self._last.error):
            self._last = None
            raise failure

    def wait(self) -> None:
        self.queue.drain()
        self.raise_unreported()
        self._warnings.give()

    def close(self, leaving: BaseException | None = None) -> None:
        """Finish all saves and give everything back. Raises a failure that nobody has been told of.

        `leaving` is the exception on its way out of a `with` block, which a failed save must not mask.
        """
        if os.getpid() != self._pid:
            return
        try:
            self._shut_down()
            exit.not_at_exit(self._at_exit)
            self._raise_at_the_end()
            if leaving is None:
                self._warnings.give()
        except CheckpointError as failure:
            if leaving is None or (isinstance(leaving, SystemExit) and not leaving.code):
                raise
            leaving.add_note(f"Also: {failure}")

    def close_unwatched(self) -> None:
        """The Checkpointer was dropped. A failure is kept for the exit, where it sets the status."""

        def close() -> None:
            self._shut_down()
            last_failed = self._last is not None and self._last.error is not None
            if not (self.queue.has_unreported or self._tiers.has_unreported or last_failed):
                exit.not_at_exit(self._at_exit)

        if os.getpid() == self._pid and not self._closed:
            # Not here: a collection can happen on any thread, also on one that this would wait for.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=close, name="zero-ckpt-close", daemon=True).start()

    def _at_exit(self, final: bool) -> None:
        """Until the exit is `final`, other threads and exit handlers may still save."""
        if final:
            self.close()
            return
        with self._closing_lock:
            self._finish()
        self._raise_at_the_end()

    def _finish(self) -> None:
        if not self._closed:
            self.queue.flush()
            self._tiers.flush()
            self.pins.wait()
        if self._team is not None:
            self._team.linger()

    def _shut_down(self) -> None:
        with self._closing_lock:
            if not self._closed:
                self._finish()
                self._closed = True
                self._tiers.close()  # First, since the engine may empty its tier.
                self.queue.close()
                if self._history is not None:
                    self._history.close()
                self._opener = None  # Its planner holds pinned memory.
                self.places.release()
