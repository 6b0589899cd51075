"""From each rank's capture to its files and the manifest. A plan is kept until the state changes form."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple

from engines.errors import StateMismatch
from engines.format import manifest, table
from engines.format.documents import dump
from engines.format.regions import Region, region_of
from engines.ranks.team import Team, distinct
from engines.staging import partition
from engines.staging.layout import FileEntry, FileLayout, lay_out
from engines.staging.partition import Classes, Holding, Pattern, Regions, Shares
from engines.state.capture import Capture, Leaf
from engines.state.fingerprints import quick_fingerprints
from engines.state.sharded import Computed, Sharded
from engines.state.tensors import DTYPE_NAMES

_PLANNING = "a save (planning)"
_ADVICE = "Wrap state that differs by rank in engines.PerRank."


class Changes(NamedTuple):
    """Since the save before."""

    form: bool
    """Of the state, so that a new plan is needed."""
    entries: bool
    """In the `Spread` entries that rank 0 lacks, and needs for the manifest's tree."""

    @classmethod
    def on_any_rank(cls, ranks: Sequence[Changes]) -> Changes:
        return cls(any(rank.form for rank in ranks), any(rank.entries for rank in ranks))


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


class _Keys(NamedTuple):
    """A state's form, apart from its tensors. A *scope* is the `Spread` entry that something is under."""

    aliases: dict[str, list[str]]
    spreads: dict[str, list[str]]
    per_rank_scopes: dict[str, str]


class _Form(NamedTuple):
    """Many ranks have the same, so it is sent apart from their regions."""

    pattern: Pattern
    scopes: list[str]
    keys: _Keys


class HeldRegions(NamedTuple):
    regions: Regions
    domain: str


class _Assigned(NamedTuple):
    shares: Shares
    entries: list[str]
    """The `Spread` entries whose plain values this rank supplies."""


class _Writes(NamedTuple):
    pattern: Pattern


class WrittenRegions(NamedTuple):
    regions: Regions


class _Fingerprints(NamedTuple):
    by_name: dict[str, int]


class _Entries(NamedTuple):
    by_spread: dict[str, dict[str, tuple[Any, Any]]]


class Planner:
    def __init__(self, team: Team, *, domain: str, incremental: bool, defers: bool) -> None:
        self._team, self._domain, self._incremental, self._defers = team, domain, incremental, defers
        self._planned_for: tuple[list[Holding], _Keys] | None = None
        self._written: list[list[tuple[int, Region]]] = []
        self._owned: set[str] = set()
        self._sent_entries: bytes | None = None
        self._others_entries: list[_Entries] = []
        self._laid_out_for: object = None
        self._layouts: list[FileLayout] = []
        self._index, self._tensor_bytes = b"", 0

    def look(self, capture: Capture) -> Changes:
        self._holdings = [_holding(name, leaf) for name, leaf in capture.tensors.items()]
        self._keys = _Keys(
            capture.aliases,
            {name: list(keys) for name, keys in capture.spreads.items()},
            {name: capture.scopes.get(name, "") for name in capture.per_rank},
        )
        return Changes(
            form=(self._holdings, self._keys) != self._planned_for,
            entries=dump(self._own_entries(capture)) != self._sent_entries,
        )

    def plan(
        self, capture: Capture, changes: Changes, *, notes: Mapping[str, Any], omitted: Sequence[Any]
    ) -> SavePlan:
        """After `look`, with the changes of all ranks. Collective if there are any."""
        if changes.form:
            self._replan(capture)
        if changes.form or changes.entries:
            entries = self._own_entries(capture)
            self._others_entries = self._team.gather(_PLANNING, entries)
            self._sent_entries = dump(entries)

        def body() -> bytes:
            noted = {k: {**capture.notes.get(k, {}), **notes.get(k, {})} for k in (*capture.notes, *notes)}
            return manifest.encode_body(
                self._index,
                omitted=omitted,
                notes={key: note for key, note in noted.items() if note},
                tree=capture.tree(entries.by_spread for entries in self._others_entries),
            )

        private = [(name, DTYPE_NAMES[leaf.dtype], leaf.shape) for name, leaf in capture.private.items()]
        return SavePlan(
            capture=capture,
            leaves=capture.tensors | capture.private,
            layouts=self._lay_out(capture),
            per_rank=table.encode_per_rank(tensors=private, values=capture.per_rank),
            tensor_bytes=self._tensor_bytes,
            manifest_body=body,
        )

    def _replan(self, capture: Capture) -> None:
        team, holdings = self._team, self._holdings
        self._planned_for = self._laid_out_for = None
        if team.size == 1:
            self._written = [list(enumerate(holding.regions)) for holding in holdings]
            aliases, written = capture.aliases, holdings
        else:
            aliases = self._share_out(capture)
            written = [
                holding._replace(regions=tuple(region for _, region in own))
                for holding, own in zip(holdings, self._written, strict=True)
            ]
        pattern, regions = partition.describe(written)
        patterns, which = distinct(team.gather(_PLANNING, _Writes(pattern)))

        def index(ranks: list[WrittenRegions]) -> int:
            classes = Classes([each.pattern for each in patterns], which, [rank.regions for rank in ranks])
            self._index = manifest.encode_index(**classes.index(), aliases=aliases)
            return classes.tensor_bytes

        self._tensor_bytes = team.agree(_PLANNING, WrittenRegions(regions), index, int)
        self._planned_for = holdings, self._keys

    def _share_out(self, capture: Capture) -> dict[str, list[str]]:
        """Decide what each rank writes. Gives rank 0 the aliases of all."""
        team, holdings = self._team, self._holdings
        pattern, regions = partition.describe(holdings)
        scopes = [capture.scopes.get(holding.name, "") for holding in holdings]
        forms, which = distinct(team.gather(_PLANNING, _Form(pattern, scopes, self._keys)))

        def assign(ranks: list[HeldRegions]) -> list[_Assigned]:
            classes = Classes([form.pattern for form in forms], which, [rank.regions for rank in ranks])
            shares, owned = classes.shares([rank.domain for rank in ranks]), _owners(forms, which)
            return [_Assigned(own, owned.get(rank, [])) for rank, own in enumerate(shares)]

        with team.exchange(_PLANNING) as exchange:
            assigned = exchange.deal(HeldRegions(regions, self._domain), assign, _Assigned)
        shares = assigned.shares.by_tensor()
        self._written, self._owned = partition.cut(holdings, shares), set(assigned.entries)
        with team.exchange(_PLANNING) as exchange:
            replicated = [
                h.name for h, own in zip(holdings, shares, strict=True) if own and own[0].holders > 1
            ]
            exchange.agree(_fingerprints(capture, replicated), _check_equal, NoneType)
        return {name: others for form in reversed(forms) for name, others in form.keys.aliases.items()}

    def _own_entries(self, capture: Capture) -> _Entries:
        """The `Spread` entries that no lower rank has."""
        if not self._owned or self._team.rank == 0:
            return _Entries({})
        return _Entries(
            {
                name: {key: entry for key, entry in entries.items() if key in self._owned}
                for name, entries in capture.spreads.items()
            }
        )

    def _lay_out(self, capture: Capture) -> list[FileLayout]:
        private = [_holding(name, leaf) for name, leaf in capture.private.items()]
        traits = [self._traits(leaf) for leaf in (*capture.tensors.values(), *capture.private.values())]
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
                for holding, own, (deferred, frozen, sources) in zip(
                    [*self._holdings, *private], written, traits, strict=True
                )
                for index, region in own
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


