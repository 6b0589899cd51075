"""Telling the user when retention keeps more than its rules say, and why."""

from __future__ import annotations

from collections.abc import Collection

from engines.catalog.divergence import Baseline, Divergence
from engines.errors import warn
from engines.format.manifest import Summary
from engines.storage.location import Location


class RetentionWarnings:
    """They wait until a call of the user's is about to return, since a warning may be raised as an error."""

    def __init__(self) -> None:
        self._baseline = Baseline()
        self._last: Divergence | None = None
        self._pending: list[str] = []
        self._started = False

    def see_start(self, step: int, directory: Location, unloaded_steps: Collection[int]) -> None:
        """`unloaded_steps` are those that the job found in the directory, if it has loaded none."""
        started, self._started = self._started, True
        if not started and (highest := max(unloaded_steps, default=step)) > step:
            self._pending.append(
                f"{directory.path()} has checkpoints up to step {highest}, but this job has loaded none "
                f"and is saving step {step}. Call resume() first, or give a new run a directory of its "
                "own. Each higher step stays until this job has reached it, or a later job has resumed."
            )

    def see(self, summary: Summary) -> None:
        """It may be called on a save's thread."""
        verdict, last, step = self._baseline.judge(summary), self._last, summary.step or 0
        self._last = verdict
        if last is None:
            verdict = Divergence(summary.nan_tensors)  # With nothing to compare it to, only NaN is a sign.
        # Once as a run diverges, and again if its tensors follow its metrics.
        if any(verdict) and not (last and any(last) and last.in_tensors >= verdict.in_tensors):
            self._pending.append(
                f"Step {step} looks diverged: {verdict}. It is saved, and retention also keeps the newest "
                "checkpoint that is finite. `zero-ckpt ls` shows which that is."
            )

    def give(self) -> None:
        while self._pending:
            warn(self._pending.pop(0))
