"""From each rank's capture to its files and the manifest. A plan is kept until the state changes form."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engines.format import features, manifest, table
from engines.format.documents import dump
from engines.format.manifest import ByRank
from engines.format.tree import COPY, OWN
from engines.ranks.team import Team, distinct
from engines.saving.differences import Concern, disagree, warn_of_drift
from engines.saving.files import Files, Written
from engines.saving.inventory import Inventory
from engines.saving.tensor_check import CountNotFinite, Held, TensorCheck, TensorReport
from engines.saving.value_check import ValueCheck, ValueReport
from engines.staging import partition
from engines.staging.layout import FileLayout
from engines.staging.partition import Classes, Pattern, Regions, Shares
from engines.staging.snapshot import Sources
from engines.state.capture import Capture
from engines.state.fence import Fence
from engines.state.forms import Form, Leaves, PieceForm

_PLANNING = "a save (planning)"


class Report(NamedTuple):
    """What a rank finds at each save."""

    reshaped: bool
    """Its state has changed form since the plan was made."""
    values: ValueReport | None
    tensors: TensorReport


class Findings(NamedTuple):
    """Of all ranks together."""

    replan: bool
    values_apart: bool
    """Whether any plain values differ by rank."""
    keys_differ: bool
    copies_apart: bool
    """Whether any working copies do."""
    nan_tensors: int
    inf_tensors: int


@dataclass(frozen=True)
class SavePlan:
    capture: Capture
    layouts: list[FileLayout]
    """This rank's files."""
    sources: list[Sources]
    """For each of those."""
    fences: list[Fence]
    per_rank: bytes
    tensor_bytes: int
    manifest_body: Callable[[], bytes]
    """For rank 0 to call. It reads nothing that may change, so any thread may call it later."""
    count_not_finite: CountNotFinite | None
    """A lone rank has nothing to compare, so its tensors have not been sampled for its `Findings`."""


class _Form(NamedTuple):
    """Many ranks have the same, so it is sent apart from their regions."""

    pattern: Pattern
    aliases: dict[str, list[str]]


class HeldRegions(NamedTuple):
    regions: Regions
    domain: str


class _Writes(NamedTuple):
    pattern: Pattern


class WrittenRegions(NamedTuple):
    regions: Regions


