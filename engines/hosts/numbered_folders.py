"""A directory in which a host numbers its checkpoints: ours, and those that it wrote by itself."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass

from engines.catalog.leftovers import remove_checkpoint, sweep_folder, unfinished_saves
from engines.catalog.pins import pinned_among
from engines.hosts.rotation import is_last_finite, removing
from engines.loading.trainer_runs import Folder, whole_folders
from engines.storage.resolve import resolve


@dataclass(frozen=True, kw_only=True)
class NumberedFolders:
    pattern: re.Pattern[str]
    """Of a folder's name, with a group for its number."""
    last_file: str
    """The host writes it last, so a folder in the host's own format is whole if it has it."""
    by_number: bool
    """Whether the host takes the highest number for the newest, and not the latest save."""
    follow_links: bool = False

    def number(self, path: str) -> int | None:
        match = self.pattern.fullmatch(os.path.basename(os.path.normpath(path)))
        return int(match[1]) if match else None

    def whole(self, directory: str, timeout: float | None = None) -> list[Folder]:
        """Oldest first. With a `timeout`, saves in flight are waited for."""
        root = resolve(directory, follow_links=self.follow_links)
        found = whole_folders(root, timeout, pattern=self.pattern, last_file=self.last_file)
        return sorted(found, key=lambda folder: folder.step) if self.by_number else found

    def rotate(
        self, directory: str, limit: int | None, protected: Collection[str], damaged: Collection[str]
    ) -> None:
        """Keep `limit` checkpoints, among them the `protected`. A damaged one takes no valid one's place."""
        root = resolve(directory)
        for name in root.names():
            if self.number(name) is not None and unfinished_saves(root.child(name)):
                sweep_folder(root.child(name), owned=False)
        if limit is None or limit <= 0:
            return
        valid = {
            folder.path: folder.entry
            for folder in self.whole(directory)
            if folder.entry is None or (folder.entry.summary and folder.entry.id not in damaged)
        }
        # By number, since a resumed state may spell the best checkpoint's path another way.
        kept = set(map(self.number, protected))
        spare = [path for path in valid if self.number(path) not in kept]
        pinned = pinned_among(root.names())
        for path in spare[: max(0, len(valid) - limit)]:
            if (entry := valid[path]) is not None and entry.id in pinned:
                continue
            if os.path.islink(path) or is_last_finite(path, list(filter(None, valid.values()))):
                continue
            with removing(path):
                # That file goes first, so that what a kill leaves is never taken for the host's own format.
                remove_checkpoint(resolve(path), directory=root, first=self.last_file)
                shutil.rmtree(path, ignore_errors=True)
