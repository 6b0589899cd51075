"""Where replicas lie in a tier. Each is an ordinary part of a checkpoint, whose manifest goes in last."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection

from engines.catalog.entries import Entry, look_at, names_in
from engines.catalog.index import Index
from engines.format import names
from engines.storage.location import Location

_FOLDER = "replicas"
_NAME = re.compile(rf"({names.SAVE_ID})-rank[0-9]+-[0-9a-f]{{8}}")


def replica_name(save: str, first_rank: int, job: str) -> str:
    """`job` makes the copy, so one that restores a damaged replica leaves it to those that still read it."""
    return f"{_FOLDER}/{save}-rank{first_rank:05d}-{job}"


def list_replicas(tier: Location) -> list[Entry]:
    """Those that are finished. One whose manifest cannot be read is as good as none."""
    entries = (look_at(tier.child(name), name) for name in _saves_by_name(tier))
    return [entry for entry in entries if entry and entry.summary]


def list_with_replicas(tier: Location) -> list[Entry]:
    """The node's own parts first."""
    return [entry for entry in Index(tier).entries() if entry.summary] + list_replicas(tier)


def saves_received(tier: Location) -> set[str]:
    """The saves of which a replica was finished here, even if its manifest has been damaged since."""
    return {save for name, save in _saves_by_name(tier).items() if tier.child(name).exists(names.MANIFEST)}


def remove_replicas(tier: Location, keep: Collection[str] = ()) -> bool:
    """Also those that were never finished. Returns whether any are kept."""
    saves = _saves_by_name(tier)
    for name, save in saves.items():
        if save not in keep:
            remove_replica(tier.child(name))
    if not (kept := any(save in keep for save in saves.values())):
        tier.child(_FOLDER).remove_if_empty()
    return kept


def remove_replica(folder: Location) -> None:
    folder.delete(names.MANIFEST)
    with contextlib.suppress(FileNotFoundError):
        folder.sync()
    folder.delete(*folder.names(), *folder.temporaries())
    folder.remove_if_empty()


def _saves_by_name(tier: Location) -> dict[str, str]:
    found = map(_NAME.fullmatch, sorted(names_in(tier.child(_FOLDER))))
    return {f"{_FOLDER}/{match[0]}": match[1] for match in found if match}
