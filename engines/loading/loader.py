"""Loading one checkpoint into live state, on all ranks at once."""

from __future__ import annotations

import contextlib
import operator
import time
from collections.abc import Callable, Collection, Hashable, Iterable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from engines.commit.spec import Commit
from engines.config import CheckpointConfig
from engines.errors import CheckpointError, CorruptCheckpoint, StateMismatch, printable, warn
from engines.format.manifest import Summary
from engines.format.tree import OWN
from engines.frozen_weights import check_unchanged
from engines.loading import adapting
from engines.loading.candidates import Candidate
from engines.loading.imports import Import
from engines.loading.own_view import OwnView, is_under
from engines.node_local.reading import NodeLocalSession
from engines.ranks.team import Team, distinct
from engines.reader.session import Session, SharedSession
from engines.reader.shared_reads import LOADING, Offer
from engines.reader.source import SavedFiles, likely_tables
from engines.reader.transfer import ReadOptions
from engines.runtime.gc_pause import gc_paused
from engines.state.changes import Changes, Report, Shape
from engines.state.own_code import with_metadata
from engines.state.parameter_index import ParameterIndex
from engines.state.paths import child_name
from engines.state.restore import ELSEWHERE, LoadContext, LoadPlan
from engines.state.sharded import PerRank
from engines.state.stored import Stored, top_level
from engines.state.tokenizers import is_tokenizer
from engines.state.torch_objects import AdaptingLoadContext, TorchLoadContext

_LISTED = 20


@dataclass(frozen=True)
class LoadResult:
    """Which checkpoint a load read, and what did not fit the live state."""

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
    renamed: dict[str, str] = field(default_factory=dict)
    """The saved keys that `rename` has changed, each with its live key."""
    resized: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)
    """The keys of which `resize` has loaded a part, each with its saved shape and its live one."""
    regrouped: dict[str, list[list[int]]] = field(default_factory=dict)
    """The optimizers whose groups have changed: for each live group, the saved ones of its parameters."""
    kept_settings: list[str] = field(default_factory=list)
    """The settings of optimizers' groups that differ from the saved ones, and have stayed the script's."""
    rescheduled: dict[str, int] = field(default_factory=dict)
    """The schedulers that have kept the script's schedule, each with the position that it was moved to."""


class _Differences(NamedTuple):
    """Between the checkpoint and the live state, on one rank or on all."""

    missing: list[str]
    mismatched: list[str]
    excused: list[str]
    """Top-level keys that the checkpoint lacks, and need not have."""
    unexpected: list[str]
    spoiled: list[str]
    """Tensors that a damaged checkpoint has overwritten, and that this one would leave so."""
    weights: list[str]
    """Of an import: "wanted" if the live state has a model, and "read" if any of its weights is loaded."""


class _ByRank(NamedTuple):
    """As in `OwnView`."""

    unexpected: list[str]
    """In a part of the state that is this rank's alone, so no other rank can want them."""
    unasked: list[str]
    displaced: list[str]


class _Compared(NamedTuple):
    differences: _Differences
    by_rank: _ByRank
    offer: Offer | None
    """Rank 0's, which rides along so that shared reads need no exchange of their own."""
    evidence: adapting.Evidence | None = None
    """Before the reads, if the load has been told of changes."""
    report: Report | None = None
    """After the reads, if there is anything in it."""


class Match(NamedTuple):
    """How a checkpoint fits the live state. Nothing has been changed yet."""

    plan: LoadPlan
    replaced: dict[Any, Any]
    excused: list[str]
    view: OwnView


