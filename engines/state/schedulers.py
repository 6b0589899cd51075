"""Loading a scheduler whose optimizer has other groups than were saved, or whose schedule is to stay.

A live schedule is brought to the saved position by stepping it, since most schedulers work each rate out
from the one before. That is tried out and undone while the load is planned, so that a schedule which cannot
get there is refused before anything has changed.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from engines.errors import printable
from engines.state.changes import Regrouping
from engines.state.group_settings import RATES
from engines.state.restore import LoadContext
from engines.trees import map_leaves, walk

_BY_GROUP = ("_lr", "_lrs", "_lambdas", "_momentums", "base_values")
"""How the names of schedulers' lists end that have an item for each group."""
_CLOSED_FORMS = (lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_LONG_WAY = 10_000


class Schedule(NamedTuple):
    """A live scheduler, with its saved state and its place in the load."""

    scheduler: Any
    saved: Any
    context: LoadContext


def scheduler_in(live: Any) -> Any:
    """`live` if it is a scheduler, the one that it wraps as accelerate's does, or `None`."""
    if isinstance(live, LRScheduler):
        return live
    name, attributes = type(live).__name__, getattr(live, "__dict__", {})
    if not ("sched" in name.lower() or name.endswith("LR")):
        return None
    if isinstance(attributes.get("optimizer"), Optimizer):
        return live
    return attributes["scheduler"] if isinstance(attributes.get("scheduler"), LRScheduler) else None


def is_scheduler_state(saved: Any) -> bool:
    return isinstance(saved, dict) and "last_epoch" in saved and ("base_lrs" in saved or "min_lrs" in saved)


def regrouped(saved: Any, live: Any, regrouping: Regrouping, context: LoadContext) -> Any:
    """A scheduler's saved state, with each list that goes by group in the order of the live groups."""
    if not isinstance(saved, dict) or not isinstance(live, dict):
        return saved
    state = dict(saved)
    for key, items in saved.items():
        own = live.get(key)
        if not isinstance(items, list | tuple) or not isinstance(own, list | tuple):
            continue
        by_group = (len(items), len(own)) == (regrouping.saved_count, len(regrouping.sources))
        if by_group and str(key).endswith(_BY_GROUP):
            picked = [items[at[0]] if at else item for at, item in zip(regrouping.sources, own, strict=True)]
            state[key] = type(items)(picked)
        elif len(items) == len(own) and all(isinstance(item, dict) for item in items):
            state[key] = [regrouped(*pair, regrouping, context) for pair in zip(items, own, strict=True)]
        elif by_group and len(items) != len(own):
            context.mismatch(
                f"its optimizer's groups have changed, and {printable(key)} may have an item for each"
            )
    return state


def keep_live(schedules: Sequence[Schedule]) -> str | None:
    """Plan to move the schedulers of one optimizer to their saved positions, or say why that cannot be."""
    inner = {id(part) for each in schedules for part in list(_parts(each.scheduler))[1:]}
    outer = list({id(each.scheduler): each for each in schedules if id(each.scheduler) not in inner}.values())
    context, schedulers = outer[0].context, [each.scheduler for each in outer]
    names = " and ".join(printable(each.context.name) for each in outer)
    start = _Position(schedulers)
    try:
        targets = [_saved_position(each) for each in outer]
        with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
            _advance(schedulers, targets)
        end = _Position(schedulers)
    except Exception as error:
        reason = str(error) if isinstance(error, _Refusal) else f"stepping it there raised {error!r}"
        return (
            f"the script's {names} cannot be brought to the saved position: {reason}. Leave it out of the "
            "state to start its schedule anew"
        )
    finally:
        start.restore()
    for each, target in zip(outer, targets, strict=True):
        context.plan.adaptation.report.rescheduled[each.context.name] = int(target)
    context.after(functools.partial(end.restore, only=end.moved_from(start)))
    return None


class _Refusal(Exception):
    pass


def _saved_position(schedule: Schedule) -> float:
    scheduler, saved, _ = schedule
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        raise _Refusal("the rate of a ReduceLROnPlateau follows from past metrics, and not from a position")
    if not isinstance(scheduler, LRScheduler):
        raise _Refusal(f"{type(scheduler).__name__} is not one of torch's LRScheduler classes")
    # A ChainedScheduler has no count of its own.
    counts = [(len(path), leaf) for path, leaf in walk(saved) if path[-1:] == ("last_epoch",)]
    if not counts or type(count := min(counts, key=lambda found: found[0])[1]) not in (int, float):
        raise _Refusal("the checkpoint has no last_epoch for it")
    # Warm restarts are often stepped by fractions of an epoch.
    fraction = saved.get("T_cur") if isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts) else 0
    return max(float(count), 0) + (fraction % 1 if type(fraction) is float else 0)


