"""All that this package takes from torch's private names, and every difference between torch's releases.

Names are looked up when they are used, so that `check` can report a missing one before anything fails on it.
Releases are told apart by what they have, not by their numbers.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast, get_args

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import Node

from zero_core.errors import ZeroError

_T = TypeVar("_T", bound=torch.Tensor)
HookKind = Literal[
    "step_pre",
    "step_post",
    "state_dict_pre",
    "state_dict_post",
    "load_state_dict_pre",
    "load_state_dict_post",
]

_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")

SUPPORTED = "2.10 to 2.14"

# By owner. Of names joined by "|", a release needs one.
NAMES = {
    "torch": "_foreach_copy_ _foreach_mul_ _foreach_norm",
    "torch._C": "DisableTorchFunctionSubclass _current_autograd_node _current_graph_task_id "
    "_storage_Use_Count _will_engine_execute_node",
    "torch:Tensor": "_backward_hooks _base _make_wrapper_subclass",
    "torch:UntypedStorage": "_cdata",
    "torch.autograd:Variable": "_execution_engine",
    "torch.distributed": "all_gather_single|all_gather_into_tensor "
    "reduce_scatter_single|reduce_scatter_tensor",
    "torch.distributed:ProcessGroup": "_get_backend",
    "torch._C._distributed_c10d:Backend.Options": "_timeout",
    "torch.nn:Module": "_buffers _compiled_call_impl _metadata _modules _non_persistent_buffers_set "
    "_parameters "
    # ZeroModel overrides these two.
    "_apply _load_from_state_dict",
    "torch.nn.modules.batchnorm": "_NormBase",
    "torch.optim:Optimizer": " ".join(
        ["_patch_step_function", *(f"_optimizer_{kind}_hooks" for kind in get_args(HookKind))]
    ),
    "torch.optim.optimizer:": " ".join(_GLOBAL_HOOKS),
    "torch.utils._pytree": "tree_flatten tree_leaves tree_map tree_map_only tree_unflatten",
}
_FSDP = "torch.distributed.fsdp._fully_shard"
STAGE_3_NAMES = {
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
    f"{_FSDP}._fsdp_common:TrainingState": "IDLE POST_BACKWARD PRE_BACKWARD",
    f"{_FSDP}._fsdp_param:FSDPParam": "_sharded_param_data _unsharded_param",
    f"{_FSDP}._fsdp_param_group:FSDPCommContext": "all_gather_copy_in_stream all_gather_state "
    "all_gather_stream post_forward_order reduce_scatter_stream reduce_scatter_states|reduce_scatter_state",
    f"{_FSDP}._fsdp_param_group:FSDPParamGroup": "_all_gather_result _post_forward_indices _to_sharded "
    "_training_state fsdp_params is_unsharded post_backward reduce_grads",
    f"{_FSDP}._fsdp_state:FSDPState": "_comm_ctx _device_handle _fsdp_param_groups|_fsdp_param_group "
    "_lazy_init _pre_backward _root_post_backward_final_callback _state_ctx _training_state",
    f"{_FSDP}._fsdp_state:FSDPStateContext": "all_states iter_forward_root "
    "post_backward_final_callback_queued",
}


def check(*, stage_3: bool = False) -> None:
    """Raise unless this torch has what all stages need, or what stage 3 needs besides."""
    names = STAGE_3_NAMES if stage_3 else NAMES
    missing = [
        f"{owner.replace(':', '.').rstrip('.')}.{name.replace('|', ' or ')}"
        for owner, wanted in names.items()
        for name in wanted.split()
        if not any(_has(owner, choice) for choice in name.split("|"))
    ]
    if missing:
        raise ZeroError(
            f"{'stage 3' if stage_3 else 'ZeRO'} needs {', '.join(missing)}, which torch {torch.__version__} "
            f"does not have. Install a torch from {SUPPORTED}{', or use stage 2' if stage_3 else ''}."
        )


def _has(path: str, name: str) -> bool:
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name):
        return True
    # An attribute of instances shows in the methods that use it. FSDP2's objects cannot be made for a trial.
    members = vars(owner).values() if isinstance(owner, type) else ()
    return any(name in inspect.unwrap(each).__code__.co_names for each in members if inspect.isfunction(each))


# Nested containers


def _pytree() -> Any:
    return torch.utils._pytree


def tree_leaves(tree: object) -> list[Any]:
    return cast("list[Any]", _pytree().tree_leaves(tree))


def tree_flatten(tree: object) -> tuple[list[Any], Any]:
    return cast("tuple[list[Any], Any]", _pytree().tree_flatten(tree))


def tree_unflatten(leaves: Iterable[Any], structure: Any) -> Any:
    return _pytree().tree_unflatten(leaves, structure)


def tree_map(change: Callable[..., Any], tree: object, *others: object, **options: Any) -> Any:
    return _pytree().tree_map(change, tree, *others, **options)


def tree_map_only(chosen: type | Callable[[Any], bool], change: Callable[[Any], Any], tree: object) -> Any:
    return _pytree().tree_map_only(chosen, change, tree)


# Tensors


def foreach_copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def foreach_multiply(targets: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(targets, factor)


def foreach_norm(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def memory_is_shared(tensor: torch.Tensor) -> bool:
    """Whether any other tensor uses the storage of `tensor`."""
    # The two uses are `tensor` and the storage object that asks.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def gradient_hooks(tensor: torch.Tensor) -> Mapping[int, Callable[[torch.Tensor], Any]]:
    """What `register_hook` has been given."""
    return tensor._backward_hooks or {}


def tensor_without_data(cls: type[_T], shape: Sequence[int], like: torch.Tensor) -> _T:
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def subclasses_disabled() -> AbstractContextManager[Any]:
    """Inside, no tensor subclass's `__torch_function__` is called."""
    return cast("AbstractContextManager[Any]", torch._C.DisableTorchFunctionSubclass())


