"""Pins, which keep a checkpoint from all pruning.

A pin is a file in the directory that is named after the save, so one listing shows them all. It needs no
lease. A pin is made and then the save is looked at, while a removal marks the save and then looks for its
pin. So of a pin and a removal at the same time, at least one sees the other, and gives way.
"""

from __future__ import annotations

from collections.abc import Iterable

from engines.errors import CheckpointError
from engines.storage.location import Location

_PREFIX = ".zero-ckpt-pin-"


class Pinned(CheckpointError):
    """A checkpoint was not removed, since it is pinned."""


def pin_file(save: str) -> str:
    return _PREFIX + save


def pinned_among(listing: Iterable[str]) -> set[str]:
    """The pinned saves, from a directory's names."""
    return {name.removeprefix(_PREFIX) for name in listing if name.startswith(_PREFIX)}


def is_pinned(directory: Location, save: str) -> bool:
    return directory.exists(pin_file(save))
