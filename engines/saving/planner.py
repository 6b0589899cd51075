"""From each rank's capture to its files and the manifest. A plan is kept until the state changes form."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from engines.errors import StateMismatch
from engines.format.documents import dump
from engines.format.manifest import members
from engines.format.regions import Region, region_of
from engines.ranks.team import Team
from engines.staging import partition
from engines.staging.layout import Entry, FileLayout, lay_out
from engines.staging.partition import Classes, Holding, Share
from engines.state.capture import Capture, Leaf
from engines.state.fingerprints import quick_fingerprint
from engines.state.sharded import Computed, Sharded
from engines.state.tensors import DTYPE_NAMES

_PLANNING = "a save (planning)"
_ADVICE = "Wrap state that differs by rank in engines.PerRank."


class Planner:
    def __init__(self, team: Team, timeout: float, *, incremental: bool, defers: bool) -> None:
        self._team, self._timeout, self._incremental, self._defers = team, timeout, incremental, defers
        self._form: Any = None
        self._written: list[list[tuple[int, Region]]] = []
        self._owned: set[str] = set()
        self._sent: bytes | None = None
        self._foreign: list[Any] = []
        self._local_form: Any = None
        self._layouts: list[FileLayout] = []
        self._index = b""
        self.tensor_bytes = 0

    def look(self, capture: Capture) -> tuple[bool, bool]:
        """Whether this rank needs a new plan, and whether it has news for rank 0's tree."""
        self._holdings = [_holding(name, leaf) for name, leaf in capture.tensors.items()]
        self._seen = (
            self._holdings,
            capture.aliases,
            {name: list(keys) for name, keys in capture.spreads.items()},
            {name: capture.scopes.get(name, "") for name in capture.per_rank},
        )
        return self._seen != self._form, self._team.rank > 0 and dump(
            self._own_entries(capture)
        ) != self._sent

    def replan(self, capture: Capture, domains: Sequence[Any]) -> None:
        """Collective, after `look`."""
        team, holdings = self._team, self._holdings
        self._form = self._local_form = None
        if team.size == 1:
            self._written = [list(enumerate(holding.regions)) for holding in holdings]
            aliases = capture.aliases
        else:
            aliases = self._share_out(capture, domains)
        pattern, regions = partition.describe(
            [
                h._replace(regions=tuple(r for _, r in own))
                for h, own in zip(holdings, self._written, strict=True)
            ]
            if team.size > 1
            else holdings
        )
        patterns, which = team.distinct(_PLANNING, self._timeout, pattern)

        def index(all_regions: list[Any]) -> int:
            classes = Classes(patterns, which, all_regions)
            self._index = members(**classes.index(), aliases=aliases)
            return classes.tensor_bytes

        self.tensor_bytes = team.agree(_PLANNING, self._timeout, lambda: regions, index)
        self._form = self._seen

    def _share_out(self, capture: Capture, domains: Sequence[Any]) -> dict[str, list[str]]:
        team, holdings = self._team, self._holdings
        pattern, regions = partition.describe(holdings)
        scopes = [capture.scopes.get(holding.name, "") for holding in holdings]
        forms, which = team.distinct(
            _PLANNING, self._timeout, (pattern, scopes, self._seen[2], capture.aliases, self._seen[3])
        )

        def decide(all_regions: list[Any]) -> list[Any]:
            shares = Classes([form[0] for form in forms], which, all_regions).shares(domains)
            owned = _owners(forms, which)
            return [(*share, owned.get(rank, [])) for rank, share in enumerate(shares)]

        classes, by_class, owned = team.deal(_PLANNING, self._timeout, lambda: regions, decide)
        decoded = {int(index): [Share(*share) for share in shares] for index, shares in by_class.items()}
        shares = [decoded[index] for index in classes]
        self._written, self._owned = partition.cut(holdings, shares), set(owned)
        self._check_replicas(
            [
                (capture.tensors[h.name], h)
                for h, own in zip(holdings, shares, strict=True)
                if own and own[0].holders > 1
            ]
        )
        return {name: others for form in reversed(forms) for name, others in form[3].items()}

    def _check_replicas(self, replicated: list[tuple[Leaf, Holding]]) -> None:
        """Whole tensors that several ranks hold are written by any of them, so they had better be equal."""
        prints: dict[str, int] = {}

        def take() -> None:
            for leaf, holding in replicated:
                if isinstance(leaf, Sharded) and not leaf.first_holder and leaf.pieces[0].box is None:
                    data = leaf.pieces[0].data
                    if data.numel() == math.prod(leaf.shape):
                        prints[f"{data.device.type}:{holding.name}"] = quick_fingerprint(data)

        self._team.agree(_PLANNING, self._timeout, take)
        sets, which = self._team.distinct(_PLANNING, self._timeout, prints)

        def compare(_: object) -> None:
            first: dict[str, tuple[int, int]] = {}
            for index, found in enumerate(sets):
                differing = [
                    key for key, value in found.items() if first.setdefault(key, (value, index))[0] != value
                ]
                if differing:
                    keys = [key.partition(":")[2] for key in differing]
                    raise StateMismatch(
                        f"{', '.join(keys[:5])}{' and more' if keys[5:] else ''}: not the same on rank "
                        f"{which.index(first[differing[0]][1])} and rank {which.index(index)}, but only "
                        f"one copy would be saved. {_ADVICE} If these are buffers, give the module itself in "
                        "place of its state_dict(), and rank 0's are saved.",
                        mismatched=keys,
                    )

        self._team.agree(_PLANNING, self._timeout, lambda: None, compare)

    def _own_entries(self, capture: Capture) -> dict[str, dict[str, Any]]:
        """The `Spread` entries that no lower rank has."""
        if not self._owned:
            return {}
        return {
            name: {k: v for k, v in entries.items() if k in self._owned}
            for name, entries in capture.spreads.items()
        }

    def gather_tree(self, capture: Capture) -> None:
        """Collective. Bring rank 0 up to date with the entries that only other ranks have."""
        entries = self._own_entries(capture) if self._team.rank else {}
        self._team.agree(
            _PLANNING, self._timeout, lambda: entries, lambda sent: setattr(self, "_foreign", sent)
        )
        self._sent = dump(entries)

    def body(self, capture: Capture, notes: Mapping[str, Any], omitted: Sequence[Any]) -> bytes:
        """On rank 0: the manifest but for its summary and parts."""
        noted = {
            key: {**capture.notes.get(key, {}), **notes.get(key, {})} for key in (*capture.notes, *notes)
        }
        varying = members(omitted=omitted, notes={key: note for key, note in noted.items() if note})
        return b"%s,\n%s,\n%s" % (self._index, varying, members(tree=capture.tree(self._foreign)))

    def layouts(self, capture: Capture) -> list[FileLayout]:
        private = [_holding(name, leaf) for name, leaf in capture.private.items()]
        leaves = [*capture.tensors.values(), *capture.private.values()]
        traits = [self._traits(leaf) for leaf in leaves]
        if (private, traits) != self._local_form:
            written = [*self._written, *(list(enumerate(holding.regions)) for holding in private)]
            entries = []
            for holding, own, (deferred, frozen, sources) in zip(
                [*self._holdings, *private], written, traits, strict=True
            ):
                name, dtype, shape, _, held = holding
                for index, region in own:
                    skip = region.start - held[index].start
                    entries.append(Entry(name, dtype, shape, region, sources[index], skip, deferred, frozen))
            self._layouts, self._local_form = (
                lay_out(entries, incremental=self._incremental),
                (private, traits),
            )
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