def _advance(schedulers: Sequence[Any], targets: Sequence[float]) -> None:
    starts = [next(p.last_epoch for p in _parts(each) if hasattr(p, "last_epoch")) for each in schedulers]
    distances = {target - start for target, start in zip(targets, starts, strict=True)}
    if len(distances) > 1:
        raise _Refusal("they share an optimizer and have stepped at different times, in an unknown order")
    distance, first = distances.pop(), schedulers[0]
    has_closed_form = len(schedulers) == 1 and type(first) in _CLOSED_FORMS and len(list(_parts(first))) == 1
    if distance % 1:
        for scheduler, target in zip(schedulers, targets, strict=True):
            scheduler.step(target)
    elif has_closed_form and not 0 <= distance <= _LONG_WAY:
        first.last_epoch = int(targets[0]) - 1
        first.step()
    elif distance < 0:
        raise _Refusal(
            f"it is at step {starts[0]}, and cannot go back to {targets[0]:.0f} unless you build it and its "
            "optimizer anew"
        )
    else:
        for _ in range(int(distance)):
            for scheduler in schedulers:
                scheduler.step()


def _parts(scheduler: Any) -> Iterator[Any]:
    """It and all else that a step may change: the schedulers in it, and objects that serve as lambdas."""
    yield scheduler
    for path, value in walk(vars(scheduler)):
        is_function = inspect.isroutine(value) or isinstance(value, functools.partial)
        if isinstance(value, LRScheduler):
            yield from _parts(value)
        elif path[0] == "lr_lambdas" and not is_function and hasattr(value, "__dict__"):
            yield value


class _Position:
    """The schedulers' attributes and their optimizer's settings at one moment."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self._optimizer = schedulers[0].optimizer
        self._attributes = [(part, _copied(vars(part))) for each in schedulers for part in _parts(each)]
        self._groups = [
            {key: _copied(value) for key, value in group.items() if key != "params"}
            for group in self._optimizer.param_groups
        ]

    def moved_from(self, start: _Position) -> set[str]:
        """The settings that the schedule governs."""
        pairs = zip(start._groups, self._groups, strict=True)
        return {*RATES, *(key for was, now in pairs for key in now if repr(was.get(key)) != repr(now[key]))}

    def restore(self, only: set[str] | None = None) -> None:
        for part, attributes in self._attributes:
            vars(part).clear()
            vars(part).update(attributes)
        # Loading the optimizer gives it new groups, so they are looked up only now.
        for group, settings in zip(self._optimizer.param_groups, self._groups, strict=True):
            for key in settings.keys() if only is None else settings.keys() & only:
                if isinstance(group.get(key), torch.Tensor) and isinstance(settings[key], torch.Tensor):
                    group[key].detach().copy_(settings[key])
                else:
                    group[key] = settings[key]


def _copied(tree: Mapping[str, Any]) -> Any:
    return map_leaves(tree, lambda leaf: leaf.clone() if type(leaf) is torch.Tensor else leaf)
