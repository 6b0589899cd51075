"""Metrics that were attached to checkpoints after their saves. All of a directory's are in one file."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, TypeAdapter

from engines.catalog.index import Index
from engines.catalog.merged_files import read_all
from engines.errors import CorruptCheckpoint
from engines.format import documents, names
from engines.storage.location import Location

_PREFIX = ".zero-ckpt-metrics-"
_NAME = re.compile(re.escape(_PREFIX) + "[0-9a-f]{16}")
_MOST_REMOVED = 1000
"""For the history's sake, the metrics of this many pruned checkpoints are kept."""

_Number = Annotated[float, Field(allow_inf_nan=False)]
_Stamped = dict[str, dict[str, tuple[_Number | None, _Number]]]
"""By save and by name: the value, and when it was recorded."""
_FILE = TypeAdapter(_Stamped)


def recorded_in(directory: Location, listing: list[str] | None = None) -> dict[str, dict[str, float | None]]:
    """By save. `listing` is a recent one of the directory."""
    merged = _merge(directory, read_all(directory, _NAME, listing))
    return {save: {name: value for name, (value, _) in own.items()} for save, own in merged.items()}


def record(directory: Location, save: str, metrics: Mapping[str, float | None]) -> None:
    files = read_all(directory, _NAME)
    merged = _merge(directory, files)
    own = merged.setdefault(save, {})
    if all(name in own and own[name][0] == value for name, value in metrics.items()):
        return
    # Later than what it replaces, whatever the clock of the machine that recorded that.
    stamp = max([time.time(), *(at + 0.001 for _, at in own.values())])
    own.update({name: (value, stamp) for name, value in metrics.items()})
    if len(merged) > _MOST_REMOVED:
        _forget_removed(directory, merged)
    directory.write(_PREFIX + secrets.token_hex(8), documents.dump(merged), durable=True)
    directory.sync()
    directory.delete(*files)


def _merge(directory: Location, files: Mapping[str, bytes]) -> _Stamped:
    merged: _Stamped = {}
    for file, data in files.items():
        try:
            found = documents.parse(data, _FILE, directory.path(file))
        except CorruptCheckpoint as error:
            message = f"{error} It holds recorded metrics. Repair it, or delete it and record them again."
            raise CorruptCheckpoint(message, error.path) from None
        for save, metrics in found.items():
            if re.fullmatch(names.SAVE_ID, save):
                own = merged.setdefault(save, {})
                own.update({k: new for k, new in metrics.items() if k not in own or new[1] >= own[k][1]})
    return merged


def _forget_removed(directory: Location, merged: _Stamped) -> None:
    # Only what was a step can be told to have gone. A host's folders each count from 1.
    entries = Index(directory).entries()
    if entries:
        removed = sorted(merged.keys() - {entry.id for entry in entries}, key=names.sequence_of)
        for save in removed[:-_MOST_REMOVED]:
            del merged[save]