class Planner:
    """For each save: `look` on every rank, `judge` on rank 0, and then `plan` on every rank."""

    def __init__(self, team: Team, *, domain: str, incremental: bool, defers: bool) -> None:
        self._team, self._domain, self._files = team, domain, Files(incremental=incremental, defers=defers)
        self._values, self._tensors = ValueCheck(team, _PLANNING), TensorCheck(team, _PLANNING)
        self._planned_for: object = None
        self._written: Written = []
        self._own_versions: list[str] = []
        """The tensors that differ from a lower rank's, and that this rank therefore writes too."""
        self._warned: set[str] = set()
        self._shared = self._private = self._own = Inventory({})
        """The checkpoint's tensors; this rank's private ones; those with its versions of shared ones."""
        self._index, self._tensor_bytes = b"", 0

    def look(self, capture: Capture) -> Report:
        return self.check(capture, self.survey(capture))

    def survey(self, capture: Capture) -> Held:
        """Note the state's form, and drop the plan if it was made for another."""
        apart = self._values.tensors_apart(capture)
        shared, private = capture.forms, capture.private
        if apart:
            shared = dict(shared)
            private = private | {name + OWN: shared.pop(name) for name in sorted(apart)}
        self._shared, self._private = self._shared.updated(shared), self._private.updated(private)
        self._holdings = self._shared.holdings
        self._aliases = {
            name: others for name, others in capture.aliases.items() if name not in (apart or ())
        }
        self._form = self._holdings, self._aliases, self._shared.computed + self._private.computed
        if apart is None or self._form != self._planned_for:
            self._planned_for = None
            self._tensors.forget()
        else:
            self._planned_for = self._form  # Equal, but quicker to compare next time.
        data, both = capture.data, (self._shared, self._private)
        return Held(
            leaves=Leaves(shared | private if private else shared, data),
            data=data,
            positions=self._shared.positions + self._private.positions,
            private=self._private.holdings,
            working_copies={name: data[at] for each in both for name, at in each.working_copies.items()},
        )

    def check(self, capture: Capture, held: Held) -> Report:
        fits = self._planned_for is not None
        return Report(not fits, self._values.look() if fits else None, self._tensors.look(capture, held))

    def judge(self, ranks: Sequence[Report]) -> Findings:
        self._values.receive([rank.values for rank in ranks])
        reports = distinct(ranks)[0]
        values, tensors = [own.values for own in reports if own.values], [own.tensors for own in reports]
        return Findings(
            replan=self._tensors.has_changed(tensors)
            or any(own.reshaped for own in reports)
            or disagree(own.replicated for own in values),
            values_apart=disagree(own.own for own in values),
            keys_differ=self._values.keys_differ,
            copies_apart=disagree(own.working_copies for own in tensors),
            nan_tensors=len({name.removesuffix(OWN) for own in tensors for name in own.nan}),
            inf_tensors=len({name.removesuffix(OWN) for own in tensors for name in own.infinite}),
        )

    def plan(
        self, capture: Capture, found: Findings, *, notes: Mapping[str, Any], omitted: Sequence[Any]
    ) -> SavePlan:
        """Collective if a new plan is needed."""
        values, team = self._values, self._team
        if found.replan:
            self._replan(capture)
        if found.replan and team.size > 1:
            with team.exchange(_PLANNING) as exchange:
                found = exchange.agree(self.look(capture), self.judge, Findings)
        values.delivered()
        self._tensors.turn += 1
        copies = self._tensors.compare_working_copies(capture) if found.copies_apart else []
        differing = self._tensors.differing | dict.fromkeys(copies, Concern.DRIFT)
        by_rank = ByRank(
            values=list(values.own) if found.values_apart else [],
            keys=values.keys,
            tensors=[name for name, concern in differing.items() if concern > Concern.NONE],
        )
        if found.values_apart or found.keys_differ or by_rank.tensors:
            capture.requires.add(features.BY_RANK)
        drifted = [*values.drifted, *(name for name in differing if differing[name] is Concern.DRIFT)]
        if news := [name for name in drifted if name not in self._warned]:
            self._warned.update(news)
            warn_of_drift(news)

        noted = {k: {**capture.notes.get(k, {}), **notes.get(k, {})} for k in (*capture.notes, *notes)}
        body = functools.partial(
            _body,
            self._index,
            omitted,
            dump({key: note for key, note in noted.items() if note}),
            values.whole_tree(capture),
            by_rank,
        )
        shared = self._shared.forms
        own = self._private.forms | {name + OWN: shared[name] for name in self._own_versions}
        for name in copies:
            if name in shared and (at := shared[name].working_copy) is not None:
                whole = capture.data[at]
                own[name + COPY] = Form(tuple(whole.shape), whole.dtype, (PieceForm(at, whole.numel()),))
        self._own = self._own.updated(own)
        self._files.update(self._written, self._shared, self._own)
        described = [(name, dtype, shape) for name, dtype, shape, *_ in self._own.holdings]
        own_nodes = capture.per_rank | values.own_nodes(apart=found.values_apart)
        sources = self._files.sources(capture.data)
        return SavePlan(
            capture=capture,
            layouts=self._files.layouts,
            sources=sources,
            fences=self._files.fences,
            per_rank=table.encode_per_rank(tensors=described, values=own_nodes),
            tensor_bytes=self._tensor_bytes,
            manifest_body=body,
            count_not_finite=self._tensors.later(capture.data, self._shared, self._private),
        )

    def _replan(self, capture: Capture) -> None:
        team = self._team
        self._planned_for = None
        if team.size == 1:
            self._written = [list(enumerate(holding.regions)) for holding in self._holdings]
            aliases, written = self._aliases, self._holdings
        else:
            self._values.compare(capture)
            self.survey(capture)
            aliases = self._share_out(capture)
            written = [
                holding._replace(regions=tuple(region for _, region in own))
                for holding, own in zip(self._holdings, self._written, strict=True)
            ]
        pattern, regions = partition.describe(written)
        patterns, which = distinct(team.gather(_PLANNING, _Writes(pattern)))

        def index(ranks: list[WrittenRegions]) -> int:
            classes = Classes([each.pattern for each in patterns], which, [rank.regions for rank in ranks])
            self._index = manifest.encode_index(**classes.index(), aliases=aliases)
            return classes.tensor_bytes

        self._tensor_bytes = team.agree(_PLANNING, WrittenRegions(regions), index, int)
        self._planned_for = self._form

    def _share_out(self, capture: Capture) -> dict[str, list[str]]:
        """Decide what each rank writes. Gives rank 0 the aliases of all."""
        team, holdings = self._team, self._holdings
        pattern, regions = partition.describe(holdings)
        forms, which = distinct(team.gather(_PLANNING, _Form(pattern, self._aliases)))

        def assign(ranks: list[HeldRegions]) -> list[Shares]:
            classes = Classes([form.pattern for form in forms], which, [rank.regions for rank in ranks])
            return classes.shares([rank.domain for rank in ranks])

        with team.exchange(_PLANNING) as exchange:
            shares = exchange.deal(HeldRegions(regions, self._domain), assign, Shares).by_tensor()
        self._tensors.compare(capture, holdings, shares)
        self._own_versions = []
        for index, holding in enumerate(holdings):
            if holding.name in self._tensors.differing:
                if any(share.place != 0 for share in shares[index]):
                    self._own_versions.append(holding.name)
                shares[index] = [share.of_lowest_alone() for share in shares[index]]
        self._written = partition.cut(holdings, shares)
        return {name: others for form in reversed(forms) for name, others in form.aliases.items()}


def _body(index: bytes, omitted: Sequence[Any], notes: bytes, tree: Any, by_rank: ByRank) -> bytes:
    """The notes come as JSON, since whoever gave them may have changed them by now."""
    return manifest.encode_body(index, omitted=omitted, notes=json.loads(notes), tree=tree, by_rank=by_rank)