def local_part(dtensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own memory. `to_local()` would go through autograd and the subclass."""
    return cast(torch.Tensor, cast(Any, dtensor)._local_tensor)


# Autograd


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node() -> Node | None:
    return cast("Node | None", torch._C._current_autograd_node())


def will_run(node: Node) -> bool:
    """Whether the current backward pass reaches `node`. A pass nested in it may too, unannounced."""
    return bool(torch._C._will_engine_execute_node(node))


def at_end_of_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Modules and optimizers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's live table. Unlike `setattr`, writing to it runs no hook and checks no type."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children()`, this has a child under each of its names."""
    return module._modules


def intercept_casts(module: nn.Module, allows: Callable[..., bool] | None) -> None:
    """Have `to()` and its kind do nothing unless `allows(module, convert)`. None undoes that."""
    if allows is None:
        vars(module).pop("_apply", None)
    else:
        vars(module)["_apply"] = functools.partial(_apply_if, allows, module)


def _apply_if(allows: Callable[..., bool], module: nn.Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
    apply: Any = type(module)._apply
    return apply(module, fn, *args, **kwargs) if allows(module, fn) else module


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def copy_versions(source: Mapping[str, Any], target: Mapping[str, Any], rename: Callable[[str], str]) -> None:
    """Hand the modules' version numbers from one state dict to another, an OrderedDict."""
    if hasattr(source, "_metadata"):
        vars(target)["_metadata"] = OrderedDict((rename(path), own) for path, own in source._metadata.items())


def support_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Let hooks be registered on an optimizer that has not run `Optimizer.__init__`."""
    for kind in get_args(HookKind):
        setattr(optimizer, f"_optimizer_{kind}_hooks", OrderedDict())
    optimizer._patch_step_function()


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: HookKind) -> list[Callable[..., Any]]:
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


@contextmanager
def without_hooks(optimizer: torch.optim.Optimizer, *, steps: bool = True) -> Iterator[None]:
    """Inside, the optimizer runs none of its hooks, nor the step hooks that torch has for all optimizers.

    If nothing `steps` inside, the latter are left alone: the caller may be one of them, as torch iterates.
    """
    own = {
        name: getattr(optimizer, name) for name in (f"_optimizer_{kind}_hooks" for kind in get_args(HookKind))
    }
    home = vars(sys.modules[torch.optim.Optimizer.__module__])
    tables = [(table, dict(table)) for table in (home[name] for name in _GLOBAL_HOOKS) if table and steps]
    for name in own:
        setattr(optimizer, name, OrderedDict())
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
        for name, table in own.items():
            setattr(optimizer, name, table)


# The schedulers' two marks bear only on warnings, so a torch without them is not refused.


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    vars(optimizer)["_opt_called"] = True


# Process groups


def default_timeout(device: torch.device) -> timedelta:
    """What `init_process_group` was given."""
    return cast(dist.ProcessGroup, dist.group.WORLD)._get_backend(device).options._timeout


def start_all_gather(whole: torch.Tensor, own: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    # The older names warn where the newer ones exist.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return cast(dist.Work, gather(whole, own, group, async_op=True))


def start_reduce_scatter(own: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return cast(dist.Work, scatter(own, whole, group=group, async_op=True))


# FSDP2


class FsdpBlock:
    """FSDP2's state for one module that `fully_shard` has been given."""

    def __init__(self, module: nn.Module) -> None:
        self._module = cast(Any, module)
        self._state = self._module._get_fsdp_state()
        self._groups = _groups_of(self._state)
        self._written: Any = None

    @property
    def is_gathered(self) -> bool:
        return any(group.is_unsharded for group in self._groups)

    @property
    def is_idle(self) -> bool:
        return all(part._training_state.name == "IDLE" for part in (self._state, *self._groups))

    def gather_input(self) -> torch.Tensor:
        """What this rank gives to a gather of the block: its padded shards, end to end."""
        return torch.cat([param._sharded_param_data for group in self._groups for param in group.fsdp_params])

    def mark_written(self) -> None:
        """The current stream has been given writes of the shards, which FSDP2 expects only between passes."""
        self._written = self._state._device_handle.current_stream().record_event()

    def wait_for_writes(self) -> None:
        """Have the current stream wait for the writes that were last marked."""
        if self._written is not None:
            self._state._device_handle.current_stream().wait_event(self._written)

    def enter_backward(self, grad: torch.Tensor) -> None:
        """What FSDP2 does when a gradient reaches the block's output."""
        self._state._pre_backward(grad)

    def gather_if_recomputing(self) -> None:
        """Before forward. Older releases take the weights for gathered, though a backward has freed them."""
        if self._state._training_state.name == "PRE_BACKWARD":
            self._module.unshard()

    def reduce_unused_as_zeros(self) -> None:
        """Have every rank send gradients of the same size, whichever parameters it has used."""
        if hasattr(self._module, "set_reduce_scatter_unused_params"):
            self._module.set_reduce_scatter_unused_params(True, recurse=False)
            return
        for group in self._groups:
            group.post_backward = functools.partial(_post_backward_with_zeros, group)


class FsdpRoot:
    """What the blocks under one outermost module share. It is made once they are all sharded."""

    def __init__(self, module: nn.Module) -> None:
        self._state = cast(Any, module)._get_fsdp_state()
        self._state._lazy_init()
        self._groups = [group for each in self._state._state_ctx.all_states for group in _groups_of(each)]

    @property
    def is_idle(self) -> bool:
        return bool(self._state._training_state.name == "IDLE")

    def order_gathers(self) -> None:
        """Have later gathers read the shards after all that the current stream has been given."""
        self._state._comm_ctx.all_gather_copy_in_stream.wait_stream(self._current_stream())

    def wait_for_reductions(self) -> torch.Stream:
        """Have the current stream, which is returned, wait for the one on which gradients are reduced."""
        stream = self._current_stream()
        stream.wait_stream(self._state._comm_ctx.reduce_scatter_stream)
        return stream

    def finish_backward(self) -> None:
        """End a pass that FSDP2 has not ended itself, if there is one."""
        if any(
            group._training_state.name == "POST_BACKWARD"
            or any(param.grad is not None for param in _gathered_parameters(group))
            for group in self._groups
        ):
            self._state._root_post_backward_final_callback()

    def reset(self) -> None:
        """Forget a forward or backward pass that an exception cut short, and free the gathered weights."""
        root = self._state
        if hasattr(root, "_reset_iter_state"):
            root._reset_iter_state()
            return
        shared, streams, idle = root._state_ctx, root._comm_ctx, type(root._training_state).IDLE
        # The buffers that are dropped below may still be in use there.
        current = self.wait_for_reductions()
        current.wait_stream(streams.all_gather_stream)
        streams.all_gather_stream.wait_stream(current)
        self.order_gathers()
        streams.all_gather_state = None
        if hasattr(streams, "reduce_scatter_states"):
            streams.reduce_scatter_states.clear()
        else:
            streams.reduce_scatter_state = None
        streams.post_forward_order.clear()
        shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
        for part in (*shared.all_states, *self._groups):
            part._training_state = idle
        for group in self._groups:
            group._all_gather_result = None
            group._post_forward_indices.clear()
            group._to_sharded()

    def _current_stream(self) -> torch.Stream:
        return cast(torch.Stream, self._state._device_handle.current_stream())


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _gathered_parameters(group: Any) -> list[nn.Parameter]:
    return [param._unsharded_param for param in group.fsdp_params if hasattr(param, "_unsharded_param")]


def _post_backward_with_zeros(group: Any, *unused: object) -> None:
    if group.reduce_grads:
        for param in _gathered_parameters(group):
            if param.requires_grad and param.grad is None:
                param.grad = param.new_zeros(()).expand(param.shape)
    type(group).post_backward(group, *unused)