@dataclass
class StateLoader:
    """One call of `load` or `resume`, which may try several checkpoints."""

    team: Team
    config: CheckpointConfig
    state: MutableMapping[Any, Any]
    strict: bool
    optional: Collection[Any]
    changes: Changes = field(default_factory=Changes)
    overwritten: bool = False
    """Whether an attempt has begun to write into the live state, on any rank."""
    damaged: set[str] = field(default_factory=set)
    loaded: list[str] = field(default_factory=list)
    summary: Summary | None = None
    """Of the checkpoint that was loaded."""
    base: Commit | None = None
    """This rank's files in the loaded checkpoint, for an incremental save to link to."""
    _touched: set[str] = field(default_factory=set)
    _touched_parts: dict[str, Shape] = field(default_factory=dict)
    """The saved shapes of those that were resized."""
    _saved_keys: list[Any] = field(default_factory=list)
    _import: Import | None = None

    def load(self, candidate: Candidate) -> LoadResult:
        started = time.perf_counter()
        # Its objects go while collection is still off, or that would first go through them all.
        with gc_paused(), contextlib.ExitStack() as opened:
            result = self._load(candidate, opened)
        return replace(result, duration=time.perf_counter() - started)

    def _load(self, candidate: Candidate, opened: contextlib.ExitStack) -> LoadResult:
        """Four exchanges: no rank goes on to compare, overwrite, apply or return unless all can."""
        team = self.team
        with team.exchange(LOADING) as exchange:
            session = opened.enter_context(contextlib.closing(self._open(candidate)))
            source, match = session.source, self.match(session)
            plan, view = match.plan, match.view
            by_rank = _ByRank(view.private(plan.unexpected), view.unasked, view.displaced(plan))
            own = _Compared(
                self._differences(source, match, self._touched),
                by_rank,
                session.offer(plan.reads),
                evidence=adapting.Evidence.of(plan, match.excused),
            )
            differences, by_rank, offer, evidence, _ = exchange.agree(own, _merge, _Compared)
        if evidence is not None:
            adapting.check(plan, evidence, candidate.path)
        if offer is not None:
            session.accept(offer)
        self._judge(candidate, source, plan, differences)
        view.fall_back(plan, by_rank.displaced)
        plan.warnings += self._losses(source, view.not_restored(by_rank.displaced), by_rank.unasked)
        with team.exchange(LOADING) as exchange:
            if source.omitted:
                check_unchanged(plan.unchanged, team, LOADING, candidate.path)
            read = session.arrange(session.plan(plan.reads), exchange)
        self.overwritten = True
        touched_before = set(self._touched)
        self._touched.update(_live_names(plan, plan.filled.values()))
        self._touched_parts |= {name: shapes[0] for name, shapes in plan.adaptation.report.resized.items()}
        with team.exchange(LOADING):
            read()
        with team.exchange(LOADING) as exchange:
            self._apply(match)
            # Modules with loading code of their own have only now told what does not fit.
            by_rank = by_rank._replace(unexpected=view.private(plan.unexpected))
            report = plan.adaptation.report if any(plan.adaptation.report) else None
            own = _Compared(self._differences(source, match, touched_before), by_rank, None, report=report)
            differences, *_, report = exchange.agree(own, _merge, _Compared)
        result = self._judge(candidate, source, plan, differences)
        self.summary = source.summary
        if report is not None:
            result = replace(result, **report._asdict())
            if team.rank == 0:
                adapting.log_report(report, candidate.path)
        self.loaded = _live_names(plan, (stored for stored, _ in plan.reads))
        for folder, part in source.copies_of(team.rank)[:1]:
            self.base = Commit(source.summary.id, folder.path().rpartition("/")[2], part, 0)
        for message in dict.fromkeys(plan.warnings):
            warn(message)
        return replace(result, bytes_read=session.transfer.bytes_read)

    def _open(self, candidate: Candidate) -> Session:
        # On one machine's own disk, reading again is faster than passing bytes between processes.
        share = {"always": True, "never": False, "auto": candidate.distant}[self.config.share_reads]
        options = ReadOptions(self.config.read_threads, self.config.read_block_size)
        if self.team.size > 1 and not candidate.shared_by_all:
            parts = candidate.scattered.parts if candidate.scattered else {}
            return NodeLocalSession(
                self.team, candidate.folders, candidate.id, options, share=share, parts=parts
            )
        tables = likely_tables(candidate.world_size, self.team.rank, self.team.size)
        source = SavedFiles(candidate.folders, candidate.id, ahead=tables)
        return (
            SharedSession(self.team, source, options, share=True)
            if share and self.team.size > 1
            else Session(source, options)
        )

    def match(self, session: Session) -> Match:
        source, team = session.source, self.team
        saved, view = self._decode(session)
        self._import = None
        plan, summary = LoadPlan(source.manifest.notes, strict=self.strict), source.summary
        plan.adaptation = adapting.begin(self.changes, source.manifest.notes, self.state)
        root = (AdaptingLoadContext if self.changes else TorchLoadContext)(
            plan, ParameterIndex(self.state), {}, team.rank, team.size, summary.world_size, summary.partial
        )
        if plan_own_load := getattr(self.state, "restore_state", None):  # Its keys only choose the entries.
            plan_own_load({key: entry for key, entry in saved.items() if key in self.state}, root)
            root.finish()
            return Match(plan, {}, [], view)
        plan.classes.add(self.state)
        if _is_import(source):
            self._import = Import(source.manifest.notes["model"], saved, self.state)
            saved = self._import.entries
            self._saved_keys = [*self._saved_keys, *self._import.source_keys]
        replaced, excused = {}, []
        entries = [(key, live) for key, live in self.state.items() if not is_tokenizer(live)]
        # An optimizer must know which of its parameters are left alone, renamed or reshaped.
        entries.sort(key=lambda entry: not isinstance(entry[1], torch.nn.Module))
        for key, live in entries:
            if key in saved:
                replaced[key] = root.fill_at(key, live, saved[key])
            elif key in self.optional or (self._import.lacks(key) if self._import else summary.partial):
                excused.append(child_name("", key))
            else:
                root.missing(key)
        root.finish()
        return Match(plan, replaced, excused, view)

    def _decode(self, session: Session) -> tuple[dict[Any, Any], OwnView]:
        source, team = session.source, self.team
        same_world = source.summary.world_size == team.size
        if same_world:
            session.fetch_tables([team.rank])
        view = OwnView(source, source.table(team.rank) if same_world else None, self.state)
        tree = view.tree()

        def build(decode: Callable[[Any], Any]) -> dict[Any, Any]:
            entries = top_level(tree)
            if entries is None:
                raise StateMismatch(f"{source.path} holds no dict of entries. Read it with engines.load.")
            # An enum, say, must be one again to be found among the live keys.
            keys = [decode(key) for key, _ in entries]
            self._saved_keys = LoadContext(LoadPlan()).adopt({"live": list(self.state)}, {"saved": keys})[
                "saved"
            ]
            return {
                key: decode(node)
                for key, (_, node) in zip(self._saved_keys, entries, strict=True)
                if isinstance(key, Hashable) and (key in self.state or _is_import(source))
            }

        def per_rank(share: Callable[[int], Any]) -> PerRank:
            return PerRank(share(team.rank) if same_world else ELSEWHERE)

        saved = session.decode(build, per_rank, view.tensors)
        return with_metadata(saved, source.manifest.notes, of_modules=False), view

    def _losses(self, source: SavedFiles, not_restored: list[str], unasked: list[str]) -> list[str]:
        """Of state that differed by rank."""
        saved, size, told = source.summary.world_size, self.team.size, []
        now = "shards it in another way" if saved == size else f"has {size}"
        if not_restored:
            told.append(
                f"{_some(not_restored)}: differed among the {saved} ranks that saved it, and this job {now}. "
                "Every rank gets the lowest rank's values, and the others' are not restored."
            )
        if unasked:
            told.append(
                f"{_some(list(map(printable, unasked)))}: saved by some of {saved} ranks, and not restored, "
                f"since none of this job's {size} has that key."
            )
        return told

    def _differences(self, source: SavedFiles, match: Match, touched: set[str]) -> _Differences:
        plan = match.plan
        left = {*plan.missing, *match.excused, *source.omitted}
        left.update(line.partition(": ")[0] for line in plan.mismatched)
        # The new part of a resized tensor must be the script's, and not what a larger one has left there.
        for name, (saved, live) in plan.adaptation.report.resized.items():
            if self._touched_parts.get(name) != saved and any(map(operator.lt, saved, live)):
                left.add(name)
        spoiled = sorted(name for name in touched if is_under(name, left))
        weights = []
        if self._import:
            weights += ["wanted"] * self._import.wants_weights(self.optional)
            weights += ["read"] * self._import.reads_weights(plan)
        return _Differences(plan.missing, plan.mismatched, match.excused, plan.unexpected, spoiled, weights)

    def _judge(
        self, candidate: Candidate, source: SavedFiles, plan: LoadPlan, found: _Differences
    ) -> LoadResult:
        """Every rank has the same differences, and so raises the same error."""
        missing, mismatched, lacking, unexpected, spoiled, weights = found
        if self._import and weights == ["wanted"]:
            reason = self._import.no_weights(missing)
            message = " ".join([f"{candidate.path} is an import. {reason}", *mismatched[:1]])
            raise StateMismatch(message, missing, unexpected, mismatched)
        if source.summary.partial:
            excuses = self._import.excuses if self._import else lambda _: True
            lacking, missing = (
                lacking + list(filter(excuses, missing)),
                [k for k in missing if not excuses(k)],
            )
        if self.strict and (missing or unexpected or mismatched):
            raise StateMismatch(
                self._explain(candidate, missing, unexpected, mismatched), missing, unexpected, mismatched
            )
        if spoiled:
            raise CorruptCheckpoint(
                f"{candidate.path} lacks {_some(spoiled)}, which a damaged checkpoint has overwritten."
            )
        if lacking:
            plan.warnings.append(
                f"{candidate.path} has no {_some(lacking)}. That is left as it is. "
                f"Its entries are: {_some([printable(key) for key in self._saved_keys])}."
            )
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

    def _apply(self, match: Match) -> None:
        # Raw copies do not tell autograd, nor anyone else who watches for edits.
        torch.autograd.graph.increment_version(
            [piece.data for _, pieces in match.plan.reads for piece in pieces]
        )
        for name, callback in match.plan.callbacks:
            try:
                callback()
            except CheckpointError:
                raise
            except Exception as error:
                raise StateMismatch(
                    f"{printable(name)} refused its saved state: {type(error).__name__}: {error}."
                ) from error
        self.state.update(match.replaced)