def _holding(name: str, leaf: Leaf) -> Holding:
    shape = tuple(leaf.shape)
    if isinstance(leaf, Computed):
        count = math.prod(shape)
        return Holding(name, DTYPE_NAMES[leaf.dtype], shape, False, (Region(0, count),) if count else ())
    regions = [
        region_of(shape, box, start, count) for data, box, start in leaf.pieces if (count := data.numel())
    ]
    return Holding(name, DTYPE_NAMES[leaf.dtype], shape, leaf.first_holder, tuple(regions))


def _fingerprints(capture: Capture, replicated: Sequence[str]) -> _Fingerprints:
    """Whole tensors that several ranks hold are written by any of them, so they had better be equal."""
    found = {}
    for name in replicated:
        leaf = capture.tensors[name]
        if isinstance(leaf, Sharded) and not leaf.first_holder and leaf.pieces[0].box is None:
            data = leaf.pieces[0].data
            if data.numel() == math.prod(leaf.shape):
                found[f"{data.device.type}:{name}"] = data
    return _Fingerprints(dict(zip(found, quick_fingerprints(found.values()), strict=True)))


def _check_equal(ranks: list[_Fingerprints]) -> None:
    sets, which = distinct(ranks)
    first: dict[str, int] = {}
    for index, found in enumerate(sets):
        differing = [
            key
            for key, value in found.by_name.items()
            if sets[first.setdefault(key, index)].by_name[key] != value
        ]
        if differing:
            keys = [key.partition(":")[2] for key in differing]
            raise StateMismatch(
                f"{', '.join(keys[:5])}{' and more' if keys[5:] else ''}: not the same on rank "
                f"{which.index(first[differing[0]])} and rank {which.index(index)}, but only "
                f"one copy would be saved. {_ADVICE} If these are buffers, give the module itself in "
                "place of its state_dict(), and rank 0's are saved.",
                mismatched=keys,
            )


def _owners(forms: list[_Form], which: list[int]) -> dict[int, list[str]]:
    """The `Spread` entries whose plain values each rank supplies. Checks that nothing is left out."""
    owner_of = {"": 0}
    names = [{tensor.name for tensor in form.pattern} for form in forms]
    owned: dict[int, list[str]] = {}
    for index, form in enumerate(forms):
        rank = which.index(index)
        for spread, keys in form.keys.spreads.items():
            if spread not in forms[0].keys.spreads:
                raise StateMismatch(
                    f"Rank {rank} saves {spread}, and rank 0 does not. {_ADVICE}", missing=[spread]
                )
            owned.setdefault(rank, []).extend(key for key in keys if owner_of.setdefault(key, index) == index)
        for tensor, scope in zip(form.pattern, form.scopes, strict=True):
            if tensor.name not in names[owner_of[scope]]:
                other = which.index(owner_of[scope])
                raise StateMismatch(
                    f"Rank {rank} saves {tensor.name}, and rank {other} does not. {_ADVICE}",
                    missing=[tensor.name],
                )
        for name, scope in form.keys.per_rank_scopes.items():
            if name not in forms[owner_of[scope]].keys.per_rank_scopes:
                raise StateMismatch(
                    f"Rank {rank} saves {name} as PerRank, and rank {which.index(owner_of[scope])} does not. "
                    "Give every rank that key, with engines.PerRank(None) where it has nothing to save.",
                    missing=[name],
                )
    return owned
