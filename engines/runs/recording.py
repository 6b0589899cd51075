"""Attaching metrics to a checkpoint that is already saved."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from engines.catalog import history, recorded
from engines.errors import ConfigError, warn
from engines.format.documents import dump
from engines.runs.finding import Found, find
from engines.runs.pinning import writing

_MOST_BYTES = 1 << 16


def record(
    path: str | os.PathLike[str],
    metrics: Mapping[str, Any],
    step: int | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> bool:
    """Attach metrics to a saved checkpoint, for `keep_best` to go by. A job may be running there.

    `path` is the checkpoint's folder, or a directory together with `step`. A value replaces an earlier one of
    that name. Returns `False`, with a warning, if the checkpoint has been pruned: the metrics then appear
    only in the history.
    """
    return record_for(find(path, step, storage_options, or_newest=False), metrics)


def record_for(found: Found, metrics: Mapping[str, Any], save: str | None = None) -> bool:
    """`save` is the one that was evaluated, if that is known. Otherwise it is the step's newest."""
    numbers, directory = checked_metrics(metrics), found.directory
    present = [entry.id for entry in found.entries if entry.id]
    if save is None and not present and found.step is not None:
        saves = [event for event in history.read(directory) if event.id and not event.failure]
        present_once = [event.id for event in saves if event.step == found.step]
        save = present_once[-1] if present_once else None
    save = save or (present[-1] if present else None)
    if save is None:
        raise found.absent()
    with writing(directory, "the recorded metrics"):
        recorded.record(directory, save, numbers)
    if present and save not in present:
        warn(
            f"Step {found.step} has been saved again since it was loaded, so these metrics are not those of "
            "the checkpoint that is there now. They appear only in the history."
        )
    elif save not in present:
        warn(
            f"Step {found.step} was pruned before its metrics were recorded, so they appear only in the "
            "history. To keep checkpoints until they are evaluated, set keep_best.pending in their job."
        )
    return save in present


def checked_metrics(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    try:
        numbers = {str(name): _number(value) for name, value in metrics.items()}
    except (TypeError, ValueError, RuntimeError, AttributeError, OverflowError) as error:
        raise ConfigError(f'metrics must map names to numbers, as in {{"val_loss": 0.3}}: {error}.') from None
    if not numbers or "" in numbers:
        raise ConfigError('Give at least one metric, and each a name, as in {"val_loss": 0.3}.')
    if len(dump(numbers)) > _MOST_BYTES:
        raise ConfigError(f"There are too many metrics ({len(numbers):,}). Record those that matter.")
    return numbers


def _number(value: Any) -> float | None:
    number = float(value.detach() if hasattr(value, "detach") else value)
    return number if math.isfinite(number) else None
