"""From each rank's capture to its files and the manifest. A plan is kept until the state changes form."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engines.format import features, manifest, table
from engines.format.manifest import ByRank
from engines.format.regions import Region, region_of
from engines.format.tree import COPY, OWN
from engines.ranks.team import Team, distinct
from engines.saving.differences import Concern, disagree, warn_of_drift
from engines.saving.tensor_check import Held, TensorCheck, TensorReport
from engines.saving.value_check import ValueCheck, ValueReport
from engines.staging import partition
from engines.staging.layout import FileEntry, FileLayout, lay_out
from engines.staging.partition import Classes, Holding, Pattern, Regions, Shares
from engines.state.capture import Capture, Leaf
from engines.state.sharded import Computed, Sharded
from engines.state.tensors import DTYPE_NAMES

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
    leaves: dict[str, Leaf]
    layouts: list[FileLayout]
    """This rank's files."""
    per_rank: bytes
    tensor_bytes: int
    manifest_body: Callable[[], bytes]
    """For rank 0 to call."""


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
        self._team, self._domain, self._incremental, self._defers = team, domain, incremental, defers
        self._values, self._tensors = ValueCheck(team, _PLANNING), TensorCheck(team, _PLANNING)
        self._planned_for: object = None
        self._written: list[list[tuple[int, Region]]] = []
        self._own_versions: list[str] = []
        """The tensors that differ from a lower rank's, and that this rank therefore writes too."""
        self._warned: set[str] = set()
        self._laid_out_for: object = None
        self._layouts: list[FileLayout] = []
        self._index, self._tensor_bytes = b"", 0

    def look(self, capture: Capture) -> Report:
        return self.check(capture, self.survey(capture))

    def survey(self, capture: Capture) -> Held:
        """Note the state's form, and drop the plan if it was made for another."""
        apart = self._values.tensors_apart(capture)
        self._apart = sorted(apart or ())
        shared, private = self._leaves(capture)
        held = Held(shared | private, [], [], [], {})
        self._holdings = _holdings(shared, held)
        held.private.extend(_holdings(private, held))
        self._aliases = {
            name: others for name, others in capture.aliases.items() if name not in (apart or ())
        }
        self._form = self._holdings, self._aliases, held.computed
        if apart is None or self._form != self._planned_for:
            self._planned_for = None
            self._tensors.forget()
        return held

    def _leaves(self, capture: Capture) -> tuple[dict[str, Leaf], dict[str, Leaf]]:
        """The checkpoint's tensors, and this rank's own."""
        shared = dict(capture.tensors)
        return shared, capture.private | {name + OWN: shared.pop(name) for name in self._apart}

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

        def body() -> bytes:
            noted = {k: {**capture.notes.get(k, {}), **notes.get(k, {})} for k in (*capture.notes, *notes)}
            return manifest.encode_body(
                self._index,
                omitted=omitted,
                notes={key: note for key, note in noted.items() if note},
                tree=values.whole_tree(capture),
                by_rank=by_rank,
            )

        shared, private = self._leaves(capture)
        private |= {name + OWN: shared[name] for name in self._own_versions}
        for name in copies:
            if isinstance(leaf := shared.get(name), Sharded) and leaf.working_copy is not None:
                private[name + COPY] = Sharded.of(leaf.working_copy)
        described = [(name, DTYPE_NAMES[leaf.dtype], leaf.shape) for name, leaf in private.items()]
        own_nodes = capture.per_rank | values.own_nodes(apart=found.values_apart)
        return SavePlan(
            capture=capture,
            leaves=shared | private,
            layouts=self._lay_out(shared, private),
            per_rank=table.encode_per_rank(tensors=described, values=own_nodes),
            tensor_bytes=self._tensor_bytes,
            manifest_body=body,
        )

    def _replan(self, capture: Capture) -> None:
        team = self._team
        self._planned_for = self._laid_out_for = None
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

    def _lay_out(self, shared: Mapping[str, Leaf], own: Mapping[str, Leaf]) -> list[FileLayout]:
        private = _holdings(own, Held(own, [], [], [], {}))
        traits = [self._traits(leaf) for leaf in (*shared.values(), *own.values())]
        if (private, traits) != self._laid_out_for:
            written = [*self._written, *(list(enumerate(holding.regions)) for holding in private)]
            entries = [
                FileEntry(
                    name=holding.name,
                    dtype=holding.dtype,
                    shape=holding.shape,
                    region=region,
                    source=sources[index],
                    skip=region.start - holding.regions[index].start,
                    deferred=deferred,
                    frozen=frozen,
                )
                for holding, regions, (deferred, frozen, sources) in zip(
                    [*self._holdings, *private], written, traits, strict=True
                )
                for index, region in regions
            ]
            self._layouts = lay_out(entries, incremental=self._incremental)
            self._laid_out_for = private, traits
        return self._layouts

    def _traits(self, leaf: Leaf) -> tuple[bool, bool, Sequence[int]]:
        """Whether it is deferred, whether it is frozen, and which of its pieces are not empty."""
        if isinstance(leaf, Computed):
            return False, False, (0,)
        pieces = leaf.pieces
        sources = (
            (0,) if len(pieces) == 1 else [index for index, piece in enumerate(pieces) if piece.data.numel()]
        )
        return self._defers and leaf.fence is not None, leaf.frozen, sources


def _holdings(leaves: Mapping[str, Leaf], held: Held) -> list[Holding]:
    """Also fills `held`, which saves the check a pass of its own."""
    holdings, tensors = [], held.tensors
    for name, leaf in leaves.items():
        shape, regions = tuple(leaf.shape), []
        if isinstance(leaf, Computed):
            held.computed.append(name)
            regions = [Region(0, count)] if (count := math.prod(shape)) else []
            holdings.append(Holding(name, DTYPE_NAMES[leaf.dtype], shape, False, tuple(regions)))
            continue
        for data, box, start in leaf.pieces:
            if count := data.numel():
                regions.append(region_of(shape, box, start, count))
                tensors.append(data)
        if leaf.working_copy is not None:
            held.working_copies[name] = leaf.working_copy
        holdings.append(Holding(name, DTYPE_NAMES[leaf.dtype], shape, leaf.first_holder, tuple(regions)))
    return holdings
