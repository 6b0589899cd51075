"""Loading one checkpoint into live state, on all ranks at once."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Collection, Hashable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from engines.catalog.ticket import Commit
from engines.config import CheckpointConfig
from engines.errors import CheckpointError, CheckpointWarning, CorruptCheckpoint, StateMismatch, printable
from engines.gc_pause import gc_paused
from engines.loading.candidates import Candidate
from engines.ranks.team import StoreTeam, Team
from engines.reader.relay import Relay
from engines.reader.session import Session
from engines.reader.source import Source, read_manifest
from engines.saving.frozen import check_unchanged
from engines.state.paths import child_name
from engines.state.restore import ELSEWHERE, LoadContext, LoadPlan
from engines.state.sharded import PerRank
from engines.state.stored import top_level
from engines.state.survey import Survey

_LISTED = 20


@dataclass(frozen=True)
class LoadResult:
    step: int
    path: str
    missing: list[str] = field(default_factory=list)
    """Keys of the live state that the checkpoint lacks. They are left as they were."""
    unexpected: list[str] = field(default_factory=list)
    """Keys of the checkpoint, within the entries asked for, that the live state lacks."""
    mismatched: list[str] = field(default_factory=list)
    """Keys whose shapes or types differ, each with how. They are left as they were."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    bytes_read: int = 0
    """From storage, by this rank."""
    duration: float = 0.0


