"""One stage of a model, run by the model's own forward.

Every stage calls the whole model on the micro-batch, so masks and positions are computed where they are
used. Units of earlier stages return placeholders. At this stage's cut, the activation from the stage before
takes the place of the first tensor argument; at the next cut, forward is abandoned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from engines.sharding_api import is_dtensor
from zero_core.errors import ZeroError
from zero_core.hybrid import bypasses
from zero_core.hybrid.generators import Generators
from zero_core.hybrid.split import Split
from zero_core.torch_private import (
    buffer_table,
    is_persistent,
    parameter_table,
    tree_flatten,
    tree_map,
    tree_map_only,
    tree_unflatten,
)


@dataclass(frozen=True)
class Outline:
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            return cls(value.shape, value.dtype)
        return value if isinstance(value, bool | int | float | str) else None


class _Reached(BaseException):
    """Not an Exception, which the model might catch."""


class Elsewhere(nn.Module):
    """Stands for another stage's unit, whose attributes its parent may still read."""

    def __init__(self, unit: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["_unit"], vars(self)["_call"] = unit, call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_call"](args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(vars(self)["_unit"], name)


class Stage:
    def __init__(self, model: nn.Module, split: Split, index: int, device: torch.device) -> None:
        """Take the other stages' units out of `model`, and free their weights."""
        self.incoming: torch.Tensor | None = None
        """The activation of the micro-batch in hand, in backward too, where a block may be recomputed."""
        self.outlines: dict[str, Any] = {}
        """What each unit of the earlier stages returns."""
        self._model, self._split, self._index, self._device = model, split, index, device
        self._start, self._stop = [None, *split.cuts, None][index : index + 2]
        self._running, self._entries = False, 0
        self._placeholders: dict[torch.Tensor, str] = {}
        self._draws_checked: set[bool] = set()
        modules, params = list(model.modules()), list(model.parameters())
        for name, stage in split.units.items():
            if stage != index:
                model.set_submodule(name, Elsewhere(model.get_submodule(name), partial(self._skip, name)))
        kept = {*model.modules(), *model.parameters()}
        for module in (module for module in modules if module not in kept):
            for key, param in parameter_table(module).items():
                if param is not None and param not in kept:
                    hollow = torch.empty(param.shape, dtype=param.dtype, device="meta")
                    parameter_table(module)[key] = nn.Parameter(hollow, requires_grad=False)
        for param in params:
            if param not in kept and type(param) is nn.Parameter:
                param.grad = None
                param.data = param.new_empty(0)
        model.register_forward_pre_hook(self._refuse_direct_call)
        for module in model.modules():
            is_split = any(isinstance(part, Elsewhere) for part in module.modules())
            if is_split and hasattr(type(module), "config_class"):
                module.register_forward_pre_hook(bypasses.refuse_recordings, with_kwargs=True)
        if self._start is not None:
            model.get_submodule(self._start).register_forward_pre_hook(
                self._enter, prepend=True, with_kwargs=True
            )

    def run(self, loss: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Call `loss`, which runs the model. Stages before the last give their activation in its place."""
        self._running, self._entries, self._placeholders = True, 0, {}
        try:
            result = loss()
        except _Reached as reached:
            # A copy is a plain tensor, even where tensor parallelism is still summing the original.
            result = reached.args[0].clone(memory_format=torch.contiguous_format)
        else:
            if self._stop is not None:
                raise ZeroError(f"forward never called {self._stop}, so the pipeline cannot be split there.")
        finally:
            self._running = False
        if self._start is not None and self._entries != 1:
            raise ZeroError(
                f"forward called {self._start} {self._entries} times. Split at a module that it calls once."
            )
        return result

    def probe(self, loss: Callable[[], torch.Tensor]) -> Outline:
        """`run`, leaving no trace, to add this stage's units to `outlines` and to check the split."""
        with ExitStack() as stack:
            stack.enter_context(_undisturbed(self._model, self._device))
            stack.enter_context(torch.enable_grad())
            for name, stage in self._split.units.items():
                if stage == self._index:
                    unit = self._model.get_submodule(name)
                    stack.enter_context(unit.register_forward_hook(partial(self._record, name)))
                    if self._stop is not None:
                        stack.enter_context(bypasses.watch_arguments(name, unit))
            result = self.run(loss)
        if (source := self._placeholder_behind(result)) is not None:
            raise ZeroError(
                f"stage {self._index} uses the output of {source} other than through the first argument of "
                f"{self._start}, which is all that passes between stages. Split where one tensor carries "
                "everything, and use activation checkpointing only with use_reentrant=False."
            )
        result = result.detach()
        if self._stop is not None:
            bypasses.refuse_kept_losses(self._model)
        if self.incoming is not None and self._model.training not in self._draws_checked:
            self._check_draws(loss, self.incoming)
            self._draws_checked.add(self._model.training)
        return Outline(result.shape, result.dtype)

    def _check_draws(self, loss: Callable[[], torch.Tensor], incoming: torch.Tensor) -> None:
        """Each stage repeats the code before its cut, and draws other random numbers there than the rest."""
        device, start, at_cut = self._device, Generators.now(self._device), list[Generators]()
        # Zeros would hide whatever multiplies the activation.
        values = torch.arange(incoming.numel(), device=device).remainder_(7).sub_(3)
        self.incoming = values.view(incoming.shape).to(incoming.dtype).requires_grad_()

        def level(*_: Any) -> None:
            at_cut.append(Generators.now(device))
            at_cut[0].restore(device)

        def outcome(generators: Generators) -> torch.Tensor:
            cut = self._model.get_submodule(str(self._start))
            with _undisturbed(self._model, device), cut.register_forward_pre_hook(level, prepend=True):
                generators.restore(device)
                return self.run(loss).detach()

        first = outcome(start)
        if at_cut[0].same_as(start) or torch.equal(first, outcome(at_cut[0])):
            return
        # A stage that differs from run to run anyway shows nothing.
        if torch.equal(first, outcome(start)):
            raise ZeroError(
                f"stage {self._index} uses random numbers that forward draws before {self._start}, and each "
                "stage would draw its own. Draw them in the dataset or its collate_fn, as part of the batch."
            )

    def _record(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self.outlines.setdefault(name, tree_map(Outline.of, output))

    def _skip(self, name: str, args: Any, kwargs: Any) -> Any:
        if name == self._stop:
            leaves, _ = tree_flatten((args, kwargs))
            raise _Reached(leaves[_activation_among(leaves, name)])
        if name not in self.outlines:
            raise ZeroError(
                f"stage {self._index} calls {name}, which by its place in the model belongs to stage "
                f"{self._split.units[name]}. To give it to a later stage, list it after that stage's first "
                f'module, as in pipeline=[["{self._split.cuts[-1]}", "{name}"]]; otherwise split elsewhere.'
            )
        return tree_map_only(Outline, partial(self._placeholder, name), self.outlines[name])

    def _placeholder(self, name: str, outline: Outline) -> torch.Tensor:
        if not outline.dtype.is_floating_point:
            raise ZeroError(
                f"{name} returns a tensor of {outline.dtype}, which a later stage might use without anything "
                "showing it. Put that module inside a block that returns floating tensors only."
            )
        # NaN, so that a use which autograd does not see still shows.
        leaf = torch.full((), torch.nan, dtype=outline.dtype, device=self._device, requires_grad=True)
        self._placeholders[leaf] = name
        return leaf.expand(outline.shape).clone()

    def _placeholder_behind(self, result: torch.Tensor) -> str | None:
        pending, seen = [result.grad_fn], set()
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) in self._placeholders:
                return self._placeholders[leaf]
            pending += [earlier for earlier, _ in node.next_functions]
        return None

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.incoming is None:
            return None
        self._entries += 1
        leaves, form = tree_flatten((args, kwargs))
        # A copy, since the block may work in place.
        leaves[_activation_among(leaves, str(self._start))] = self.incoming.clone()
        return tree_unflatten(leaves, form)

    def _refuse_direct_call(self, *_: Any) -> None:
        if not self._running:
            raise ZeroError(
                "under a pipeline each rank has only part of the model, so it cannot be called. Use "
                "zero.pipeline_step(batch, loss_fn), inside torch.no_grad() to evaluate."
            )


def _activation_among(leaves: list[Any], name: str) -> int:
    at = next((at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)), None)
    if at is None or not leaves[at].is_floating_point() or is_dtensor(leaves[at]):
        raise ZeroError(
            f"the pipeline is split at {name}, whose first tensor argument must be the activation, as a "
            "plain floating tensor. Split elsewhere."
        )
    return at


@contextmanager
def _undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back the generators, and the buffers that a checkpoint holds, such as running statistics."""
    buffers = [
        (module, key, buffer.clone())
        for module in model.modules()
        for key, buffer in buffer_table(module).items()
        if buffer is not None and is_persistent(module, key)
    ]
    generators = Generators.now(device)
    try:
        yield
    finally:
        generators.restore(device)
        for module, key, before in buffers:
            if (buffer := buffer_table(module)[key]) is not None and not torch.equal(buffer, before):
                buffer.data.copy_(before)
