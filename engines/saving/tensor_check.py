"""Finding the tensors that several ranks hold, and that are not the same on all of them.

A new plan compares all their bytes. Each later save compares samples, and a difference there calls for a new
plan. The lowest holder of a tensor that differs writes it as the checkpoint's, and each other holder writes
its own beside it.
"""

from __future__ import annotations

import copy
import enum
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from engines.format.checksums import digest
from engines.format.documents import dump
from engines.format.regions import Region
from engines.ranks.team import Team, distinct
from engines.saving.differences import Concern, Digests, concern_about_tensor, disagree
from engines.saving.inventory import Inventory
from engines.staging.devices import SideStreams
from engines.staging.partition import Holding, WriterShare
from engines.staging.samples import Sampled, Sampler, runs_for_each
from engines.state.capture import Capture, Holder
from engines.state.fingerprints import quick_fingerprints
from engines.state.forms import Leaf
from engines.state.sharded import Sharded

_ALONE = -1
"""In place of a group, for what is sampled only to see whether it is finite."""
_SMALL_COUNTERS = 1 << 16
_FEW_TENSORS, _FEW_BYTES = 32, 16 << 20

CountNotFinite = Callable[[SideStreams | None], tuple[int, int]]
"""The tensors with a NaN and those with an infinity. Off the caller's thread it needs the save's streams."""


class TensorReport(NamedTuple):
    replicated: Digests
    apart: Digests
    """Of the tensors that are known to differ, in case they have become equal again."""
    working_copies: Digests
    nan: list[str]
    infinite: list[str]


class Held(NamedTuple):
    """A rank's tensors at one save. The checkpoint's come first, and then its private ones."""

    leaves: Mapping[str, Leaf]
    data: Sequence[Any]
    positions: list[int]
    """Of the pieces of the leaves in the data, but for empty ones."""
    private: list[Holding]
    """These may change their form with no new plan."""
    working_copies: dict[str, torch.Tensor]


class _Section(enum.IntEnum):
    """Which of a report's digests a sample goes into."""

    REPLICATED, APART, WORKING_COPIES = range(3)


class _Piece(NamedTuple):
    """In an order that all of its holders agree on."""

    group: int
    dtype: str
    name: str
    region: str
    position: int
    """Among all pieces of the state, in the state's order."""


class _Whole(NamedTuple):
    digests: Digests
    pieces: int


class _Verdict(NamedTuple):
    equal: bool
    pieces: int


class _Fingerprints(NamedTuple):
    pieces: list[tuple[str, str, int, Concern]]
    """The tensor's name, which piece of it and on which kind of device, and its fingerprint."""


class _Differing(NamedTuple):
    tensors: dict[str, Concern]