@dataclass
class Loader:
    """One call of `load` or `resume`, which may try several checkpoints."""

    team: Team
    config: CheckpointConfig
    state: MutableMapping[Any, Any]
    strict: bool
    optional: Collection[Any]
    overwritten: bool = False
    """Whether an attempt has begun to write into the live state, on any rank."""
    _touched: set[str] = field(default_factory=set)
    loaded: list[str] = field(default_factory=list)
    base: Commit | None = None
    """This rank's files in the loaded checkpoint, for an incremental save to link to."""
    _saved_keys: list[Any] = field(default_factory=list)

    def load(self, candidate: Candidate) -> LoadResult:
        started = time.perf_counter()
        with gc_paused():
            with contextlib.closing(self._open(candidate)) as session:
                result = replace(self._load(candidate, session), bytes_read=session.transfer.bytes_read)
            del session  # While collection is still off, or it would first go through all that this holds.
        return replace(result, duration=time.perf_counter() - started)

    def _load(self, candidate: Candidate, session: Session) -> LoadResult:
        source, saved = session.source, self._decode(session)
        plan, replaced, absent = session.together("planning", lambda: self._plan(source, saved))
        result = self._review(candidate, source, plan, absent)
        if source.omitted:
            check_unchanged(plan.unchanged, self.team, self.config.timeout, candidate.path)
        blocks = session.plan(plan.reads)
        self.overwritten = True
        self._touched.update(stored.name for stored in plan.filled.values())
        session.read(blocks)
        self._apply(session, plan, replaced)
        self.loaded = [stored.name for stored, _ in plan.reads]
        for folder, part in source.copies_of(self.team.rank)[:1]:
            self.base = Commit(source.summary.id, folder.path().rpartition("/")[2], part, 0)
        for message in dict.fromkeys(plan.warnings):
            warnings.warn(message, CheckpointWarning, stacklevel=7)
        return result

    def _open(self, candidate: Candidate) -> Session:
        team, timeout, sources = self.team, self.config.timeout, list[Source]()

        def read() -> Any:
            if not candidate.folders:
                return False, False, False
            sources.append(Source(candidate.folders, candidate.id))
            return True, len(sources[0].reachable) == sources[0].summary.world_size, sources[0].remote

        def decide(ranks: list[Any]) -> Any:
            has, whole, remote = zip(*ranks, strict=True)
            return None if all(has) else has.index(True), all(whole), any(remote)

        sender, whole, remote = team.agree("a load (the manifest)", timeout, read, decide)
        if sender is not None:

            def send() -> Any:
                own = sources[0] if team.rank == sender else None
                return own and (read_manifest(own.folders[0]).decode("latin-1"), own.path)

            text, path = team.agree("a load (the manifest)", timeout, send, lambda sent: sent[sender])
            sources.append(sources[0] if sources else Source([], sent=(text.encode("latin-1"), path)))
        # On one machine's own disk, reading again is faster than passing bytes between processes.
        wanted = {"always": True, "never": False, "auto": remote or candidate.hosts > 1}[
            self.config.share_reads
        ]
        relayed = isinstance(team, StoreTeam) and (wanted or not whole)
        relay = Relay(team, timeout, sources[0], wanted) if relayed and isinstance(team, StoreTeam) else None
        return Session(sources[0], team, timeout, relay)

    def _decode(self, session: Session) -> dict[Any, Any]:
        source, team = session.source, self.team
        same_world = source.summary.world_size == team.size
        if same_world:
            session.fetch_tables([team.rank])

        def build(decode: Callable[[Any], Any]) -> dict[Any, Any]:
            entries = top_level(source.manifest.tree)
            if entries is None:
                raise StateMismatch(f"{source.path} holds no dict of entries. Read it with engines.load.")
            self._saved_keys = [decode(key) for key, _ in entries]
            return {
                key: decode(node)
                for key, (_, node) in zip(self._saved_keys, entries, strict=True)
                if isinstance(key, Hashable) and key in self.state
            }

        return session.decode(build, lambda share: PerRank(share(team.rank) if same_world else ELSEWHERE))

    def _plan(self, source: Source, saved: dict[Any, Any]) -> tuple[LoadPlan, dict[Any, Any], list[str]]:
        plan, summary, team = LoadPlan(source.manifest.notes), source.summary, self.team
        root = LoadContext(
            plan, Survey(self.state), {}, team.rank, team.size, summary.world_size, summary.partial
        )
        replaced, absent = {}, []
        for key, live in self.state.items():
            if key in saved:
                replaced[key] = root.fill_at(key, live, saved[key])
            elif key in self.optional or summary.partial:
                absent.append(child_name("", key))
            else:
                root.missing(key)
        return plan, replaced, absent

    def _review(self, candidate: Candidate, source: Source, plan: LoadPlan, absent: list[str]) -> LoadResult:
        def merge(ranks: list[Any]) -> Any:
            missing, mismatched, lacking, unexpected, spoiled = (
                list(dict.fromkeys(key for own in column for key in own))
                for column in zip(*ranks, strict=True)
            )
            # With pipeline stages, a key that one rank does not know may be another's.
            unknown = set(unexpected).intersection(*(own[3] for own in ranks))
            return missing, mismatched, lacking, [key for key in unexpected if key in unknown], spoiled

        left = {
            *plan.missing,
            *absent,
            *(line.partition(": ")[0] for line in plan.mismatched),
            *source.omitted,
        }
        spoiled = sorted(name for name in self._touched if _is_under(name, left))
        missing, mismatched, lacking, unexpected, spoiled = self.team.agree(
            "a load (comparing)",
            self.config.timeout,
            lambda: (plan.missing, plan.mismatched, absent, plan.unexpected, spoiled),
            merge,
        )
        if source.summary.partial:
            missing, lacking = [], lacking + missing
        if self.strict and (missing or unexpected or mismatched):
            raise StateMismatch(
                self._explain(candidate, missing, unexpected, mismatched), missing, unexpected, mismatched
            )
        if spoiled:
            raise CorruptCheckpoint(
                f"{candidate.path} lacks {_some(spoiled)}, which a damaged checkpoint has overwritten."
            )
        if lacking:
            plan.warnings.append(f"{candidate.path} has no {_some(lacking)}. That is left as it is.")
        return LoadResult(
            candidate.step, candidate.path, missing + lacking, unexpected, mismatched, source.summary.metrics
        )

    def _explain(
        self, candidate: Candidate, missing: list[str], unexpected: list[str], mismatched: list[str]
    ) -> str:
        lines = [f"{candidate.path} does not fit the live state."]
        if missing:
            lines.append(f"Missing from the checkpoint: {_some(missing)}")
            if any("/" not in key for key in missing):
                lines.append(f"Its entries are: {_some([printable(key) for key in self._saved_keys])}")
        if unexpected:
            lines.append(f"Unexpected in the checkpoint: {_some(unexpected)}")
        if mismatched:
            lines.append("Different:\n  " + _some(mismatched, "\n  "))
        changed = "" if self.overwritten else "Nothing was changed. "
        return "\n".join([*lines, f"{changed}Pass strict=False to load what fits."])

    def _apply(self, session: Session, plan: LoadPlan, replaced: dict[Any, Any]) -> None:
        def apply() -> None:
            # Raw copies do not tell autograd, nor anyone else who watches for edits.
            torch.autograd.graph.increment_version(
                [piece.data for _, pieces in plan.reads for piece in pieces]
            )
            for name, callback in plan.callbacks:
                try:
                    callback()
                except CheckpointError:
                    raise
                except Exception as error:
                    raise StateMismatch(
                        f"{printable(name)} refused its saved state: {type(error).__name__}: {error}. "
                        "The live state is partly overwritten."
                    ) from error
            self.state.update(replaced)

        session.together("applying", apply)


def _is_under(name: str, keys: set[str]) -> bool:
    parts = name.split("/")
    return any("/".join(parts[:count]) in keys for count in range(1, len(parts) + 1))


def _some(keys: list[str], separator: str = ", ") -> str:
    more = f"{separator}and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
    return separator.join(keys[:_LISTED]) + more
