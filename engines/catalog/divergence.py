"""Which checkpoints have diverged, going by their summaries.

Much state is not finite by design: a mask of -inf, or a best loss that starts at inf. So a checkpoint is
judged against those before it, and has diverged only where it is less finite than one of them.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from engines.errors import printable
from engines.format.manifest import Summary

# A gradient norm overflows at each step that fp16 skips, and a best value is inf until there is one.
_SAYS_NOTHING = re.compile(r"grad(ient)?.?norm|best", re.IGNORECASE)


class Divergence(NamedTuple):
    nan_tensors: int = 0
    inf_tensors: int = 0
    metrics: tuple[str, ...] = ()

    @property
    def in_tensors(self) -> bool:
        return bool(self.nan_tensors or self.inf_tensors)

    def __str__(self) -> str:
        counts = (("NaN", self.nan_tensors), ("inf", self.inf_tensors))
        found = [f"{kind} in {count} tensor{'s' * (count > 1)}" for kind, count in counts if count]
        if self.metrics:
            found.append(f"{printable(', '.join(self.metrics), 80)} not finite")
        return "; ".join(found)


class Baseline:
    """The most finite that a run has been so far."""

    def __init__(self) -> None:
        self._nan: int | None = None
        self._inf: int | None = None
        self._never_finite: set[str] | None = None

    def judge(self, summary: Summary) -> Divergence:
        """Give it a run's checkpoints in the order of their saves."""
        nan, inf = summary.nan_tensors, summary.inf_tensors
        self._nan = nan if self._nan is None else min(nan, self._nan)
        if inf is not None:
            self._inf = inf if self._inf is None else min(inf, self._inf)
        metrics = {
            name
            for name, value in summary.metrics.items()
            if value is None and not _SAYS_NOTHING.search(name)
        }
        self._never_finite = metrics if self._never_finite is None else metrics & self._never_finite
        return Divergence(
            nan_tensors=nan - self._nan,
            inf_tensors=0 if inf is None else inf - (self._inf or 0),
            metrics=tuple(sorted(metrics - self._never_finite)),
        )


def judge_all(summaries: Sequence[Summary]) -> list[Divergence]:
    """For summaries that are listed oldest first."""
    return list(map(Baseline().judge, summaries))


def last_finite(verdicts: Sequence[Divergence]) -> set[int]:
    """The positions of the newest checkpoint with no sign of divergence, and of the newest without each sign.

    So a false alarm that lasts, such as a metric that is no longer measured, does not hide a real one.
    """
    signs = [(any(verdict), *verdict) for verdict in verdicts]
    return {max(i for i, shown in enumerate(sign) if not shown) for sign in zip(*signs, strict=True)}
