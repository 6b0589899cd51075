"""Which of a save's ranks a folder has the files of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from engines.format.manifest import Summary


class Held(NamedTuple):
    world_size: int
    ranks: list[int] | None
    """`None` for all of them."""

    @classmethod
    def of(cls, summary: Summary | None) -> Held | None:
        return cls(summary.world_size, summary.ranks) if summary else None


def lacking_ranks(copies: Sequence[Held]) -> list[int]:
    """The ranks whose files are in none of a save's folders."""
    if not copies or any(held.ranks is None for held in copies):
        return []
    return sorted(set(range(copies[0].world_size)).difference(*(held.ranks or () for held in copies)))
