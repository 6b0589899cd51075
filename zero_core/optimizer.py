"""The optimizer that `configure` returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from engines.sharding_api import note_step
from zero_core import collectives, memory
from zero_core.checkpointing import optimizer_state
from zero_core.errors import ZeroError
from zero_core.gradients import Gradients
from zero_core.inner import Inner
from zero_core.sharding.base import Sharding
from zero_core.sharding.cuts import Cut
from zero_core.sharding.slot import Slot
from zero_core.torch_private import mark_stepped, optimizer_hooks, support_hooks

if TYPE_CHECKING:
    from engines.sharding_api import LoadContext, SaveContext


class _Call(NamedTuple):
    """The arguments of the user's optimizer's `step`, as its hooks get them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ZeroOptimizer(torch.optim.Optimizer):
    """Steps the user's optimizer on this rank's part of the model. Made by `ZeroPlugin.configure`.

    `param_groups` is the user's own list, so a scheduler may be built on either optimizer. `state` has, for
    each parameter, this rank's part only.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, sharding: Sharding, gradients: Gradients, cut: Cut
    ) -> None:
        # Optimizer.__init__ would make groups and state of our own.
        self._inner = Inner(optimizer, sharding, cut)
        self._sharding, self._gradients = sharding, gradients
        gradients.optimizers.append(optimizer)
        support_hooks(self)
        self._norm: torch.Tensor | None = None
        self._report_memory = sharding.config.verbose
        self.step_was_skipped = False
        """Whether the last step was left out, on every rank, because fp16 gradients overflowed."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._inner.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        # The caller may edit it.
        self._sharding.fence.wait()
        return self._inner.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._inner.optimizer.defaults

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last step's gradients, before clipping. None before the first step."""
        return None if self._norm is None else self._norm.item()

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by: 1 except under fp16."""
        return self._sharding.scale

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """`loss.backward(**options)`, with the loss scale under fp16."""
        self._sharding.backward(loss, **options)

    def no_sync(self) -> AbstractContextManager[None]:
        """Inside, backward keeps this model's gradients on each rank. They are averaged later."""
        return self._sharding.no_sync()

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float | str = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """Clip the gradients of this optimizer's parameters, and return their norm before. Collective."""
        return self._gradients.clip(self._inner.slots(), max_norm, norm_type, error_if_nonfinite)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._sharding.zero_grad(self._inner.slots(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Average, clip, update this rank's part and share it. Collective."""
        inner = self._inner
        call = _Call((inner.optimizer,), {} if closure is None else {"closure": closure})
        # As in torch, they come before a closure, and otherwise after clipping.
        if not (hooks_due := closure is None):
            call = self._run_pre_hooks(call)
            closure = call.args[1] if len(call.args) > 1 else call.kwargs.get("closure")
        loss = None
        if closure is None:
            self._update(call, hooks_due=hooks_due)
        elif inner.cut is Cut.NONE and _needs_closure(inner.optimizer):
            loss = self._step_with(closure)
        else:
            with torch.enable_grad():
                loss = closure()
            self._update(_Call((inner.optimizer,), {}), hooks_due=False)
        # A GradScaler, too, leaves them out with the step.
        for hook in [] if self.step_was_skipped else inner.hooks("step_post"):
            hook(*call)
        return loss

    def _update(self, call: _Call, *, hooks_due: bool) -> None:
        inner, sharding = self._inner, self._sharding
        with sharding.gradients():
            if self._judge():
                if hooks_due and inner.hooks("step_pre"):
                    with sharding.lending_to_hooks():
                        call = self._run_pre_hooks(call)
                slots = self._prepare([slot for slot in inner.slots() if slot.grad is not None])
                try:
                    self._lend_gradients(slots)
                    with inner.on_parts(), torch.enable_grad():
                        inner.optimizer.step(*call.args[1:], **call.kwargs)
                    self._log_memory()
                finally:
                    _take_back_gradients(slots)
                sharding.publish(inner.slots() if self._may_move_any() else slots)
        collectives.broadcast(sharding.saved_buffers(), sharding.topology)

    def _run_pre_hooks(self, call: _Call) -> _Call:
        for hook in self._inner.hooks("step_pre"):
            # It may edit weights or state that a save is still copying.
            self._sharding.fence.wait()
            with torch.enable_grad():
                call = _Call(*hook(*call) or call)
        return call

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters that were in the model at `configure`, frozen or not."""
        inner = self._inner
        if self._sharding.topology.pp_size > 1:
            raise ZeroError(
                "under a pipeline no rank has all of a new group's parameters. Make every group before "
                "configure(); its parameters can stay frozen until they are needed."
            )
        inner.sharding.wait_for_weights()
        inner.optimizer.add_param_group(param_group)
        added = self.param_groups.pop()
        params = [inner.checked(param, self._sharding.slot_of(param)).param for param in added["params"]]
        if not set(params).isdisjoint(inner.params()):
            raise ZeroError("some of the new group's parameters are in another group of this optimizer.")
        added["params"] = params
        self.param_groups.append(added)

    def state_dict(self) -> dict[str, Any]:
        """The state that the plain optimizer would have, in whole CPU tensors, on every rank. Collective."""
        return self._hooks().saving(lambda: optimizer_state.gather(self._inner))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's part of a whole state dict, a plain optimizer's or this one's."""
        self._hooks().loading(state_dict, functools.partial(optimizer_state.scatter, self._inner))

    def checkpoint_state(self, context: SaveContext) -> Any:
        return optimizer_state.describe(self._inner, self._hooks(), context)

    def _recurring_state(self, context: SaveContext, memo: object) -> Any:
        return optimizer_state.describe(self._inner, self._hooks(), context, recurring=True)

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        optimizer_state.restore(self._inner, self._hooks(), saved, context)

    def _hooks(self) -> optimizer_state.StateHooks:
        return optimizer_state.StateHooks(
            lambda kind: [
                *self._inner.hooks(kind),
                *(functools.partial(hook, self) for hook in optimizer_hooks(self, kind)),
            ]
        )

    def __getattr__(self, name: str) -> Any:
        """The user's optimizer's own attributes. A method may move weights, so it is run like a step."""
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._inner.optimizer, name)
        if not inspect.ismethod(value):
            return value

        @functools.wraps(value)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._sharding.gradients():
                every = self._inner.slots()
                slots = self._prepare([s for s in every if s.trained or s.grad is not None])
                try:
                    self._lend_gradients(slots)
                    with self._inner.on_parts():
                        return value(*args, **kwargs)
                finally:
                    _take_back_gradients(slots)
                    self._sharding.publish(slots)

        return call

    def __getstate__(self) -> dict[str, Any]:
        raise ZeroError("a ZeroOptimizer cannot be copied or pickled. Use its state_dict(), or zero.save().")

    def __repr__(self) -> str:
        return f"ZeroOptimizer({self._inner.optimizer!r})"

    def _judge(self) -> bool:
        verdict = self._gradients.verdict(self._inner.optimizer)
        self._norm, self.step_was_skipped = verdict.norm, verdict.overflow
        # A scheduler built on the user's optimizer reads this, and would warn after a skipped first step.
        mark_stepped(self._inner.optimizer)
        return not verdict.overflow

    def _may_move_any(self) -> bool:
        """Whether the optimizer might change a parameter that has no gradient."""
        return not type(self._inner.optimizer).__module__.startswith("torch.optim.")

    def _prepare(self, slots: list[Slot]) -> list[Slot]:
        sharding = self._sharding
        sharding.ready()
        sharding.check_complete()
        sharding.fence.wait()
        note_step(self._inner.optimizer)
        for slot in slots:
            sharding.begin_training(slot)
        sharding.masters.merge_edits(self._inner.slots() if self._may_move_any() else slots)
        return slots

    def _lend_gradients(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if slot.grad is None or not slot.is_mine:
                continue
            grad = slot.grad.to(slot.values.dtype)
            if not slot.visible and grad.element_size() > slot.grad.element_size():
                # Frees the half-precision gradients as the wide ones are made.
                slot.grad = grad
            slot.handle().grad = grad.view(slot.part_shape)

    def _step_with(self, closure: Callable[[], Any]) -> Any:
        """For an unsharded optimizer that evaluates the model itself, as LBFGS does."""
        inner, sharding, topology = self._inner, self._sharding, self._sharding.topology
        if sharding.loss_scale is not None:
            raise ZeroError(
                f"{type(inner.optimizer).__name__} evaluates the model inside its step, which cannot then be "
                "skipped on an fp16 overflow. Use bf16 or fp32."
            )
        slots = [slot for slot in inner.slots() if slot.param.requires_grad]

        def evaluate() -> Any:
            with inner.on_parameters():
                _take_back_gradients(slots)
                sharding.publish(slots)
                sharding.show()
                with torch.enable_grad():
                    loss = closure()
                sharding.complete_gradients()
                with torch.no_grad():
                    self._judge()
                    self._lend_gradients(slots)
            # Every rank has to take the same decisions, so each needs the loss of the whole batch.
            if loss is None or topology.data_size == 1:
                return loss
            mean = torch.as_tensor(loss).detach().to(topology.device, copy=True)
            mean = mean.to(torch.promote_types(mean.dtype, torch.float32))
            dist.all_reduce(mean, group=topology.data_group)
            return mean / topology.data_size

        with sharding.gradients():
            self._prepare(slots)
            try:
                self._lend_gradients(slots)
                with inner.on_parts():
                    loss = inner.optimizer.step(evaluate)
                self._log_memory()
            finally:
                _take_back_gradients(slots)
            sharding.publish(slots)
        collectives.broadcast(sharding.saved_buffers(), topology)
        return loss

    def _log_memory(self) -> None:
        if self._report_memory:
            self._report_memory = False
            memory.log(self._sharding, self._gradients.optimizers, "at the first step")


def _take_back_gradients(slots: Sequence[Slot]) -> None:
    for slot in slots:
        if slot.is_mine:
            slot.take_back_gradient()


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """torch's own optimizers, but for LBFGS, only call a closure once, before anything else."""
    step = inspect.unwrap(type(optimizer).step)
    return isinstance(optimizer, torch.optim.LBFGS) or not step.__module__.startswith("torch.optim.")
