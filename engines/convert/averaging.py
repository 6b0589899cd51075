"""The mean of several checkpoints' weights, as a checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engines.catalog.entries import Entry, is_gone, list_entries
from engines.catalog.retention import annotated
from engines.convert.average_sources import chosen, named, oldest_first
from engines.convert.average_writer import AverageWriter
from engines.convert.containers.lazy import Progress
from engines.errors import CheckpointNotFound, ConfigError, CorruptCheckpoint, printable, warn
from engines.format import manifest, names
from engines.reader.checkpoint import Checkpoint
from engines.reader.source import read_manifest
from engines.runs.copying import target_for
from engines.state.renaming import rules_in
from engines.storage.resolve import is_url, resolve

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class AverageResult:
    """What `average_checkpoints` has written."""

    path: str
    """The new checkpoint's folder."""
    step: int | None
    """That of the newest source."""
    sources: tuple[str, ...]
    """Their folders, oldest first."""
    nbytes: int
    from_newest: tuple[str, ...]
    """The integer and boolean tensors that differed, and have the newest checkpoint's values."""
    left_out: tuple[str, ...]
    """The top-level keys of the state that the average does not have."""


def average_checkpoints(
    sources: _Path | Sequence[_Path],
    out: _Path,
    *,
    steps: Collection[int] | None = None,
    last: int | None = None,
    best: str | Mapping[str, Any] | None = None,
    model: str | Collection[str] = (),
    keep: str | Collection[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    follow_links: bool = False,
    progress: Progress | None = None,
) -> AverageResult:
    """Write the mean of several checkpoints' weights as a new checkpoint.

    Floating-point tensors are summed in float64. Integer and boolean ones, and plain values, are the newest
    checkpoint's. The rest of the state is left out, except for a tokenizer.

    Args:
        sources: The checkpoints' folders, or one directory together with `steps`, `last` or `best`.
        out: The directory in which the average appears under the newest source's step. If the sources have
            no steps, the average's own folder.
        steps: Average these steps of the directory.
        last: Average this many of the most recently saved.
        best: Average the best by a metric, given as `keep_best` is: `{"metric": "val_loss", "count": 3}`.
        model: The top-level keys to average. By default they are the models' usual ones.
        keep: Further top-level keys to take from the newest checkpoint as they are.
        storage_options: For those of the paths that are URLs.
        follow_links: Read files that are symbolic links.
        progress: Called with the bytes done and the bytes in all.
    """
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    any_url = any(map(is_url, [*paths, out]))

    def options(path: _Path) -> Mapping[str, Any] | None:
        return storage_options if is_url(path) or not any_url else None

    if (steps, last, best) == (None, None, None):
        entries = [named(path, options(path), follow_links) for path in paths]
    elif len(paths) == 1 and [steps, last, best].count(None) == 2:
        directory = resolve(paths[0], options(paths[0]), follow_links=follow_links, timeout=None)
        entries = chosen(annotated(list_entries(directory), directory), directory.path(), steps, last, best)
    else:
        raise ConfigError("Give several checkpoints, or one directory with one of steps, last and best.")
    entries = oldest_first(entries)
    target = target_for(out, options(out), entries[-1].step)
    with contextlib.ExitStack() as stack, _unless_pruned(entries):
        opened = [stack.enter_context(Checkpoint(entry.folder)) for entry in entries]
        newest = manifest.decode(read_manifest(entries[-1].folder), entries[-1].folder.path(names.MANIFEST))
        saves = [checkpoint.summary.id for checkpoint in opened]
        if saves != [entry.id for entry in entries] or newest.summary.id != saves[-1]:
            raise CheckpointNotFound("One of the checkpoints was replaced meanwhile. Try again.")
        average = AverageWriter(opened, newest, _listed(model), _listed(keep))
        average.write(target, progress)
        _mention_renames(opened)
    if spoiled := average.not_finite:
        warn(
            f"The average has NaN or inf in {len(spoiled)} of its tensors, such as {printable(spoiled[0])}. "
            "If one of the checkpoints has diverged, average the others. `zero-ckpt ls` shows which."
        )
    return AverageResult(
        path=target.folder.path(),
        step=entries[-1].step,
        sources=tuple(checkpoint.path for checkpoint in opened),
        nbytes=average.nbytes,
        from_newest=tuple(average.from_newest),
        left_out=tuple(average.left_out),
    )


def _mention_renames(opened: list[Checkpoint]) -> None:
    """The checkpoints have the same names, so a rule that came in between may have exchanged some."""
    for older, newer in itertools.pairwise(opened):
        if added := rules_in(newer.notes.values()) - rules_in(older.notes.values()):
            warn(
                f"{newer.path} was saved after a rename by {printable(', '.join(sorted(added)))}, and "
                f"{older.path} was not. If that exchanged names, the average mixes different tensors."
            )


def _listed(keys: str | Collection[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


@contextlib.contextmanager
def _unless_pruned(entries: list[Entry]) -> Iterator[None]:
    try:
        yield
    except CorruptCheckpoint:
        for entry in entries:
            if is_gone(entry):
                raise CheckpointNotFound(
                    f"{entry.folder.path()} was pruned while it was being read. Pin the checkpoints first."
                ) from None
        raise
