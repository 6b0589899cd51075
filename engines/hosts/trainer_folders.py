"""Keeping a Trainer's output directory: the copy of its state, and the removal of old checkpoints."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection

from engines.catalog.leftovers import remove_checkpoint, sweep_folder, unfinished_saves
from engines.loading.trainer_runs import FOLDER_NAME, STATE_FILE, whole_folders
from engines.storage.location import Location
from engines.storage.resolve import resolve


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
    for name in filter(FOLDER_NAME.fullmatch, root.names()):
        if unfinished_saves(root.child(name)):
            sweep_folder(root.child(name), owned=False)
    if limit is None or limit <= 0:
        return
    sound = [
        folder.path
        for folder in whole_folders(root)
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
