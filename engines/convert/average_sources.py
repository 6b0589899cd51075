"""Which checkpoints go into an average."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

from engines.catalog.divergence import judge_all
from engines.catalog.entries import Entry
from engines.catalog.retention import best_first
from engines.config import load_config
from engines.config.checkpoint import KeepBest
from engines.errors import CheckpointNotFound, ConfigError
from engines.runs.finding import find
from engines.storage.resolve import resolve


def named(path: str | os.PathLike[str], options: Mapping[str, Any] | None, follow_links: bool) -> Entry:
    try:
        return find(path, None, options, follow_links=follow_links, or_newest=False).valid()
    except ConfigError:
        place = resolve(path, options, timeout=None)
        raise ConfigError(
            f"{place.path()} is a directory of checkpoints. Choose among them with steps=, last= or best= "
            "(--steps, --last or --best)."
        ) from None


def chosen(
    entries: list[Entry], where: str, steps: Collection[int] | None, last: int | None, best: Any
) -> list[Entry]:
    if not entries:
        raise CheckpointNotFound(
            f"{where} has no steps to choose from. For checkpoints that are not named step-N, such as a "
            "Trainer's, give their own folders."
        )
    by_step = {entry.step: entry for entry in entries}
    entries = sorted(by_step.values(), key=Entry.order)
    if steps is not None:
        if absent := [step for step in steps if step not in by_step]:
            shown = ", ".join(map(str, [*by_step][-20:]))
            raise CheckpointNotFound(f"{where} has no step {absent[0]!r}. It has: {shown}.")
        return [by_step[step] for step in steps]
    count, having = last, ""
    if rule := best is not None and _rule(best):
        if rule.pending:
            raise ConfigError("best.pending is for pruning, and means nothing to an average. Leave it out.")
        valid = [entry for entry in entries if entry.summary]
        verdicts = judge_all([entry.summary for entry in valid if entry.summary])
        entries = best_first(valid, verdicts, rule.metric, is_max=rule.mode == "max")[::-1]
        count, having = rule.count, f' with the metric "{rule.metric}"'
    if type(count) is not int or count < 2:
        raise ConfigError(f"The number of checkpoints to average must be 2 or more, not {count!r}.")
    if len(entries) < count:
        raise CheckpointNotFound(
            f"{count} checkpoints were asked for, and {where} has {len(entries)}{having}."
        )
    return entries[-count:]


def _rule(best: Any) -> KeepBest | None:
    try:
        return load_config(checkpoint={"keep_best": best}).checkpoint.keep_best
    except ConfigError as error:
        raise ConfigError(
            f"best= (--best, --best-count and --best-mode) follows the rules of keep_best, and {error}"
        ) from None


def oldest_first(entries: list[Entry]) -> list[Entry]:
    for entry in entries:
        if entry.problem is not None:
            raise entry.problem
    if len({entry.id for entry in entries}) != len(entries) or len(entries) < 2:
        raise ConfigError("An average takes two or more checkpoints, and each of them once.")
    return sorted(entries, key=lambda entry: entry.summary.created if entry.summary else 0)
