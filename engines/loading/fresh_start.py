"""A directory with no steps: is it a new run's, or is something amiss that a start from step 0 would hide?"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from engines.catalog.entries import look_at
from engines.errors import CheckpointNotFound, StorageError, printable, warn
from engines.format import names
from engines.storage.location import Location

_NAMES_LOOKED_AT = 32


def check(directory: Location) -> None:
    """Refuse a start from step 0 where the directory has no steps for another reason than being new."""
    path = Path(directory.path())
    for part in () if directory.remote else (path, *path.parents):
        if part.is_symlink() and not part.exists():
            raise StorageError(
                f"{part} is a link to {os.readlink(part)}, which is not there. Mount or create that first."
            )
    entry = look_at(directory)
    if entry is not None and entry.id is not None:
        advice = (
            "Read it with engines.load."
            if entry.step is None
            else f"Give the directory above it, and call load(state, step={entry.step}) for this very step."
        )
        raise CheckpointNotFound(f"{directory.path()} is one checkpoint, not a directory of steps. {advice}")


def mention_renamed(directory: Location) -> None:
    """A step that was copied here under another name was probably meant to be resumed."""
    with contextlib.suppress(OSError, StorageError):
        for name in sorted(directory.names())[:_NAMES_LOOKED_AT]:
            entry = look_at(directory.child(name))
            if entry is not None and entry.step is not None:
                warn(
                    f"{printable(entry.folder.path(), 1000)} is a checkpoint, but not named as a step. "
                    f"To load it, rename it {names.step_folder(entry.step)}."
                )
                return
