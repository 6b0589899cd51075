"""The `checkpoint-N` folders of a Trainer's output directory: ours, and those that it wrote by itself."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Collection
from typing import NamedTuple

from engines.catalog.entries import Entry, look_at
from engines.catalog.leftovers import remove_checkpoint, sweep_folder, unfinished_saves
from engines.loading.recovery import settled
from engines.storage.location import Location
from engines.storage.resolve import resolve

STATE_FILE = "trainer_state.json"
_NAME = re.compile(r"checkpoint-([0-9]+)")


class Folder(NamedTuple):
    saved: float
    step: int
    path: str
    entry: Entry | None
    """`None` for one in the Trainer's own format."""


def whole_folders(directory: str, timeout: float | None = None) -> list[Folder]:
    """Oldest save first. With a `timeout`, saves in flight are waited for."""
    root, found = resolve(directory), []
    for match in filter(None, map(_NAME.fullmatch, root.names())):
        folder = root.child(match[0])
        entry = look_at(folder) if timeout is None else settled(folder, timeout)
        if entry is not None and entry.summary is not None:
            found.append(Folder(entry.summary.created, int(match[1]), folder.path(), entry))
        elif entry is not None and entry.id is not None:
            found.append(Folder(os.path.getmtime(folder.path()), int(match[1]), folder.path(), entry))
        elif folder.exists(STATE_FILE):  # The Trainer writes it last, and we do after the commit.
            found.append(
                Folder(os.path.getmtime(folder.path(STATE_FILE)), int(match[1]), folder.path(), None)
            )
    return sorted(found, key=lambda folder: folder[:2])


def write_state(folder: Location, text: str) -> None:
    """The checkpoint holds the Trainer's state. The file is a copy, for the Trainer and other tools."""
    data = text.encode()
    with contextlib.suppress(FileNotFoundError):
        if folder.read(STATE_FILE, len(data) + 1) == data:
            return
    folder.write(STATE_FILE, data)


def rotate(directory: str, limit: int | None, protected: Collection[str], damaged: Collection[str]) -> None:
    """Keep `limit` checkpoints, among them the `protected`. A damaged one takes no sound one's place."""
    root = resolve(directory)
    for name in filter(_NAME.fullmatch, root.names()):
        if unfinished_saves(root.child(name)):
            sweep_folder(root.child(name), owned=False)
    if limit is None or limit <= 0:
        return
    sound = [
        folder.path
        for folder in whole_folders(directory)
        if folder.entry is None or (folder.entry.summary and folder.entry.id not in damaged)
    ]
    # By name, since a resumed state may spell the best checkpoint's path another way.
    kept = {os.path.basename(os.path.normpath(path)) for path in protected}
    spare = [path for path in sound if os.path.basename(path) not in kept]
    for path in spare[: max(0, len(sound) - limit)]:
        if not os.path.islink(path):
            # First, so that what a kill leaves is never taken for a checkpoint in the Trainer's format.
            resolve(path).delete(STATE_FILE)
            remove_checkpoint(resolve(path))
            shutil.rmtree(path, ignore_errors=True)
