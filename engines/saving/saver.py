"""The foreground of a save: capture the state, agree with the other ranks, and hand it to the engine."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, cast

from engines.catalog.lease import Lease
from engines.catalog.retention import Retention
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
from engines.saving.destination import Destination, Place
from engines.saving.domains import domain_of
from engines.saving.forecast import forecast
from engines.saving.handle import SaveHandle, Unstarted
from engines.saving.history import HistoryWriter
from engines.saving.planner import Findings, Planner, Report, SavePlan
from engines.saving.queue import SaveQueue
from engines.saving.request import SaveRequest
from engines.saving.retention_warnings import RetentionWarnings
from engines.saving.run import SaveRun, Work
from engines.saving.tickets import complete_ticket, specs_for, writer_details
from engines.staging.snapshot import CheckedSnapshot, Snapshot
from engines.state.capture import Capture
from engines.state.interrupted_steps import refuse_if_interrupted, watch_steps
from engines.state.recurring import Memo
from engines.state.renaming import RenameRecord
from engines.storage.location import Location
from engines.storage.resolve import resolve
from engines.tiers.inheritance import find_left
from engines.tiers.manager import TierManager


class Opening(NamedTuple):
    """The one exchange of a steady save. Each rank sends one, and gets back the sum of them all."""

    needs_destination: bool
    report: Report | None
    findings: Findings | None
    """The answer to the reports."""
    metrics: dict[str, float | None]
    """Rank 0's are used, or nodes with disks of their own would each keep another best checkpoint."""
    follows: int
    stopping: bool
    requires: list[str]
    """Features of the format. Any rank's need is the checkpoint's."""
    replicated: list[str]
    """The saves that the tiers must keep for their replicas. Rank 0 knows."""
    engine: Any
    """What `Engine.propose` returned, and in the answer `Engine.decide`."""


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
        self.damaged: set[str] = set()
        """Saves that loads have found damaged, and that the destination has not been told of yet."""
        self.base: Commit | None = None
        """The last checkpoint that was saved, or else the first that was loaded."""
        self.has_loaded = False
        self.renames = RenameRecord()
        self._warnings = RetentionWarnings()
        self._goes_on = config.on_failure == "warn"
        self._last: SaveHandle | None = None
        """Under `on_failure: warn`, the one save whose failure is raised, at the end."""
        self.queue = SaveQueue(self.choice)
        self._tiers = TierManager(config.compression)
        self.pins = TierPins(config.compression, self._tiers.is_open, self._tiers.inherited)
        self.last_loaded: Summary | None = None
        """Until the next save, which may be of the same step."""
        self._history = None if directory is None else HistoryWriter(directory, config.timeout)
        self._team: Team | None = None
        self._destination: Destination | None = None
        self._planner: Planner | None = None
        self._memo = Memo()
        self._used = self._saved = self._closed = False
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
    def is_saving(self) -> bool:
        """Whether this job has taken its destination."""
        return self._destination is not None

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

    def places(self, folder: Location | None = None) -> list[Place]:
        """Where saves go and loads look, fastest first."""
        if self._directory is None:
            return [Place(folder, Retention())] if folder else []
        config, best = self._config, self._config.keep_best
        rules = (best.metric, best.mode == "max", best.count, best.pending) if best else ()
        retention = Retention(config.keep_last, config.keep_every, *rules)
        places = [Place(self._directory, replace(retention, never_loaded=not self.has_loaded))]
        if tier := self.choice.engine.tier():
            retention = Retention(tier.keep_last, never_loaded=not self.has_loaded)
            places.insert(0, Place(resolve(tier.path).within(config.timeout), retention))
        return places

    def locations(self, folder: Location | None = None) -> list[Location]:
        return [place.location for place in self.places(folder)]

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
        path = self.locations(request.folder)[0].path(name)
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
        if team.size > 1 or self._directory is None or self._destination is not None or not self._will_save:
            return
        # Another Checkpointer of this process may be saving there, and would lose its lease.
        if not any(map(Lease.is_held_here, self.locations())):
            self._destination = self._take(team, None)

    def persist_resumed(self, step: int) -> None:
        """Collective, after a resume: persist a step that only the tiers hold, and restore its replicas."""
        tier = self.choice.engine.tier()
        if tier is None or self._destination is not None:
            return
        with self._tiers.inheriting(step):
            if left := find_left(self.team, self.locations(), step, self.damaged, tier.replicas):
                taken = self._destination = self._take(self.team, None)
                if copy := self._tiers.inherit(left, self.team, taken.groups, frozenset(taken.damaged)):
                    self.choice.engine.ended(copy)

    def _launch(self, request: SaveRequest, team: Team) -> tuple[SaveRun, SaveHandle]:
        self._used = True
        plan, agreed = self._plan(request, team, saving=True)
        destination = cast(Destination, self._destination)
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
        if warns and self._directory is not None and not self.has_loaded:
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
        config, engine = self._config, self.choice.engine
        purpose = f"save(step={request.step})" if saving else "prepare()"
        mode = config.snapshot if engine.asynchronous else "eager"
        planner = self._planner = self._planner or Planner(
            team,
            domain=domain_of(config.data_parallel, team.rank),
            incremental=config.incremental,
            defers=mode != "eager",
        )

        def add_up(openings: list[Opening]) -> Opening:
            return Opening(
                needs_destination=any(opening.needs_destination for opening in openings),
                report=None,
                findings=planner.judge([opening.report for opening in openings if opening.report]),
                metrics=openings[0].metrics,
                follows=openings[0].follows,
                stopping=any(opening.stopping for opening in openings),
                requires=sorted({feature for opening in openings for feature in opening.requires}),
                replicated=self._tiers.needed_now(),
                engine=engine.decide([opening.engine for opening in openings]) if saving else None,
            )

        with team.exchange(purpose) as exchange:
            if asked:
                self.raise_unreported()
            request.check()
            if saving:
                refuse_if_interrupted(request.state)
            capture = Capture(request.state, snapshot=mode, rank=team.rank, memo=self._memo)
            omitted = self.frozen.omit(capture, team, purpose) if self.frozen is not None else []
            own = Opening(
                needs_destination=not (self._destination and self._destination.held and not request.folder),
                report=planner.look(capture),
                findings=None,
                metrics={} if team.rank else dict(request.metrics or {}),
                follows=request.follows,
                stopping=request.stopping,
                requires=sorted(capture.requires),
                replicated=[],
                engine=engine.propose() if saving else None,
            )
            agreed = exchange.agree(own, add_up, Opening)
        request.metrics, request.follows, request.stopping = agreed.metrics, agreed.follows, agreed.stopping
        found = cast(Findings, agreed.findings)
        request.nan_tensors, request.inf_tensors = found.nan_tensors, found.inf_tensors
        capture.requires.update(agreed.requires)
        self._tiers.needed = agreed.replicated
        if asked or (team.size > 1 and self._will_save):
            if agreed.needs_destination or self._destination is None:
                self._release()
                self._destination = self._take_destination(request, team, saving=saving)
            self._destination.note_damage(self.damaged)
            self.damaged = set()
        notes = self.renames.added_to(request.notes or {}, request.state)
        plan = planner.plan(capture, found, notes=notes, omitted=omitted)
        return plan, agreed.engine

    def _take(self, team: Team, folder: Location | None) -> Destination:
        taken = Destination(team, self.places(folder), leased=folder is None)
        try:
            if folder is None and (tier := self.choice.engine.tier()):
                self._tiers.attach(team, taken.groups[0], tier.replicas)
        except BaseException:
            taken.close(prune=False)
            raise
        return taken

    def _take_destination(self, request: SaveRequest, team: Team, *, saving: bool) -> Destination:
        try:
            return self._take(team, request.folder)
        except SaveFailed as error:
            # No later save would fare better against another job, or against a folder that is refused.
            if saving and self._goes_on and error.rank is not None and not isinstance(error, DirectoryInUse):
                raise _Unreachable(error) from None
            raise

    def _ended(self, ticket: Ticket, commit: Commit | None) -> None:
        if commit is not None:
            self.base, self._saved = commit, True
            self._tiers.drop_unused_replicas(ticket.spare)
            if self._destination is not None:
                self._destination.damaged.discard(commit.id)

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
                self._planner, self._memo = None, Memo()  # The first holds pinned memory.
                self._release()

    def _release(self) -> None:
        destination, self._destination = self._destination, None
        if destination is not None:
            self._tiers.detach()
            destination.close(prune=self._saved, spare=self._tiers.needed)
