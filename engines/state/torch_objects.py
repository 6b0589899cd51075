"""The load contexts that also know modules, optimizers and schedulers, whose code plans with the general one.

An optimizer must know what has become of its parameters, and a scheduler of its optimizer's groups. So their
planning may be put off until `finish`, while their callbacks keep their places in the order of the state.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engines.errors import StateMismatch, printable
from engines.state import resizing, schedulers
from engines.state.changes import Shape
from engines.state.module_loading import restore_module
from engines.state.modules import as_tensor, is_dense
from engines.state.new_names import dict_with_new_names, optimizer_dict_with_new_names
from engines.state.objects import like_sequence
from engines.state.optimizer_matching import is_optimizer_state
from engines.state.optimizers import restore_optimizer
from engines.state.restore import LoadContext
from engines.state.schedulers import Schedule
from engines.state.sharded import Sharded
from engines.state.stored import Stored
from engines.state.subclasses import wraps_tensors
from engines.state.wrappers import unwrap
from engines.torch_private import module_versions

_Planning = Callable[[], None]


@dataclass
class TorchLoadContext(LoadContext):
    optimizers: list[_Planning] = field(default_factory=list)
    schedules: list[tuple[Schedule, _Planning]] = field(default_factory=list)

    def finish(self) -> None:
        """Plan what has been put off."""
        adaptation = self.plan.adaptation
        for plan_optimizer in self.optimizers:
            plan_optimizer()
        kept: dict[int, list[Schedule]] = {}
        for schedule, plan_scheduler in self.schedules:
            groups = id(schedule.scheduler.optimizer.param_groups)
            regrouping = adaptation.regroupings.get(groups)
            if adaptation.changes.live_settings or (regrouping and regrouping.lacks_rates):
                kept.setdefault(groups, []).append(schedule)
            else:
                plan_scheduler()
        for schedules in kept.values():
            refusal, where = schedulers.keep_live(schedules), schedules[0].context
            adaptation.has_settings = True
            if adaptation.changes.live_settings:
                if refusal:
                    raise StateMismatch(f'optimizer_settings is "live", but {refusal}. Nothing was changed.')
            elif refusal:
                where.mismatch(f"a new group has no single learning rate in the checkpoint, and {refusal}")
            else:
                self.warn(
                    "The checkpoint has no single learning rate for one of the optimizer's new groups, so "
                    f"all its groups follow the script's {printable(where.name)}, from the saved position."
                )

    def _fill_object(self, live: Any, saved: Any) -> None:
        scheduler = schedulers.scheduler_in(live)
        if scheduler is not None and isinstance(getattr(scheduler, "optimizer", None), Optimizer):
            planning = self._put_off(partial(self._fill_scheduler, live, scheduler, saved))
            self.schedules.append((Schedule(scheduler, saved, self), planning))
        elif isinstance(live, Optimizer) and self.plan.adaptation.changes:
            self.optimizers.append(self._put_off(partial(self._fill_now, live, saved)))
        else:
            self._fill_now(live, saved)

    def _fill_now(self, live: Any, saved: Any) -> None:
        inner = unwrap(live) if isinstance(live, nn.Module) else live
        if hasattr(type(inner), "restore_state") or not isinstance(live, nn.Module | Optimizer):
            super()._fill_object(inner, saved)
        elif isinstance(live, nn.Module):
            restore_module(live, live.state_dict(), saved, self)
        else:
            restore_optimizer(live, saved, self)

    def _fill_scheduler(self, live: Any, scheduler: Any, saved: Any) -> None:
        if regrouping := self.plan.adaptation.regroupings.get(id(scheduler.optimizer.param_groups)):
            reported = len(self.plan.mismatched)
            saved = schedulers.regrouped(saved, live.state_dict(), regrouping, self)
            if len(self.plan.mismatched) > reported:
                return
        self._fill_now(live, saved)

    def _put_off(self, planning: _Planning) -> _Planning:
        callbacks, own = self.plan.callbacks, list[tuple[str, Callable[[], object]]]()
        self.after(lambda: [callback() for _, callback in own])

        def plan_now() -> None:
            count = len(callbacks)
            planning()
            own.extend(callbacks[count:])
            del callbacks[count:]

        return plan_now


@dataclass
class AdaptingLoadContext(TorchLoadContext):
    """For a load that has been told of changes. No other pays for looking at each tensor and dict."""

    unresized: list[tuple[str, Shape, Shape | None]] = field(default_factory=list)
    """Objects' tensors that stay as they were saved: the name, that shape, and the live one, if any."""

    def finish(self) -> None:
        super().finish()
        changed = set(self.plan.adaptation.report.resized.values())
        former = {saved for saved, _ in changed}
        for name, saved, live in self.unresized:
            if (saved, live) in changed or (live is None and saved in former):
                raise StateMismatch(
                    f"resize has changed weights of the shape {saved}, but cannot do so for "
                    f"{printable(name)}, which is only in a state dict here. Put the model and the optimizer "
                    "themselves in the state, each under a key of its own. Nothing was changed."
                )

    def adopt(self, live: Any, saved: Any) -> Any:
        saved = self._adapted(live, saved)
        if self.plan.adaptation.changes.resize and isinstance(live, dict) and isinstance(saved, dict):
            saved, of_module = copy.copy(saved), module_versions(live) is not None
            for key, value in saved.items():
                saved[key] = self._resized(key, live.get(key), value, of_module=of_module)
        elif self.plan.adaptation.changes.resize and _are_parallel(live, saved):
            pairs = enumerate(zip(live, saved, strict=True))
            saved = like_sequence(saved, [self._resized(str(at), *pair) for at, pair in pairs])
        return super().adopt(live, saved)

    def _resized(self, key: Any, live: Any, saved: Any, *, of_module: bool = False) -> Any:
        """An object's tensors may have any shape, so this is only for weights and their copies."""
        if not is_dense(live) or not resizing.can_resize(shape := tuple(live.shape), saved):
            return saved
        if of_module or (saved.shape, shape) in self.plan.adaptation.report.resized.values():
            return self.at(key).fill(as_tensor(live).detach().clone(), saved)
        self.unresized.append((self.at(key).name, saved.shape, shape))
        return saved

    def _note_unplaced_moments(self, live: Any, saved: Any) -> None:
        """Before its first step, an optimizer's state dict does not tell the shapes of its parameters."""
        known = live["state"] if is_optimizer_state(live) else {}
        for key, entry in saved["state"].items():
            for name, value in entry.items() if isinstance(entry, dict) and not known.get(key) else ():
                if isinstance(value, Stored):
                    self.unresized.append((self.at("state", key, name).name, value.shape, None))

    def _fill_container(self, live: Any, saved: Any) -> Any:
        return super()._fill_container(live, self._adapted(live, saved))

    def _adapted(self, live: Any, saved: Any) -> Any:
        """A state dict, as the script or one of its objects holds it."""
        if not isinstance(saved, dict):
            return saved
        adaptation, of_optimizer = self.plan.adaptation, is_optimizer_state(saved)
        if adaptation.changes.live_settings and (of_optimizer or schedulers.is_scheduler_state(saved)):
            kind = "optimizer" if of_optimizer else "scheduler"
            raise StateMismatch(
                f'optimizer_settings is "live", but {printable(self.name)} is only a state dict here, which '
                f"would bring back the saved settings. Put the {kind} itself in the state. "
                "Nothing was changed."
            )
        if adaptation.renaming is not None and of_optimizer and is_optimizer_state(live):
            saved = optimizer_dict_with_new_names(live, saved, self)
        elif adaptation.renaming is not None and isinstance(live, dict):
            saved = dict_with_new_names(live, saved, self)
        if adaptation.changes.resize and of_optimizer:
            self._note_unplaced_moments(live, saved)
        return saved

    def _fill_tensor(self, live: torch.Tensor | Sharded, saved: Any) -> None:
        adaptation = self.plan.adaptation
        is_plain = isinstance(live, Sharded) or (is_dense(live) and not wraps_tensors(live))
        if adaptation.changes.resize and is_plain and resizing.can_resize(live.shape, saved):
            whole = live if isinstance(live, Sharded) else Sharded.of(as_tensor(live))
            reported = len(self.plan.mismatched)
            super()._fill_tensor(resizing.overlap(whole, saved.shape), saved)
            if len(self.plan.mismatched) == reported:
                adaptation.saved_shapes[whole.identity or whole] = saved.shape
                adaptation.report.resized[self.name] = saved.shape, tuple(whole.shape)
        else:
            super()._fill_tensor(live, saved)


def _are_parallel(live: Any, saved: Any) -> bool:
    return isinstance(live, list | tuple) and type(saved) in (list, tuple) and len(live) == len(saved)
