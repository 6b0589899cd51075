"""The `checkpoint-N` folders of a Hugging Face Trainer's output directory: ours, and its own."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from engines.catalog.entries import Entry, look_at
from engines.loading.recovery import settled
from engines.storage.location import Location

STATE_FILE = "trainer_state.json"
FOLDER_NAME = re.compile(r"checkpoint-([0-9]+)")


class Folder(NamedTuple):
    saved: float
    step: int
    path: str
    entry: Entry | None
    """`None` for one in the Trainer's own format."""


def whole_folders(
    root: Location,
    timeout: float | None = None,
    *,
    pattern: re.Pattern[str] = FOLDER_NAME,
    last_file: str = STATE_FILE,
) -> list[Folder]:
    """Oldest save first. With a `timeout`, saves in flight are waited for. The keywords serve other hosts."""
    found = []
    for match in filter(None, map(pattern.fullmatch, root.names())):
        folder = root.child(match[0])
        entry = look_at(folder) if timeout is None else settled(folder, timeout)
        if entry is not None and entry.summary is not None:
            found.append(Folder(entry.summary.created, int(match[1]), folder.path(), entry))
        elif entry is not None and entry.id is not None:
            found.append(Folder(_modified(folder), int(match[1]), folder.path(), entry))
        elif folder.exists(last_file):  # The Trainer writes it last, and we do after the commit.
            found.append(Folder(_modified(folder, last_file), int(match[1]), folder.path(), None))
    # A copy in a bucket has lost the files' times.
    return sorted(found, key=lambda folder: folder.step if root.remote else folder[:2])


def _modified(folder: Location, name: str = "") -> float:
    return 0 if folder.remote else os.path.getmtime(folder.path(name))
