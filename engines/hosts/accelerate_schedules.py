"""Keeping a prepared scheduler's learning rate right at another number of processes.

accelerate steps a prepared scheduler once for each process. Call each of those a *tick*. Scripts allow for
that in one of two ways, and only the schedule that the script has built tells which:

- They multiply the schedule's lengths by the number of processes. Then the saved count of ticks means another
  place in the new schedule, and must be scaled as the lengths were.
- They measure the schedule in batches of the whole data set. Then it is unchanged, and the count holds.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from engines.errors import warn
from engines.trees import map_leaves, walk

_EQUAL = 1e-6
_CLOSE = 0.05
_SAMPLED_TICKS = [4**power for power in range(13)]


class _Position(NamedTuple):
    """A scheduler's state, and the settings that it has given its optimizer."""

    state: dict[str, Any]
    groups: list[dict[str, Any]]

    @classmethod
    def of(cls, scheduler: LRScheduler) -> _Position:
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in scheduler.optimizer.param_groups
        ]
        return cls(_copied(scheduler.state_dict()), _copied(groups))

    def apply(self, scheduler: LRScheduler) -> None:
        scheduler.load_state_dict(_copied(self.state))
        for group, settings in zip(scheduler.optimizer.param_groups, _copied(self.groups), strict=True):
            group.update(settings)

    def distance(self, other: _Position) -> float:
        """The largest relative difference between their learning rates."""
        rates = [(float(a["lr"]), float(b["lr"])) for a, b in zip(self.groups, other.groups, strict=True)]
        return max(abs(a - b) / (max(abs(a), abs(b)) or 1) for a, b in rates)

    def lengths(self) -> list[Any]:
        """Such as `T_max` and milestones."""
        leaves = walk(self.state)
        return [(path, leaf) for path, leaf in leaves if type(leaf) is int and "_step_count" not in path]


def ticks_per_step(prepared: Any, processes: int) -> int:
    return processes if prepared.step_with_optimizer and not prepared.split_batches else 1


def samples(scheduler: object) -> list[float]:
    """A `LambdaLR` has its lengths in its functions, so its state does not tell two schedules apart."""
    values = []
    for function in scheduler.lr_lambdas if isinstance(scheduler, LambdaLR) else ():
        with contextlib.suppress(Exception):  # It need not be defined beyond the end of training.
            for tick in _SAMPLED_TICKS:
                values.append(float(function(tick)))
    return [value for value in values if math.isfinite(value)]


@contextlib.contextmanager
def following(
    scheduler: object, name: str, *, saved_ticks: int, ticks: int, saved_samples: Sequence[float] | None
) -> Iterator[None]:
    """The block loads the scheduler and its optimizer. Then this moves them to the place that was saved."""
    if saved_ticks == ticks or isinstance(scheduler, ReduceLROnPlateau):
        yield
        return
    change = (
        f"{name} was saved at {saved_ticks} of its steps for each of the optimizer's, and now takes {ticks}"
    )
    if not isinstance(scheduler, LRScheduler):
        yield
        warn(f"{change}. It is no LRScheduler, so it goes on from the saved count. Check the learning rate.")
        return
    start, same_functions = _Position.of(scheduler), saved_samples in (None, samples(scheduler))
    yield
    saved, count = _Position.of(scheduler), scheduler.last_epoch
    kept = _replayed(scheduler, start, count)
    scaled = _replayed(scheduler, start, round(count * ticks / saved_ticks))
    kept_off, scaled_off = (math.inf if place is None else place.distance(saved) for place in (kept, scaled))
    same_schedule = kept is not None and same_functions and kept.lengths() == saved.lengths()
    if scaled is None or scaled_off > kept_off + _EQUAL or (kept_off <= _EQUAL and same_schedule):
        saved.apply(scheduler)
    else:
        scaled.apply(scheduler)
    if (
        saved_samples is None
        and isinstance(scheduler, LambdaLR)
        and count
        and max(kept_off, scaled_off) <= _EQUAL
    ):
        warn(
            f"{change}. This checkpoint does not tell whether the schedule's lengths have changed with that, "
            f"so it goes on from step {count}. If they have, scale its last_epoch likewise."
        )
    if min(kept_off, scaled_off) > _CLOSE:
        warn(
            f"{change}. Its schedule has the saved learning rate neither at the saved count nor at the "
            f"scaled one. It goes on from step {scheduler.last_epoch}. Check the learning rate."
        )


def _replayed(scheduler: LRScheduler, start: _Position, count: int) -> _Position | None:
    """Step by step, since many schedulers compute each rate from the one before."""
    start.apply(scheduler)
    if count < scheduler.last_epoch:
        return None
    with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
        try:
            for _ in range(count - scheduler.last_epoch):
                scheduler.step()
        except (ValueError, IndexError):  # Beyond the schedule's end.
            return None
    return _Position.of(scheduler)


def _copied(tree: Any) -> Any:
    return map_leaves(tree, lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)
