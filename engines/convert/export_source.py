"""Finds and opens what is to be exported: a checkpoint of ours, the newest of a run, or a foreign folder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from engines.catalog.entries import list_entries, look_at
from engines.convert.containers.own_checkpoint import lazy_tree
from engines.convert.containers.pickles import RefusedClass
from engines.convert.errors import ConversionError
from engines.convert.formats.interface import Exporter, Source
from engines.convert.importing import read_source
from engines.convert.registry import detects, importers
from engines.errors import CheckpointNotFound, printable, warn
from engines.format.names import MANIFEST
from engines.loading.trainer_runs import FOLDER_NAME, whole_folders
from engines.reader.checkpoint import Checkpoint, why_none_at
from engines.state.stored import Stored
from engines.storage.location import Location
from engines.storage.resolve import resolve


class Opened(NamedTuple):
    state: dict[Any, Any]
    notes: Mapping[str, Mapping[str, Any]]
    omitted: dict[Any, dict[str, Stored]]
    """By top-level key, the weights that `trainable_only` left out."""
    step: int | None


@contextmanager
def opened(location: Location, exporter: Exporter, model: str | None) -> Iterator[Opened]:
    if not location.remote and os.path.isfile(location.path()):
        raise ConversionError(f"{location.path()} is a file. Import it, and export the result.")
    entry = look_at(location) or next(reversed(list_entries(location)), None)
    if entry is None and (run := whole_folders(location)):
        entry = run[-1].entry
        if entry is None and location.remote:
            raise ConversionError(f"{run[-1].path} is in the Trainer's own format. Copy it to a local path.")
        if {"config.json", "adapter_config.json"} & set(location.names()):
            warn(
                f"{location.path()} stands for its newest checkpoint, {run[-1].path}. The model that was "
                "saved beside the checkpoints, which may be the best one, is not what is exported."
            )
        location = location if entry else resolve(run[-1].path)
    if entry is None:
        with _foreign(location, exporter, model) as foreign:
            yield foreign
        return
    # Damage is an error here: an export of an older checkpoint would pass for the newest.
    if entry.problem is not None:
        raise entry.problem
    with Checkpoint(entry.folder) as checkpoint:
        omitted: dict[Any, dict[str, Stored]] = {}
        for name, stored in checkpoint.omitted.items():
            key, _, rest = name.partition("/")
            omitted.setdefault(key, {})[rest] = stored
        step = checkpoint.summary.step
        if step is None and (named := FOLDER_NAME.fullmatch(checkpoint.path.rstrip("/").rpartition("/")[2])):
            step = int(named[1])
        yield Opened(lazy_tree(checkpoint), checkpoint.notes, omitted, step)


@contextmanager
def _foreign(location: Location, exporter: Exporter, model: str | None) -> Iterator[Opened]:
    folder = Path(location.path())
    known = {} if location.remote else importers()
    importer = next((each for name, each in known.items() if detects(name, each, Source(path=folder))), None)
    if importer is None or not importer.exportable:
        raise _not_exportable(location, importer.what if importer else None)
    moved = model if "model" in importer.options and model != "model" else None
    source = Source(path=folder, model=moved, weights_only=exporter.holds in ("weights", "adapters"))
    with source.resources:
        try:
            _, imported = read_source(source)
        except RefusedClass as error:
            raise ConversionError(
                f"{error} That is an option of import: import first, and export the result."
            ) from None
        # An adapter's base is known to be absent, and a merge finds it.
        if "peft_config" not in imported.notes and (lost := [x for x in imported.lacks if "weights" in x]):
            warn(f"{folder} lacks {'; '.join(lost)}.")
        if imported.unused:
            unused = printable(", ".join(imported.unused))
            warn(f"The export leaves out {unused}, which the model's class has no use for.")
        state = imported.state
        if moved is not None:
            # The reader has put the chosen model under the usual key.
            state[moved] = state.pop("model")
            if "source_model" in state:
                state["model"] = state.pop("source_model")
        yield Opened(state, imported.all_notes(), {}, imported.step)


def _not_exportable(location: Location, what: str | None) -> Exception:
    path = Path(location.path())
    # Lightning names its checkpoints itself, and the one to release may be the best and not the last.
    if not location.remote and (found := sorted(path.glob(f"*/{MANIFEST}"), key=os.path.getmtime)):
        newest = printable(found[-1].parent)
        return ConversionError(f"{path} is a folder of checkpoints. Give one of them, such as {newest}.")
    advice = f" If it is {what}, import it, and export the result." if what else ""
    return CheckpointNotFound(why_none_at(location) + advice)
