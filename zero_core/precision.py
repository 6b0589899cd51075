"""Which tensors are cast to half precision, and float8 linear layers."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections import UserDict
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from zero_core.errors import ZeroError, ZeroWarning
from zero_core.torch_private import is_batch_or_instance_norm, tree_map_only

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_plain(parameter: nn.Parameter) -> bool:
    """False for quantized weights and the like, which are neither cast, sharded nor trained."""
    return type(parameter) is nn.Parameter and (
        parameter.is_complex() or (parameter.is_floating_point() and parameter.element_size() > 1)
    )


def working_dtypes(module: nn.Module, precision: str) -> dict[nn.Parameter, torch.dtype]:
    """The dtype in which forward sees each plain parameter. Under fp32, that is whatever it was."""
    # Running statistics stay in fp32, and the kernels want such a layer's weights to match them.
    kept = {p for m in module.modules() if is_batch_or_instance_norm(m) for p in m.parameters(False)}
    return {
        p: p.dtype if precision == "fp32" or p.is_complex() or p in kept else DTYPES[precision]
        for p in module.parameters()
        if is_plain(p)
    }


def wide_buffer_owners(module: nn.Module, dtype: torch.dtype) -> list[nn.Module]:
    """Buffers are not cast to `dtype`, since rounding ruins a rotary table or a moving average."""
    return [
        part
        for part in module.modules()
        if not is_batch_or_instance_norm(part)
        and any(b.is_floating_point() and b.dtype != dtype for b in part.buffers(False))
    ]


def cast_layer_inputs(module: nn.Module, dtype: torch.dtype, *, everywhere: bool) -> None:
    """Adding an fp32 buffer to an activation makes that fp32, so layers with half weights cast what they get.

    Recurrent layers always do, since they refuse another dtype before they run any operation.
    """
    for layer in module.modules():
        is_leaf = next(layer.children(), None) is None and not is_batch_or_instance_norm(layer)
        wanted = (everywhere and is_leaf) or isinstance(layer, nn.RNNBase)
        if wanted and any(p.dtype == dtype for p in layer.parameters(False)):
            layer.register_forward_pre_hook(_CastArguments(dtype))


@dataclasses.dataclass(eq=False)
class _CastArguments:
    dtype: torch.dtype

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(cast(arg, self.dtype) if isinstance(arg, torch.Tensor) else arg for arg in args)


def cast(value: Any, dtype: torch.dtype | None, device: torch.device | None = None) -> Any:
    """`value` with its floating tensors in `dtype` and all on `device`. Untouched containers are kept."""
    if isinstance(value, torch.Tensor):
        return value.to(device, dtype if value.is_floating_point() else None, non_blocking=True)
    if isinstance(value, PackedSequence):
        # Its batch sizes have to stay on the CPU.
        moved = {
            key: cast(getattr(value, key), dtype, device) for key in value._fields if key != "batch_sizes"
        }
        return value._replace(**moved)
    if isinstance(value, list | tuple):
        items = [cast(item, dtype, device) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict | UserDict):
        changed = {k: new for k, old in value.items() if (new := cast(old, dtype, device)) is not old}
        result = copy.copy(value) if changed else value
        for key, new in changed.items():
            result[key] = new
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if (cast_fields := cast(fields, dtype, device)) is fields:
            return value
        instance = copy.copy(value)
        for name, new in cast_fields.items():
            object.__setattr__(instance, name, new)
        return instance
    return value


def to_host(value: Any) -> Any:
    """A copy of the tensors in `value`, on the CPU."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), value)


def use_float8(module: nn.Module) -> nn.Module:
    """Swap in torchao's float8 linear layers, which keep the same parameters under the same keys."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise ZeroError("zero.use_fp8 needs torchao: pip install 'zero-ckpt[fp8]'") from error

    def fits(layer: nn.Module, name: str = "") -> bool:
        return type(layer) is nn.Linear and layer.in_features % 16 == 0 and layer.out_features % 16 == 0

    if not any(map(fits, module.modules())):
        warnings.warn(
            "zero.use_fp8 changes nothing: the model has no nn.Linear whose sizes are multiples of 16.",
            ZeroWarning,
            stacklevel=3,
        )
        return module
    config = Float8LinearConfig(pad_inner_dim=True)
    converted: nn.Module = convert_to_float8_training(module, module_filter_fn=fits, config=config)
    return converted