class TensorCheck:
    def __init__(self, team: Team, purpose: str) -> None:
        self._team, self._purpose = team, purpose
        self.differing: dict[str, Concern] = {}
        self.turn = 0
        self._once_equal: set[str] = set()
        self._replicas: list[_Piece] = []
        self._runs = 0
        self._sampler = Sampler()
        self._aimed_for: object = None
        self._order: list[int] = []
        self._sections: list[tuple[int, _Section, int, int]] = []
        self._were_apart = False

    def forget(self) -> None:
        """The state's form has changed, so nothing can be compared until `compare` has run."""
        self._replicas, self._runs, self._aimed_for = [], 0, None

    def compare(
        self, capture: Capture, holdings: Sequence[Holding], shares: Sequence[Sequence[WriterShare]]
    ) -> None:
        """Collective. Reads all of what several ranks hold."""
        shared = {holding.name: capture.tensors[holding.name] for holding in holdings}
        team, tensors = self._team, [data for _, data in _pieces(shared)]
        held: Iterable[tuple[Holding, Region, WriterShare]] = (
            (holding, region, share)
            for holding, own in zip(holdings, shares, strict=True)
            if isinstance(shared[holding.name], Sharded)
            for region, share in zip(holding.regions, own, strict=True)
        )
        replicas = sorted(
            _Piece(share.group, holding.dtype, holding.name, repr(region), position)
            for position, (holding, region, share) in enumerate(held)
            if share.holders > 1
        )
        with team.exchange(self._purpose) as exchange:
            # A deferred piece may yet take in the edits of its working copy, so that counts as a part of it.
            copies = _working_copies({piece.name: shared[piece.name] for piece in replicas})
            found = quick_fingerprints([*(tensors[piece.position] for piece in replicas), *copies.values()])
            of_copies = dict(zip(copies, found[len(replicas) :], strict=True))
            prints = [own + of_copies.get(piece.name, 0) for piece, own in zip(replicas, found, strict=False)]
            by_group = itertools.groupby(zip(replicas, prints, strict=True), lambda pair: pair[0].group)
            digests = {group: digest(dump([value for _, value in pairs])) for group, pairs in by_group}
            verdict = exchange.agree(_Whole(digests, len(tensors)), _judge_whole, _Verdict)
        self.differing = {}
        if not verdict.equal:
            own = [
                (
                    piece.name,
                    f"{piece.region} on {tensors[piece.position].device.type}",
                    value,
                    concern_about_tensor(capture, piece.name, once_equal=piece.name in self._once_equal),
                )
                for piece, value in zip(replicas, prints, strict=True)
            ]
            self.differing = team.agree(self._purpose, _Fingerprints(own), _differing, _Differing).tensors
        self._once_equal = {piece.name for piece in replicas} - self.differing.keys()
        self._replicas, self._runs = replicas, runs_for_each(verdict.pieces)
        self.turn, self._aimed_for, self._were_apart = 0, None, False

    def compare_working_copies(self, capture: Capture) -> list[str]:
        """Collective. The tensors whose working copies differ. Nothing is kept, since a step mends those."""
        copies = _working_copies({n: leaf for n, leaf in capture.tensors.items() if n not in self.differing})
        with self._team.exchange(self._purpose) as exchange:
            prints = zip(copies.items(), quick_fingerprints(copies.values()), strict=True)
            own = [(name, whole.device.type, value, Concern.DRIFT) for (name, whole), value in prints]
            return list(exchange.agree(_Fingerprints(own), _differing, _Differing).tensors)

    def look(self, capture: Capture, held: Held) -> TensorReport:
        copies = held.working_copies
        form = held.private, list(copies), [whole.nbytes for whole in copies.values()]
        if form != self._aimed_for:
            self._aim(capture, _pieces(held.leaves), copies)
            self._aimed_for = form
        if self._team.size == 1:
            return TensorReport({}, {}, {}, [], [])
        tensors = [*map(held.data.__getitem__, held.positions), *copies.values()]
        samples = self._sampler.take(list(map(tensors.__getitem__, self._order)), self.turn)
        digests: tuple[Digests, Digests, Digests] = {}, {}, {}
        for group, section, start, end in self._sections:
            digests[section][group] = digest(memoryview(samples)[start:end])
        return TensorReport(*digests, *self._sampler.not_finite(samples))

    def later(self, data: Sequence[Any], *held: Inventory) -> CountNotFinite | None:
        """On a lone rank, whose samples nothing waits for. `held` is what `look` was last given."""
        if self._team.size > 1:
            return None
        sampler, order, turn = self._sampler, self._order, self.turn

        def count(streams: SideStreams | None) -> tuple[int, int]:
            positions = [position for each in held for position in each.positions]
            samples = sampler.take([data[positions[index]] for index in order], turn, streams)
            nan, infinite = sampler.not_finite(samples)
            return len(nan), len(infinite)

        return count

    def has_changed(self, reports: Sequence[TensorReport]) -> bool:
        """On rank 0: whether tensors have drifted apart, or all that had may be equal again."""
        were_apart, self._were_apart = self._were_apart, disagree(report.apart for report in reports)
        return disagree(report.replicated for report in reports) or (were_apart and not self._were_apart)

    def _aim(
        self, capture: Capture, pieces: list[tuple[str, torch.Tensor]], copies: Mapping[str, torch.Tensor]
    ) -> None:
        sections: dict[tuple[int, _Section], list[int]] = {}
        for piece in self._replicas:
            section = _Section.APART if piece.name in self.differing else _Section.REPLICATED
            # Buffers part ways again at the next step, so it does not matter if they are equal now.
            if section is _Section.REPLICATED or not _is_buffer(capture.tensors[piece.name]):
                sections.setdefault((piece.group, section), []).append(piece.position)
        rest = set(range(len(pieces))).difference(*sections.values())
        floats = [n for n in sorted(rest) if pieces[n][1].is_floating_point() or pieces[n][1].is_complex()]
        sections[_ALONE, _Section.REPLICATED] = sorted(floats, key=lambda n: str(pieces[n][1].dtype))
        places = {name: at for at, name in enumerate(copies, len(pieces)) if name not in self.differing}
        if places and self._runs:
            # The plan knows nothing of these, so their group is the ranks that have the same ones.
            group = int(digest(dump(list(places))), 16)
            sections[group, _Section.WORKING_COPIES] = list(places.values())
        for piece in self._replicas:
            if piece.name in places:
                sections[piece.group, _Section.REPLICATED].append(places[piece.name])
        runs, sampled = self._runs or runs_for_each(len(pieces)), []
        whole = _in_small_objects(capture, self._replicas, pieces) - self.differing.keys()
        pieces += copies.items()
        for (group, section), positions in sections.items():
            for name, data in (pieces[position] for position in positions):
                is_whole = group != _ALONE and (name in whole or _is_plain(capture, name, data))
                count = data.nbytes if is_whole else runs
                sampled.append(Sampled(name, data.dtype, data.nbytes, count, section is not _Section.APART))
        self._sampler = copy.copy(self._sampler)  # An earlier save may have yet to take its samples.
        self._sampler.aim(sampled)
        self._order = [position for positions in sections.values() for position in positions]
        edges = map(self._sampler.start, itertools.accumulate(map(len, sections.values()), initial=0))
        self._sections = [
            (*key, *span)
            for key, span in zip(sections, itertools.pairwise(edges), strict=True)
            if key[0] != _ALONE
        ]


