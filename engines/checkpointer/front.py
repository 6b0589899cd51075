"""The front door."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from engines.catalog.entries import list_entries
from engines.checkpointer.loads import loading
from engines.checkpointer.preparation import Preparation
from engines.checkpointer.triggers import Triggers
from engines.config import CheckpointConfig, ConfigSource, load_config
from engines.errors import CheckpointNotFound, ConfigError, warn
from engines.loading.following import Follower, FollowRules
from engines.loading.loader import LoadResult
from engines.loading.peeking import peek_step
from engines.loading.recovery import load_step
from engines.ranks.team import team_finder
from engines.runs.pinning import unpin_all
from engines.runs.recording import record_for
from engines.runs.tier_pins import find_anywhere
from engines.saving.handle import SaveHandle
from engines.saving.request import SaveRequest, check_state, check_step
from engines.saving.run import await_saves_in
from engines.saving.saver import Saver
from engines.state.changes import Changes, OptimizerSettings, Rename
from engines.state.tokenizers import GivenTokenizer
from engines.storage.resolve import resolve

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Checkpointer:
    """Saves and loads the checkpoints of one directory. Other keywords are keys of the `checkpoint` section.

    Every rank makes the same calls, unless `collective` is false or `process_group` names fewer ranks.
    `on_commit` is given each committed save's handle, on rank 0 and on the save's own thread.
    `tokenizer` is a Hugging Face tokenizer or processor, its folder, a chat template, or a list of those. It
    is stored with every save, for exports.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        collective: bool = True,
        process_group: ProcessGroup | None = None,
        on_commit: Callable[[SaveHandle], object] | None = None,
        tokenizer: Any = None,
        _source: ConfigSource = None,
        **keys: Any,
    ) -> None:
        keys = keys if directory is None else {**keys, "directory": directory}
        self.config: CheckpointConfig = load_config(_source, checkpoint=keys, training=False).checkpoint
        if self.config.directory is None:
            raise ConfigError("checkpoint.directory is not set. Name the folder or URL for the checkpoints.")
        find_team = team_finder(self.config.timeout, collective=collective, group=process_group)
        if on_commit is not None and not callable(on_commit):
            raise ConfigError(f"on_commit must be a function of a handle, not a {type(on_commit).__name__}.")
        self._tokenizer = None if tokenizer is None else GivenTokenizer(tokenizer)
        location = resolve(
            self.config.directory, self.config.storage_options, follow_links=self.config.follow_links
        ).within(self.config.timeout)
        self.directory = location.path()
        if not location.remote and os.path.isfile(self.directory):
            raise ConfigError(
                f"{self.directory} is a file, not a directory. For a config, call Checkpointer.from_config."
            )
        self.should_stop = False
        """Set on every rank once `maybe_save` has saved because of a signal."""
        self._saver = Saver(self.config, location, find_team)
        self._on_commit = on_commit
        weakref.finalize(self, self._saver.close_unwatched).atexit = False
        self._triggers = Triggers(self.config, self._saver)
        self._preparation = Preparation(self.config, self._saver)
        self._metric_mentioned = False

    @classmethod
    def from_config(cls, source: ConfigSource, **overrides: Any) -> Self:
        """From a YAML, JSON or TOML file, a dict or a config model. Keywords replace its keys."""
        return cls(_source=source, **overrides)

    @property
    def engine(self) -> str:
        """The name of the engine in use, which is the fallback's if it came to that."""
        return self._saver.choice.name

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        notes: Mapping[str, Mapping[str, Any]] | None = None,
        partial: bool = False,
    ) -> SaveHandle:
        """Save `state` as it is now. Raises the failure of an earlier save, if nobody has been told of it.

        `metrics` are numbers for `keep_best`. `notes` are JSON values for the manifest, by top-level key.
        With `partial`, a load only warns of what this checkpoint lacks.
        """
        request = SaveRequest(
            self._with_tokenizer(state),
            step=check_step(step),
            metrics=metrics,
            notes=notes,
            partial=partial,
            on_commit=self._on_commit,
        )
        handle = self._triggers.save(request)
        self._mention_metric(metrics or {})
        return handle

    def maybe_save(
        self, step: int, state: Mapping[Any, Any], *, metrics: Mapping[str, Any] | None = None
    ) -> SaveHandle | None:
        """Save if `every_steps`, `every_seconds`, `max_overhead` or a signal says so, or else return `None`.

        Every rank calls it at each step, and all save at the same ones. A call that does not save waits for
        no other rank.
        """
        self._saver.note_step(step := check_step(step))
        if not self._triggers.due(step):
            self._preparation.show(state)
            return None
        handle = self.save(step, state, metrics=metrics)
        self.should_stop |= self._triggers.stopped
        return handle

    def prepare(self, state: Mapping[Any, Any]) -> None:
        """Plan saves of `state` and set up their memory in the background, so that the first is fast.

        After `resume` or `maybe_save`, an asynchronous engine does much of this by itself at the first step.
        """
        self._saver.prepare(SaveRequest(self._with_tokenizer(state)))

    def resume(
        self,
        state: MutableMapping[Any, Any],
        *,
        strict: bool = True,
        optional: Collection[Any] = (),
        rename: Rename | None = None,
        resize: bool = False,
        optimizer_settings: OptimizerSettings = "saved",
    ) -> int:
        """Load the newest valid checkpoint in place, and return its step, or 0 if nothing was ever saved.

        With a tier, that is also so, with a warning, if a node was lost before any save was safe from that.
        The keywords are those of `load`. They can stay in the script once it has saved after the change.
        """
        changes = Changes(rename, resize, optimizer_settings)
        result = self._load(state, None, strict, optional, changes, fall_back=True)
        if result is not None and not strict and (result.missing or result.unexpected or result.mismatched):
            warn(f"Only a part of the state was resumed: {result}")
        self._preparation.expect(state)
        return 0 if result is None else result.step

    def load(
        self,
        state: MutableMapping[Any, Any],
        step: int | None = None,
        *,
        strict: bool = True,
        optional: Collection[Any] = (),
        rename: Rename | None = None,
        resize: bool = False,
        optimizer_settings: OptimizerSettings = "saved",
    ) -> LoadResult:
        """Load that step, or the newest, in place. Only the entries of `state` are read.

        Without `strict`, what does not fit is left alone and reported in the result. Top-level keys in
        `optional` bring only a warning if the checkpoint lacks them.

        The other keywords are for a script that has changed since the save. `rename` maps the saved names of
        parameters and buffers to the live ones, by a dict of prefixes or by a function. With `resize`, a
        tensor whose shape has changed gets the part that both shapes have. With `optimizer_settings="live"`,
        the script's learning rate, weight decay and schedule stay, while the moments and the position load.
        """
        step = None if step is None else check_step(step)
        changes = Changes(rename, resize, optimizer_settings)
        result = self._load(state, step, strict, optional, changes, fall_back=False)
        if result is None:
            raise CheckpointNotFound(f"{self.directory} has no checkpoint.")
        return result

    def follow(
        self,
        state: MutableMapping[Any, Any],
        *,
        timeout: float | None = 600,
        start: int | None = None,
        latest_only: bool = False,
        strict: bool = True,
        optional: Collection[Any] = (),
        rename: Rename | None = None,
        resize: bool = False,
        optimizer_settings: OptimizerSettings = "saved",
    ) -> Iterator[int]:
        """Load each new checkpoint of a running job in place, and yield its step. It needs no write access.

        It begins with the newest checkpoint, or with the oldest from step `start` on, and goes on in the
        order of their saves. With `latest_only` it always takes the newest. Pruned and damaged checkpoints
        are skipped. The loop ends once it has waited `timeout` seconds for a new one, and with `None` never.
        The other keywords are as for `load`.
        """
        check_state(state, MutableMapping)
        start = None if start is None else check_step(start)
        rules = FollowRules(timeout=timeout, start=start, latest_only=latest_only)
        changes = Changes(rename, resize, optimizer_settings)
        load = functools.partial(
            loading, self._saver, self.config, state, strict=strict, optional=optional, changes=changes
        )
        # Through `self`, which keeps this object from being collected, and so closed, while the loop runs.
        return Follower(load, lambda: self._saver.places.locations(), rules).steps()

    def peek(self, step: int | None = None) -> dict[Any, Any]:
        """The plain values of that step or the newest, or an empty dict if nothing was ever saved.

        It reads the manifest alone, so tensors, arrays and `PerRank` state are left out. It is not
        collective, and needs no model, no process group and no write access.
        """
        step, locations = None if step is None else check_step(step), self._saver.places.locations()
        for location in locations:
            await_saves_in(location.path())
        return dict(peek_step(locations, step, self.config.timeout))

    def steps(self) -> list[int]:
        """The committed steps that this process can see, oldest save first."""
        entries = [entry for location in self._saver.places.locations() for entry in list_entries(location)]
        ordered = sorted(
            (entry.sequence, entry.step) for entry in entries if entry.summary and entry.step is not None
        )
        return list(dict.fromkeys(step for _, step in reversed(ordered)))[::-1]

    def pin(self, step: int) -> None:
        """Keep that step's checkpoint from all pruning until `unpin`. It waits for a save of that step.

        This is not collective: one rank is enough, or on node-local disks one on each node. Raises
        `CheckpointNotFound` if there is no such step.
        """
        saver = self._saver
        saver.queue.await_step(step := check_step(step))
        saver.pins.pin(saver.places.locations(), step, saving=saver.places.taken is not None)

    def unpin(self, step: int) -> bool:
        """Let the next pruning remove that step. Returns whether it was pinned. This is not collective."""
        locations = self._saver.places.locations()
        found = find_anywhere(locations, check_step(step))
        found.newest()
        was_pinned = [unpin_all(found._replace(directory=location)) for location in locations]
        return any(was_pinned)

    def record(self, step: int, metrics: Mapping[str, Any]) -> bool:
        """Attach metrics to a step that is saved already, for `keep_best` to go by. This is not collective.

        Returns `False`, with a warning, if the checkpoint has been pruned, or has been replaced since this
        Checkpointer loaded it. The metrics then appear only in the history.
        """
        saver = self._saver
        saver.queue.await_step(step := check_step(step))
        loaded = saver.last_loaded.id if saver.last_loaded and saver.last_loaded.step == step else None
        return record_for(find_anywhere(saver.places.locations(), step), metrics, loaded)

    def wait(self) -> None:
        """Block until every save so far is committed. Raises `SaveFailed` if one was not."""
        self._saver.wait()

    def close(self) -> None:
        """Wait as `wait` does, and give back the engine's resources and the directory."""
        try:
            self._saver.close()
        finally:
            self._triggers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            self._saver.close(error)
        finally:
            self._triggers.close()

    def _load(
        self,
        state: MutableMapping[Any, Any],
        step: int | None,
        strict: bool,
        optional: Collection[Any],
        changes: Changes,
        fall_back: bool,
    ) -> LoadResult | None:
        saver = self._saver
        with loading(saver, self.config, state, strict=strict, optional=optional, changes=changes) as loader:
            result = load_step(loader, saver.places.locations(), step, fall_back=fall_back)
        if fall_back and result is not None:
            saver.persist_resumed(result.step)
        elif fall_back and loader.damaged:
            # The steps of a false start are no other run's, and need not stay.
            saver.places.has_loaded = True
        return result

    def _with_tokenizer(self, state: Mapping[Any, Any]) -> Any:
        return state if self._tokenizer is None else self._tokenizer.add_to(state)

    def _mention_metric(self, metrics: Mapping[str, Any]) -> None:
        best = self.config.keep_best
        if best is not None and not self._metric_mentioned:
            self._metric_mentioned = True
            if best.metric not in metrics and not best.pending:
                warn(
                    f'keep_best goes by "{best.metric}", which this save has no value for, so it cannot be '
                    f'kept as the best. Pass metrics={{"{best.metric}": ...}} to save, or set '
                    "keep_best.pending and record it later."
                )


def prepare_together(checkpointer: Checkpointer, state: Mapping[Any, Any]) -> None:
    """For a plugin whose optimizers step on all ranks at once, so that a step may plan the first save."""
    preparation = checkpointer._preparation  # noqa: SLF001
    preparation.together = True
    preparation.expect(state)
