"""From a path and perhaps a step to one checkpoint, and to the directory that it lies in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from engines.catalog.entries import Entry, look_at, look_at_each, names_in, steps_in
from engines.catalog.index import Index
from engines.errors import CheckpointNotFound, ConfigError
from engines.format import names
from engines.storage.location import Location
from engines.storage.resolve import resolve, split


class Found(NamedTuple):
    directory: Location
    step: int | None
    entries: list[Entry]
    """The saves of that step, oldest first. Usually there is one."""

    def newest(self) -> Entry:
        if not self.entries:
            raise self.absent()
        return self.entries[-1]

    def valid(self) -> Entry:
        entry = self.newest()
        if entry.problem is not None:
            raise entry.problem
        return entry

    def absent(self) -> CheckpointNotFound:
        steps = sorted(set(steps_in(names_in(self.directory)).values()))
        if not steps:
            return CheckpointNotFound(
                f"There is no checkpoint at {self.directory.path()}, and no step in it. For one that is not "
                "named step-N, give its own folder."
            )
        shown = ", ".join(["..."] * (len(steps) > 20) + [*map(str, steps[-20:])])
        return CheckpointNotFound(f"{self.directory.path()} has no step {self.step}. It has: {shown}.")


def find(
    path: str | os.PathLike[str],
    step: int | None,
    storage_options: Mapping[str, Any] | None,
    *,
    follow_links: bool = False,
    or_newest: bool = True,
) -> Found:
    """`path` is a checkpoint's folder, or a directory. Without `or_newest`, a directory needs a `step`."""
    if step is not None and (type(step) is not int or step < 0):
        raise ConfigError(f"step must be a whole number from 0 up, not {step!r}.")

    def locate(where: str | os.PathLike[str]) -> Location:
        return resolve(where, storage_options, follow_links=follow_links, timeout=None)

    # A link, such as `latest`, is pruned by the directory that it leads into.
    place = locate(path)
    place = place if place.remote else locate(os.path.realpath(place.path()))
    above, name = split(path, place)
    named = names.folder_step(name)
    own = look_at(place, name, named)
    if own is not None and own.id is None and named is None:
        own = None  # Another program's manifest.json.
    if named is not None and step not in (None, named):
        raise ConfigError(f"{place.path()} is step {named}, not step {step}. Give the directory above it.")
    if named is not None or (own is not None and step in (None, own.step)):
        return Found(locate(above), own.step if own else named, [own] if own else [])
    if step is not None:
        return find_step(place, step)
    newest = Index(place).entries()[-1:]
    if newest and not or_newest:
        raise ConfigError(f"{place.path()} is a directory of checkpoints. Say which, with step= (--step).")
    return Found(place, newest[0].step if newest else None, newest)


def find_step(directory: Location, step: int) -> Found:
    folders = {name: step for name, other in steps_in(names_in(directory)).items() if other == step}
    return Found(directory, step, look_at_each(directory, folders))
