"""Whether the changes that a load has been told of are real, by the evidence of all ranks."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from engines.errors import StateMismatch, printable
from engines.state.changes import Adaptation, Changes, Report
from engines.state.paths import child_name
from engines.state.renaming import FUNCTION, Renaming
from engines.state.restore import LoadPlan

log = logging.getLogger("engines")


def begin(changes: Changes, notes: Mapping[str, Mapping[str, Any]], state: Mapping[Any, Any]) -> Adaptation:
    if changes.rules is None:
        return Adaptation(changes)
    own = [notes.get(child_name("", key), {}) for key in state]
    return Adaptation(changes, Renaming(changes.rules, own))


class Evidence(NamedTuple):
    """A pipeline stage has only some of the names, so no rank can judge a rule alone."""

    matched: dict[str, tuple[str, str]]
    used: list[str]
    """The rules of `rename` that lead to a live name, or that are spent."""
    has_settings: bool

    @classmethod
    def of(cls, plan: LoadPlan, excused: list[str]) -> Evidence | None:
        adaptation, renaming = plan.adaptation, plan.adaptation.renaming
        if not adaptation.changes:
            return None
        # An optimizer that is absent or does not fit is reported as that.
        has_settings = adaptation.has_settings or bool(plan.missing or plan.mismatched or excused)
        if renaming is None:
            return cls({}, [], has_settings)
        return cls(renaming.matched, sorted(renaming.used | renaming.spent), has_settings)

    @classmethod
    def of_all(cls, ranks: list[Evidence]) -> Evidence:
        return cls(
            {label: pair for own in reversed(ranks) for label, pair in own.matched.items()},
            sorted({label for own in ranks for label in own.used}),
            any(own.has_settings for own in ranks),
        )


def check(plan: LoadPlan, evidence: Evidence, path: str) -> None:
    """Raise, on every rank alike, for an argument that would have no effect."""
    changes, renaming = plan.adaptation.changes, plan.adaptation.renaming
    if changes.live_settings and not evidence.has_settings:
        raise StateMismatch(
            'optimizer_settings is "live", but the state has no optimizer or scheduler whose settings could '
            "be kept. Put them in the state themselves, or leave that argument out. Nothing was changed."
        )
    if changes.rules is None or renaming is None:
        return
    if idle := [_why_idle(label, evidence) for label in changes.rules.labels if label not in evidence.used]:
        names = f" It has such names as {printable(', '.join(renaming.examples))}." * bool(renaming.examples)
        raise StateMismatch(
            f"rename does not fit {path}: {'; '.join(idle)}.{names} A prefix is made of whole parts of a "
            "name, without the key that the model has in the state. Nothing was changed."
        )
    if renaming.withheld:
        plan.warnings.append(
            f"{path} was saved after rename had been applied, so it has the new names, and they were not "
            f"exchanged again by {', '.join(sorted(renaming.withheld))}. The argument can be removed."
        )


def _why_idle(label: str, evidence: Evidence) -> str:
    if label not in evidence.matched:
        return f"{label} {'changes' if label == FUNCTION else 'matches'} no saved name"
    old, new = map(printable, evidence.matched[label])
    return f"{label} leads to no name of the live state, as when it makes {new} of {old}"


def log_report(report: Report, path: str) -> None:
    """`resume` returns only the step."""
    counts = [f"{len(found)} {kind.replace('_', ' ')}" for kind, found in report._asdict().items() if found]
    log.info("Loaded %s with changes: %s.", path, ", ".join(counts))
