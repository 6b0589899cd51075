"""From a `tp_plan` to one parallel style for each module. Nothing here changes the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from engines.sharding_api import is_dtensor
from zero_core import precision
from zero_core.errors import ZeroError
from zero_core.sharding.fsdp.blocks import matches

SUMMED = "replicated_with_grad_allreduce"
"""For a module that each rank has whole but runs on its own heads, so that its gradients add up."""

Style = ParallelStyle | str

# The names that Hugging Face's plans use.
_NAMED: dict[str, Callable[[], Style]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_colwise": lambda: ColwiseParallel(output_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
    SUMMED: lambda: SUMMED,
}


def resolve(model: nn.Module, plan: Mapping[str, Any] | None, size: int) -> dict[nn.Module, Style]:
    given = plan is not None
    if plan is None:
        if any(map(is_dtensor, model.parameters())):
            return {}
        plan = getattr(model, "tp_plan", None)
        if not plan:
            raise ZeroError(
                f"zero.tp_size is {size}, but {type(model).__name__} has no tensor-parallel plan of its own. "
                'Give one, as in configure(..., tp_plan={"blocks.*.up": ColwiseParallel(), '
                '"blocks.*.down": RowwiseParallel()}).'
            )
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise ZeroError(f"tp_plan must be a dict from module names to parallel styles, not {plan!r}.")
    modules = dict(model.named_modules())
    styles: dict[nn.Module, Style] = {}
    for pattern, value in plan.items():
        style = _style(pattern, value)
        found = [name for name in modules if matches(name, pattern) or name == pattern]
        if given and not found:
            raise ZeroError(
                f"tp_plan has {pattern!r}, which matches no module. Give a name from model.named_modules(), "
                "or the end of one, in which * stands for one level."
            )
        for name in found:
            for layer, own in _layers(name, modules[name], style):
                _check(name, layer, own, modules[name.rpartition(".")[0]], size)
                styles[layer] = own
    return styles


def _style(pattern: str, value: object) -> Style:
    if isinstance(value, ParallelStyle):
        return value
    if isinstance(value, str) and value in _NAMED:
        return _NAMED[value]()
    raise ZeroError(
        f"the tensor-parallel plan has {value!r} for {pattern}. Give configure() a tp_plan whose values are "
        f"PyTorch's styles, such as ColwiseParallel(), or the names {', '.join(_NAMED)}."
    )


def _layers(name: str, module: Any, style: Style) -> Iterator[tuple[nn.Module, Style]]:
    """A LoRA layer is split as its base is, together with the adapter matrix on the side that is cut."""
    if not hasattr(module, "lora_A") or not isinstance(style, ColwiseParallel | RowwiseParallel):
        yield module, style
        return
    if not module.lora_A or any(module.use_dora.values()):
        raise ZeroError(f"{name} has DoRA or an embedding adapter, which tensor parallelism cannot split.")
    side = module.lora_B if isinstance(style, ColwiseParallel) else module.lora_A
    for layer in (module.base_layer, *side.values()):
        yield layer, style


def _check(name: str, layer: nn.Module, style: Style, parent: nn.Module, size: int) -> None:
    if isinstance(style, ColwiseParallel | RowwiseParallel):
        if not all(map(precision.is_plain, layer.parameters())):
            raise ZeroError(f"{name} is quantized or split already. Leave it out of tp_plan.")
        if not isinstance(layer, nn.Linear | nn.Embedding):
            raise ZeroError(
                f"{name} is a {type(layer).__name__}, and {type(style).__name__} splits only nn.Linear and "
                "nn.Embedding. Leave it out of tp_plan, or give it a ParallelStyle of your own."
            )
        if isinstance(layer, nn.Embedding) and style.input_layouts[0].is_shard(-1):
            raise ZeroError(
                f"{name} is an embedding, whose input each rank has whole. "
                "Use RowwiseParallel(input_layouts=Replicate()) for it."
            )
    if not (isinstance(style, ColwiseParallel) and isinstance(layer, nn.Linear)):
        return
    if style.use_local_output and style.output_layouts[0].is_shard(-1):
        head = getattr(parent, "head_dim", None)
        head = head if isinstance(head, int) and layer.out_features % head == 0 else 1
        if (count := layer.out_features // head) % size:
            raise ZeroError(
                f"{name} has {count} {'heads' if head > 1 else 'outputs'}, which zero.tp_size of {size} does "
                "not divide. Choose a size that does, or leave that block out of tp_plan."
            )