def per_rank_members(capture: Capture) -> bytes:
    tensors = [(name, DTYPE_NAMES[leaf.dtype], leaf.shape) for name, leaf in capture.private.items()]
    return members(tensors=tensors, values=capture.per_rank)


def _holding(name: str, leaf: Leaf) -> Holding:
    shape = tuple(leaf.shape)
    if isinstance(leaf, Computed):
        count = math.prod(shape)
        return Holding(name, DTYPE_NAMES[leaf.dtype], shape, False, (Region(0, count),) if count else ())
    regions = [
        region_of(shape, box, start, count) for data, box, start in leaf.pieces if (count := data.numel())
    ]
    return Holding(name, DTYPE_NAMES[leaf.dtype], shape, leaf.first_holder, tuple(regions))


def _owners(forms: list[Any], which: list[int]) -> dict[int, list[str]]:
    """The `Spread` entries whose plain values each rank supplies. Checks that nothing is left out."""
    owner_of = {"": 0}
    names = [{entry[0] for entry in form[0]} for form in forms]
    owned: dict[int, list[str]] = {}
    for index, (pattern, scopes, spreads, _, per_rank) in enumerate(forms):
        rank = which.index(index)
        for spread, keys in spreads.items():
            if spread not in forms[0][2]:
                raise StateMismatch(
                    f"Rank {rank} saves {spread}, and rank 0 does not. {_ADVICE}", missing=[spread]
                )
            owned.setdefault(rank, []).extend(key for key in keys if owner_of.setdefault(key, index) == index)
        for (name, *_), scope in zip(pattern, scopes, strict=True):
            if name not in names[owner_of[scope]]:
                other = which.index(owner_of[scope])
                raise StateMismatch(
                    f"Rank {rank} saves {name}, and rank {other} does not. {_ADVICE}", missing=[name]
                )
        for name, scope in per_rank.items():
            if name not in forms[owner_of[scope]][4]:
                raise StateMismatch(
                    f"Rank {rank} saves {name} as PerRank, and rank {which.index(owner_of[scope])} does not. "
                    "Give every rank that key, with engines.PerRank(None) where it has nothing to save.",
                    missing=[name],
                )
    return owned
