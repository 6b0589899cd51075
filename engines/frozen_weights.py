"""`trainable_only`: leaving out weights that were never trained, and checking the live ones at load.

Only reading all of a weight shows that it has not changed, since writes through `.data` leave no trace. An
eager snapshot does that in the foreground. Any other reads there only the weights whose outward signs have
changed, and stores those that differ. It reads the rest in the background, and fails if one of them differs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import nn

from engines.errors import SaveFailed, StateMismatch, printable
from engines.ranks.team import Team
from engines.staging.devices import SideStreams
from engines.state.capture import Capture
from engines.state.fingerprints import MODULUS, additive_fingerprints, quick_fingerprints, sample
from engines.state.sharded import Sharded
from engines.state.stored import Stored
from engines.state.tensors import DTYPE_NAMES
from engines.torch_private import version_of

_Weights = Mapping[str, Sequence[torch.Tensor]]
_Shares = dict[str, dict[str, tuple[int, int]]]
"""By tensor and piece: its additive fingerprints, exact and in bfloat16."""


class _News(NamedTuple):
    changed: list[str]
    unrecorded: bool

    @classmethod
    def on_any_rank(cls, ranks: list[_News]) -> _News:
        changed = {name for rank in ranks for name in rank.changed}
        return cls(sorted(changed), any(rank.unrecorded for rank in ranks))


class _Frozen(NamedTuple):
    kinds: dict[str, tuple[str, tuple[int, ...]]]
    """Each weight's dtype and shape."""
    shares: _Shares


class _Live(NamedTuple):
    expected: dict[str, tuple[int, tuple[str, str]]]
    """Which of its two saved fingerprints each weight must match, and those."""
    shares: _Shares


class _Signs(NamedTuple):
    """What is cheap to learn of a weight's pieces. Only a small edit through `.data` leaves it as it was."""

    addresses: list[int]
    versions: list[int]
    samples: list[int]


class FrozenWeights:
    """A weight counts as trained once it has been seen trainable, has changed, or came from a checkpoint."""

    def __init__(self) -> None:
        self._trained: set[str] = set()
        self._first_seen: dict[str, list[int]] = {}
        self._signs: dict[str, _Signs] = {}
        """As they were when all of the weight was last found unchanged."""
        self._checking = threading.Lock()
        self._records: dict[str, Any] = {}

    def observe(self, capture: Capture) -> list[str]:
        """Returns the weights that this rank has newly found changed."""
        weights = {}
        for name, leaf in capture.tensors.items():
            if not (isinstance(leaf, Sharded) and leaf.frozen):
                self._trained.add(name)
            elif name not in self._trained:
                weights[name] = [piece.data.detach() for piece in leaf.pieces]
        signs = _signs(weights)
        later = {
            name: pieces
            for name, pieces in weights.items()
            if capture.snapshot != "eager" and self._signs.get(name) == signs[name]
        }
        changed = []
        for name, seen in _fingerprints({n: p for n, p in weights.items() if n not in later}).items():
            if self._first_seen.setdefault(name, seen) == seen:
                self._signs[name] = signs[name]
            else:
                changed.append(name)
        if later:
            streams = SideStreams(piece.device for pieces in later.values() for piece in pieces)
            capture.checks.append(lambda advance: self._check(later, signs, streams, advance))
        return changed

    def _check(
        self, weights: _Weights, signs: dict[str, _Signs], streams: SideStreams, advance: Callable[[], None]
    ) -> None:
        def watched(piece: torch.Tensor) -> torch.Tensor:
            advance()
            return piece

        # One at a time, for the device memory that it takes.
        with self._checking, streams.use():
            found = _fingerprints(weights, watched)
            differing = {name: weights[name] for name in found if found[name] != self._first_seen[name]}
            # A weight whose signs have changed by now was edited after the save, which is allowed.
            hidden = [name for name, now in _signs(differing).items() if now == signs[name]]
        for name in differing:
            self._signs.pop(name, None)
        if hidden:
            raise SaveFailed(
                f"the frozen {_some(hidden)} had been edited through .data or numpy when trainable_only left "
                "it out. Save again, and it is stored. With checkpoint.snapshot set to eager, such an edit "
                "is found in time"
            )

    def observe_state(self, state: Mapping[Any, Any], rank: int) -> None:
        """Note how the weights start out, to know later which ones were trained and then frozen."""
        self.observe(
            Capture({key: item for key, item in state.items() if isinstance(item, nn.Module)}, rank=rank)
        )
        # Scripts often set a few rows through `.data` after a resume, so the next save looks at everything.
        self._signs.clear()

    def loaded(self, names: Iterable[str]) -> None:
        self._trained.update(names)

    def omit(self, capture: Capture, team: Team, purpose: str) -> list[Any]:
        """Collective. Takes the frozen weights out of the capture, and gives rank 0 their records."""
        changed = self.observe(capture)
        unrecorded = any(name not in self._records for name in self._frozen(capture))
        news = team.agree(purpose, _News(changed, unrecorded), _News.on_any_rank, _News)
        self._trained.update(news.changed)
        frozen = self._frozen(capture)
        if news.unrecorded:
            kinds = {name: (DTYPE_NAMES[leaf.dtype], tuple(leaf.shape)) for name, leaf in frozen.items()}
            reports = team.gather(purpose, _Frozen(kinds, _shares(frozen)))
            totals = _totals([report.shares for report in reports])
            self._records = dict.fromkeys(frozen)
            for report in reports:
                self._records.update({n: (n, *kind, *totals[n]) for n, kind in report.kinds.items()})
        for name in frozen:
            del capture.forms[name]
        return [record for name, record in self._records.items() if record and name not in self._trained]

    def _frozen(self, capture: Capture) -> dict[str, Sharded]:
        return {
            name: leaf
            for name, leaf in capture.tensors.items()
            if isinstance(leaf, Sharded) and name not in self._trained
        }