def _pieces(leaves: Mapping[str, Leaf]) -> list[tuple[str, torch.Tensor]]:
    return [
        (name, piece.data)
        for name, leaf in leaves.items()
        if isinstance(leaf, Sharded)
        for piece in leaf.pieces
        if piece.data.numel()
    ]


def _working_copies(leaves: Mapping[str, Leaf]) -> dict[str, torch.Tensor]:
    return {
        name: leaf.working_copy
        for name, leaf in leaves.items()
        if isinstance(leaf, Sharded) and leaf.working_copy is not None
    }


def _is_buffer(leaf: Leaf) -> bool:
    return isinstance(leaf, Sharded) and leaf.first_holder


def _is_plain(capture: Capture, name: str, data: torch.Tensor) -> bool:
    """Arrays, generators and an object's counters may differ in one element, so all of them is compared."""
    if name in capture.plain:
        return True
    counts = not data.is_floating_point() and data.nbytes <= _SMALL_COUNTERS
    return counts and capture.holder_of(name) is Holder.OBJECT


def _in_small_objects(
    capture: Capture, replicas: Sequence[_Piece], pieces: Sequence[tuple[str, torch.Tensor]]
) -> set[str]:
    """A replay buffer, say, starts out equal and then differs in a few rows, which a sample would miss."""
    # By group too, so that all holders of a tensor decide alike.
    entries: dict[tuple[int, str], list[_Piece]] = {}
    for piece in replicas:
        if capture.holder_of(piece.name) is Holder.OBJECT:
            entries.setdefault((piece.group, piece.name.partition("/")[0]), []).append(piece)
    return {
        piece.name
        for own in entries.values()
        if len(own) <= _FEW_TENSORS and sum(pieces[each.position][1].nbytes for each in own) <= _FEW_BYTES
        for piece in own
    }


def _judge_whole(ranks: list[_Whole]) -> _Verdict:
    reports = distinct(ranks)[0]
    return _Verdict(not disagree(own.digests for own in reports), max(own.pieces for own in reports))


def _differing(ranks: list[_Fingerprints]) -> _Differing:
    first: dict[tuple[str, str], int] = {}
    return _Differing(
        {
            name: concern
            for report in distinct(ranks)[0]
            for name, where, value, concern in report.pieces
            if first.setdefault((name, where), value) != value
        }
    )
