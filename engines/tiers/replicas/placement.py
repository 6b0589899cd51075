"""Which node sends what to which.

Each node sends one thing at a time and receives one at a time. All follow one order of the moves, so the
first that is unfinished always has both of its nodes at it, and none waits for ever.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Move(NamedTuple):
    sender: int
    receiver: int
    folder: str = ""
    """In the sender's tier."""
    ranks: Sequence[int] = ()
    """The saving ranks whose files go. By default, all that the folder has."""


class Holding(NamedTuple):
    """One saving rank's files in a folder of one node's tier."""

    node: int
    rank: int
    folder: str
    valid: bool


def ring_moves(nodes: Sequence[int], node: int, copies: int, folder: str) -> list[Move]:
    """One node's moves for a new save, whose part goes to the `copies` nodes that follow it."""
    place, moves = nodes.index(node), []
    for distance in range(1, copies + 1):
        moves.append(Move(node, nodes[(place + distance) % len(nodes)], folder))
        moves.append(Move(nodes[place - distance], node))
    return moves


def restoring_moves(nodes: Sequence[int], holdings: Sequence[Holding], copies: int) -> list[Move]:
    """All moves that put each rank's files on `copies + 1` nodes again, and replace each damaged copy."""
    load = dict.fromkeys(nodes, 0)
    by_rank: dict[int, dict[int, str | None]] = {}
    for holding in sorted(holdings):
        holders = by_rank.setdefault(holding.rank, {})
        holders[holding.node] = holders.get(holding.node) or (holding.folder if holding.valid else None)
        load[holding.node] += 1
    together: dict[tuple[tuple[int, str | None], ...], list[int]] = {}
    for rank, holders in sorted(by_rank.items()):
        together.setdefault(tuple(holders.items()), []).append(rank)
    moves = []
    for held, ranks in together.items():
        sources = [(node, folder) for node, folder in held if folder]
        if not sources:
            raise LookupError(f"no tier has valid files of rank {ranks[0]}")
        for turn, receiver in enumerate(_receivers(dict(held), load, ranks[0], copies)):
            sender, folder = sources[turn % len(sources)]
            moves.append(Move(sender, receiver, folder, ranks))
            load[receiver] += len(ranks)
    return moves


def _receivers(held: Mapping[int, str | None], load: Mapping[int, int], rank: int, copies: int) -> list[int]:
    receivers = [node for node, folder in held.items() if folder is None]
    if (lacking := copies + 1 - len(held)) > 0:
        # Of equally full nodes, the one that runs that rank would need no peer at the next resume.
        receivers += sorted(load.keys() - held.keys(), key=lambda n: (load[n], n != rank, n))[:lacking]
    return receivers