def check_unchanged(pairs: Sequence[tuple[Stored, Sharded]], team: Team, purpose: str, path: str) -> None:
    """Collective. The live weights that a checkpoint left out must be those that it was saved beside."""

    def compare(reports: list[_Live]) -> None:
        totals = _totals([report.shares for report in reports])
        expected = {name: value for report in reports for name, value in report.expected.items()}
        differing = [name for name, (kind, prints) in expected.items() if totals[name][kind] != prints[kind]]
        if differing:
            raise StateMismatch(
                f"{path} was saved with trainable_only beside other frozen weights than this model has: "
                f"{_some(differing)}. Load the same base model first. Nothing was changed.",
                mismatched=differing,
            )

    # Across precisions only the bits that bfloat16 keeps can be compared.
    expected = {s.name: (int(s.dtype != live.dtype), s.omitted or ("", "")) for s, live in pairs}
    shares = _shares({stored.name: live for stored, live in pairs})
    team.agree(purpose, _Live(expected, shares), compare, NoneType)


def _some(names: list[str]) -> str:
    return printable(", ".join(names[:5])) + (" and more" if names[5:] else "")


def _fingerprints(
    weights: _Weights, part: Callable[[torch.Tensor], torch.Tensor] = lambda piece: piece
) -> dict[str, list[int]]:
    found = iter(quick_fingerprints(part(piece) for pieces in weights.values() for piece in pieces))
    return {name: [next(found) for _ in pieces] for name, pieces in weights.items()}


def _signs(weights: _Weights) -> dict[str, _Signs]:
    samples = _fingerprints(weights, sample)
    return {
        name: _Signs(
            addresses=[piece.data_ptr() for piece in pieces],
            versions=[version_of(piece) for piece in pieces if not piece.is_inference()],
            samples=samples[name],
        )
        for name, pieces in weights.items()
    }


def _shares(leaves: Mapping[str, Sharded]) -> _Shares:
    pieces = [(name, piece) for name, leaf in leaves.items() for piece in leaf.pieces if piece.data.numel()]
    found = additive_fingerprints((tuple(leaves[name].shape), piece) for name, piece in pieces)
    shares: _Shares = {name: {} for name in leaves}
    for (name, piece), share in zip(pieces, found, strict=True):
        shares[name][f"{piece.box}/{piece.start}"] = share
    return shares


def _totals(ranks: list[_Shares]) -> dict[str, list[str]]:
    """Replicas of a piece count once. If they differ, the total must match nothing."""
    pieces: dict[str, set[tuple[str, int, int]]] = {}
    for shares in ranks:
        for name, own in shares.items():
            pieces.setdefault(name, set()).update((where, a, b) for where, (a, b) in own.items())
    return {
        name: [f"{total % MODULUS:016x}" for total in (sum(p[1] for p in own), sum(p[2] for p in own))]
        for name, own in pieces.items()
    }
