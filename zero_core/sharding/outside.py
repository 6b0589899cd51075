"""Stage 3's parameters, as code outside their block sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from zero_core.errors import ZeroError


class ShardedWeight(DTensor):
    """A sharded parameter, or a tensor computed from one, that knows what to do beside a plain tensor.

    It can be overwritten from a whole tensor, and read without gradients, as for a moving average. Any other
    mix, which DTensor would refuse without naming a tensor, is refused with the name.
    """

    _origin: tuple[str, Callable[[], None]]

    @classmethod
    def mark(cls, tensor: torch.Tensor, name: str, before_gather: Callable[[], None]) -> None:
        tensor.__class__ = cls
        vars(tensor)["_origin"] = name, before_gather

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name == "__set__" or (name == "__get__" and func.__self__.__name__ != "data"):
                if name == "__set__" and func.__self__.__name__ == "data":
                    return _assign(*args)
                return func(*args, **kwargs)
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            origin = next((t._origin for t in tensors if isinstance(t, cls) and "_origin" in vars(t)), None)
            if origin is None:
                return func(*args, **kwargs)
            if any(not isinstance(t, DTensor) and t.ndim for t in tensors):
                return _mixed(func, name, args, kwargs, origin)
            if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
                return _differentiable(func(*args, **kwargs), origin)
            result = func(*args, **kwargs)
            if type(result) is DTensor:
                cls.mark(result, *origin)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with torch.no_grad():
            return self.detach().clone()

    def _plain(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()


def _differentiable(result: Any, origin: tuple[str, Callable[[], None]]) -> Any:
    if type(result) is not DTensor:
        return result
    if result.ndim == 0:
        # A penalty on the weights, on its way to being added to a plain loss.
        origin[1]()
        return result.full_tensor()
    ShardedWeight.mark(result, *origin)
    return result


def _assign(target: ShardedWeight, source: torch.Tensor) -> None:
    """`param.data = source`, done as a copy, since FSDP2 keeps its own view of the memory."""
    if not isinstance(source, DTensor):
        source = _shard_like(source, target)
    with torch.no_grad():
        target.copy_(source)


def _shard_like(whole: torch.Tensor, target: DTensor) -> DTensor:
    whole = whole.detach().to(target.device).expand(target.shape)
    return distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)


def _mixed(func: Any, name: str, args: Any, kwargs: Any, origin: tuple[str, Callable[[], None]]) -> Any:
    sharded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DTensor)]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sharded)
    in_place = name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__") or (
        name.endswith("_") and not name.endswith("__")
    )
    written = [
        t for t in tree_leaves((args[0] if in_place else (), kwargs.get("out"))) if isinstance(t, DTensor)
    ]
    if not needs_gradient and not written:

        def gather(tensor: DTensor) -> torch.Tensor:
            getattr(tensor, "_origin", origin)[1]()
            return tensor.full_tensor()

        args, kwargs = tree_map_only(DTensor, gather, (args, kwargs))
        return func(*args, **kwargs)
    if not needs_gradient and name in ("copy_", "add_", "sub_", "mul_", "div_", "lerp_") and written:
        rest = [
            _shard_like(arg, args[0])
            if isinstance(arg, torch.Tensor) and not isinstance(arg, DTensor)
            else arg
            for arg in args[1:]
        ]
        return func(args[0], *rest, **kwargs)
    raise ZeroError(
        f"{origin[0]} is sharded at stage 3 except while its own block runs forward, so {name}() cannot use "
        "it beside a plain tensor here. Call the block, or set zero.wrap so that this code is inside the "
        "same block as the parameter. To read whole weights call model.full_state_dict(), and to write them "
        "model.load_state_dict()."
    )


class Replaced(nn.Parameter):
    """A parameter from before FSDP2 put a sharded one in its place. Each use of it goes to that one."""

    _successor: nn.Parameter

    @classmethod
    def mark(cls, old: nn.Parameter, new: nn.Parameter) -> None:
        old.grad = None
        old.data = old.new_empty(0)
        old.__class__ = cls
        vars(old)["_successor"] = new

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda old: old._successor, (args, kwargs or {}))
        return func(*args, **kwargs)