def _merge(reports: list[_Compared]) -> _Compared:
    ranks = [report.differences for report in distinct(reports)[0]]
    union = _Differences(
        *(list(dict.fromkeys(key for own in column for key in own)) for column in zip(*ranks, strict=True))
    )
    # With pipeline stages, a key that one rank does not know may be another's.
    unknown = set(union.unexpected).intersection(*(own.unexpected for own in ranks))
    by_rank = [report.by_rank for report in distinct(reports)[0]]
    unknown.update(*(own.unexpected for own in by_rank))
    unasked = set(by_rank[0].unasked).intersection(*(own.unasked for own in by_rank))
    evidence = [report.evidence for report in distinct(reports)[0] if report.evidence]
    done = [report.report for report in distinct(reports)[0] if report.report]
    return _Compared(
        union._replace(unexpected=[key for key in union.unexpected if key in unknown]),
        _ByRank([], sorted(unasked), sorted({entry for own in by_rank for entry in own.displaced})),
        reports[0].offer,
        adapting.Evidence.of_all(evidence) if evidence else None,
        Report.of_all(done) if done else None,
    )


def _live_names(plan: LoadPlan, tensors: Iterable[Stored]) -> list[str]:
    names = [stored.name.removesuffix(OWN) for stored in tensors]
    return list(map(plan.adaptation.live_name, names)) if plan.adaptation.report.renamed else names


def _is_import(source: SavedFiles) -> bool:
    """Training may save with `partial=True` too."""
    return source.summary.partial and "imported_from" in source.manifest.notes.get("model", {})


def _some(keys: list[str], separator: str = ", ") -> str:
    more = f"{separator}and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
    return separator.join(keys[:_LISTED]) + more
