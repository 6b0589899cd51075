"""Stage 3's parameters, as code outside their block sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from zero_core.errors import ZeroError
from zero_core.torch_private import is_view, local_part, subclasses_disabled, tree_leaves, tree_map_only

# DTensor lacks these, or would draw the same numbers for every rank's part.
_WRITES_WHOLE = {
    *("__setitem__", "bernoulli_", "cauchy_", "exponential_", "geometric_", "kaiming_uniform_"),
    *("log_normal_", "normal_", "random_", "uniform_"),
}
# DTensor would answer from this rank's part alone, or not at all.
_READS_WHOLE = {"item", "tolist", "numpy", "__float__", "__int__", "__bool__"}


class Origin(NamedTuple):
    """The parameter that a tensor comes from."""

    name: str
    before_gather: Callable[[], object]
    before_write: Callable[[], None]
    severed: bool = False
    """The tensor would be a view of the parameter, but had to be gathered, and so is a copy."""


class ShardedWeight(DTensor):
    """A sharded parameter, or a tensor computed from one, that knows what to do beside a plain tensor.

    It can be overwritten from a whole tensor, and read without gradients, as for a moving average. Any other
    mix, which DTensor would refuse without naming a tensor, is refused with the name.
    """

    zero_origin: Origin

    @classmethod
    def mark(cls, tensor: torch.Tensor, origin: Origin) -> None:
        tensor.__class__ = cls
        vars(tensor)["zero_origin"] = origin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        with subclasses_disabled():
            if name == "__set__" or (name == "__get__" and func.__self__.__name__ not in ("data", "T", "mT")):
                if name == "__set__" and func.__self__.__name__ == "data":
                    return _assign(*args)
                return func(*args, **kwargs)
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            source = next((t for t in tensors if isinstance(t, cls) and "zero_origin" in vars(t)), None)
            if source is None:
                return func(*args, **kwargs)
            written = _written(name, args, kwargs)
            for target in written:
                _before_write(target, name)
            needs_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            if name in _READS_WHOLE:
                return func(_whole(cast(DTensor, source.detach()), source.zero_origin), *args[1:], **kwargs)
            # torch.nn.init's functions switch gradients off themselves.
            if written and name in _WRITES_WHOLE and not (args and needs_gradient):
                return _write_whole(func, args, kwargs, written[0], source.zero_origin)
            if any(not isinstance(t, DTensor) and t.ndim for t in tensors):
                return _mixed(func, name, args, kwargs, source.zero_origin)
            result = func(*args, **kwargs)
            return tree_map_only(DTensor, lambda each: _derived(each, source), result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with torch.no_grad():
            return self.detach().clone()

    def _plain(self) -> torch.Tensor:
        with subclasses_disabled():
            return self.detach()


def _derived(result: DTensor, source: ShardedWeight) -> torch.Tensor:
    origin = source.zero_origin
    if type(result) is not DTensor:
        return result
    shared = local_part(result).untyped_storage() is local_part(source).untyped_storage()
    severed = origin.severed if shared else is_view(result)
    if result.ndim == 0 and not severed:
        # A norm to log, or a penalty on its way to being added to a plain loss.
        return result.to_local() if result.placements[0].is_replicate() else _whole(result, origin)
    ShardedWeight.mark(result, origin._replace(severed=severed))
    return result


def _whole(tensor: DTensor, origin: Origin) -> torch.Tensor:
    getattr(tensor, "zero_origin", origin).before_gather()
    return tensor.full_tensor()


def _written(name: str, args: Any, kwargs: Any) -> list[DTensor]:
    in_place = name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__") or (
        name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
    )
    first = args[0] if args else kwargs.get("tensor")
    return [t for t in tree_leaves((first if in_place else (), kwargs.get("out"))) if isinstance(t, DTensor)]


def _before_write(target: DTensor, name: str) -> None:
    if (origin := vars(target).get("zero_origin")) is None:
        return
    if origin.severed:
        raise ZeroError(
            f"{origin.name} is sharded at stage 3, so a slice of its rows is a copy, and {name}() would not "
            "change the parameter. Assign in one step, as in weight.data[index] = value."
        )
    origin.before_write()


@torch.no_grad()
def _write_whole(func: Any, args: Any, kwargs: Any, target: DTensor, origin: Origin) -> DTensor:
    whole = _whole(target, origin)
    args, kwargs = tree_map_only(
        DTensor, lambda t: whole if t is target else _whole(t, origin), (args, kwargs)
    )
    func(*args, **kwargs)
    target.copy_(_shard_like(whole, target))
    return target


def _assign(target: ShardedWeight, source: torch.Tensor) -> None:
    """`param.data = source`, done as a copy, since FSDP2 keeps its own view of the memory."""
    _before_write(target, "data")
    if not isinstance(source, DTensor):
        source = _shard_like(source, target)
    with torch.no_grad():
        target.copy_(source)


def _shard_like(whole: torch.Tensor, target: DTensor) -> DTensor:
    whole = whole.detach().to(target.device).expand(target.shape)
    sharded = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    # That is on the mesh's device, and the target may be a copy on the CPU.
    return cast(DTensor, sharded.to(target.device))


def _mixed(func: Any, name: str, args: Any, kwargs: Any, origin: Origin) -> Any:
    sharded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DTensor)]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sharded)
    written = _written(name, args, kwargs)
    if not needs_gradient and not written:
        args, kwargs = tree_map_only(DTensor, lambda tensor: _whole(tensor, origin), (args, kwargs))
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
        f"{origin.name} is sharded at stage 3 except while its own block runs forward, so {name}() cannot "
        "use it beside a plain tensor here. Call the block, or set zero.wrap so that this code is inside the "
        "same block as the parameter. To read whole weights call model.full_state_dict(), and to write them "
        "model.load_state_dict()."
    )


class Replaced(nn.Parameter):
    """A parameter from before FSDP2 put a sharded one in its place. Each use of it goes to that one."""

    successor: nn.Parameter

    @classmethod
    def mark(cls, old: nn.Parameter, new: nn.Parameter) -> None:
        old.grad = None
        old.data = old.new_empty(0)
        old.__class__ = cls
        vars(old)["successor"] = new

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda old: old.successor, (args, kwargs or {}))
        return func(*args, **kwargs)
