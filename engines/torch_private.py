"""Every private name of torch that `engines` uses. All of them are alike from torch 2.10 to 2.14.

The names that come with `import torch` are checked when this module is imported. The others are slow to
import or exist only in CUDA builds, so each is checked when it is first needed.
"""

from __future__ import annotations

import functools
import itertools
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engines.errors import CheckpointError

WORKING_VERSIONS = "2.10 to 2.14"

WRAPPED_ATTRIBUTES = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
"""Where each of torch's wrappers keeps the module inside it. By class name, since importing them is slow."""
WRAPPER_KEY_PARTS = tuple(name for name in WRAPPED_ATTRIBUTES.values() if name != "module")
"""What wrappers put into keys, but for `module`, which is also an ordinary name."""
EXTRA_STATE_KEY = "_extra_state"
GROWTH_TRACKER_KEY = "_growth_tracker"
"""In a `GradScaler`'s state dict: the steps since the last overflow."""


def _unsupported(name: str) -> CheckpointError:
    return CheckpointError(
        f"torch {torch.__version__} has no {name}, which zero-ckpt needs. "
        f"It works with torch {WORKING_VERSIONS}: install one of those, or a newer zero-ckpt."
    )


@functools.cache
def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _unsupported(name.replace(":", ".")) from error


def _check() -> None:
    for owner, names in (
        (torch.Tensor, ("_version", "_indices", "_values")),
        (torch.UntypedStorage, ("_cdata",)),
        (nn.Module(), ("_modules", "_save_to_state_dict", "_state_dict_hooks", "_state_dict_pre_hooks")),
        (nn.Module(), ("_load_from_state_dict", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")),
        (nn.Module(), ("_buffers", "_parameters", "_non_persistent_buffers_set", "_version")),
        (nn.Module().state_dict(), ("_metadata",)),
    ):
        for name in names:
            if not hasattr(owner, name):
                raise _unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    # An optimizer cannot be made here, since that imports torch's compiler.
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        if name not in Optimizer.__annotations__:
            raise _unsupported(f"Optimizer.{name}")


_check()

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""The counter that in-place edits move. Edits through `.data` do not."""


def storage_identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, even an empty one."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def uncoalesced_parts(sparse: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor as they are. The public calls refuse an uncoalesced one."""
    return [sparse._indices(), sparse._values()]


def local_tensor(dtensor: Any) -> torch.Tensor:
    """A DTensor's shard, without the autograd function that `to_local()` runs."""
    try:
        local = dtensor._local_tensor
    except AttributeError as error:
        raise _unsupported("DTensor._local_tensor") from error
    if type(local) is not torch.Tensor and isinstance(
        local, _find("torch.distributed._functional_collectives:AsyncCollectiveTensor")
    ):
        local = local.wait()
    shard: torch.Tensor = local
    return shard


def is_sharded_tensor(value: object) -> bool:
    """DTensor's forerunner, which FSDP1 and TorchRec give. None can exist before its slow import."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(value, module.ShardedTensor)


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 manages it, as a flat parameter or as a view into one."""
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def split_factor(placement: object) -> int:
    """Above 1 for the placement that FSDP2 gives a dimension which tensor parallelism has cut already."""
    strided = _find("torch.distributed.tensor.placement_types:_StridedShard")
    return int(placement.split_factor) if isinstance(placement, strided) else 1


def child_module(module: object, name: str) -> nn.Module | None:
    """Unlike `getattr`, this does not look into the module inside a wrapper."""
    # A scripted module's table has no `get`.
    return module._modules[name] if isinstance(module, nn.Module) and name in module._modules else None


def child_tables(modules: Iterable[nn.Module]) -> list[Any]:
    """A scripted module's table has little more than `keys`, `values` and a length."""
    return list(map(operator.attrgetter("_modules"), modules))


def buffers_in(modules: Iterable[nn.Module]) -> list[torch.Tensor | None]:
    tables = filter(None, map(operator.attrgetter("_buffers"), modules))
    return [buffer for table in tables for buffer in table.values()]


def listed_tensors(modules: Sequence[nn.Module], types: Iterable[type]) -> tuple[object, list[Any]] | None:
    """What `state_dict()` would give of modules that have no saving code, in a third of its time.

    That is a signature of their keys and versions, and the tensors. `None` if only the call can tell.
    """
    from_torch = (nn.Module.state_dict, nn.Module._save_to_state_dict)
    if (
        any(
            getattr(method, "__globals__", {}).get("__name__") != nn.Module.__module__
            for method in from_torch
        )
        or any(kind.get_extra_state is not nn.Module.get_extra_state for kind in types)  # type: ignore[attr-defined]
        or any(map(operator.attrgetter("_state_dict_pre_hooks"), modules))
        or any(map(operator.attrgetter("_state_dict_hooks"), modules))
    ):
        return None
    tables = list(map(operator.attrgetter("_parameters"), modules))
    for module in filter(operator.attrgetter("_buffers"), modules):
        hidden = module._non_persistent_buffers_set
        tables.append({name: None if name in hidden else buffer for name, buffer in module._buffers.items()})
    if set(map(type, tables)) != {dict}:
        return None
    values = list(itertools.chain.from_iterable(map(dict.values, tables)))
    there = list(map(operator.is_not, values, itertools.repeat(None)))
    counts = list(map(len, tables)), list(map(len, map(operator.attrgetter("_buffers"), modules)))
    versions = list(map(operator.attrgetter("_version"), modules))
    signature = list(itertools.chain.from_iterable(tables)), counts, there, versions
    return signature, list(itertools.compress(values, there))


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that skips `Optimizer.__init__` has no hooks, or has those of the optimizer inside it."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and hasattr(type(optimizer).step, "hooked")


def step_pre_hook_last(optimizer: Optimizer, handle_id: int) -> None:
    """It may be called from a global hook, since torch runs those before it turns to the optimizer's own."""
    if handle_id in optimizer._optimizer_step_pre_hooks:
        optimizer._optimizer_step_pre_hooks.move_to_end(handle_id)  # type: ignore[attr-defined]


def step_post_hook_first(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    """Unlike torch's other hooks, those of a step have no `prepend`."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def overrides(module: nn.Module, method: str) -> bool:
    """In its class, or by an attribute of the instance."""
    return getattr(type(module), method) is not getattr(nn.Module, method) or method in vars(module)


def has_save_code(module: nn.Module) -> bool:
    """Whether this very module does more in `state_dict()` than list its tensors and extra state."""
    if overrides(module, "state_dict") or overrides(module, "_save_to_state_dict"):
        return True
    return _any_own(module._state_dict_hooks) or _any_own(module._state_dict_pre_hooks)


def any_has_save_code(modules: Sequence[nn.Module], types: Iterable[type]) -> bool:
    """As `has_save_code` for each, but quicker. `types` are their classes."""
    methods = ("state_dict", "_save_to_state_dict")
    if any(getattr(kind, name) is not getattr(nn.Module, name) for kind in types for name in methods):
        return True
    return any(
        has_save_code(module)
        for module, own in zip(modules, map(vars, modules), strict=True)
        if module._state_dict_hooks
        or module._state_dict_pre_hooks
        or "state_dict" in own
        or "_save_to_state_dict" in own
    )


def has_load_code(module: nn.Module) -> bool:
    """Whether this very module sees a state dict before torch copies from it. torch's norms change none."""
    method = type(module)._load_from_state_dict
    if not method.__module__.startswith("torch.nn.modules.") or "_load_from_state_dict" in vars(module):
        return True
    return _any_own(module._load_state_dict_pre_hooks)


def has_load_post_hook(module: nn.Module) -> bool:
    return _any_own(module._load_state_dict_post_hooks)


def _any_own(hooks: dict[int, Any]) -> bool:
    """The hooks of FSDP2 and of activation checkpointing leave plain keys and values as they are."""
    homes = ("torch.distributed.fsdp._fully_shard.", "torch.distributed.algorithms._checkpoint.")
    return bool(hooks) and any(
        not str(getattr(hook, "__module__", "")).startswith(homes) for hook in hooks.values()
    )


def module_versions(state_dict: object) -> Any:
    """What `state_dict()` attaches to its result, for modules to read as they load. None if it is absent."""
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def has_cuda_context(index: int) -> bool:
    """Whether this process uses that GPU. Asking starts no context."""
    return bool(_find("torch._C:_cuda_hasPrimaryContext")(index))


def tensor_rebuilder(*, typed_storage: bool) -> Callable[..., torch.Tensor]:
    """The function that `torch.save` names for a tensor. Newer dtypes have no typed storage."""
    rebuild: Callable[..., torch.Tensor] = _find(
        "torch._utils:_rebuild_tensor_v2" if typed_storage else "torch._utils:_rebuild_tensor_v3"
    )
    return rebuild


def dcp_flatten(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A state under DCP's dotted keys, and the path that each key stands for."""
    flat, paths = _find("torch.distributed.checkpoint._nested_dict:flatten_state_dict")(state)
    return flat, paths


def dcp_place(file_name: str, *, offset: int, length: int) -> object:
    """DCP's record of where an item's bytes are."""
    return _find("torch.distributed.checkpoint.filesystem:_StorageInfo")(file_name, offset, length)


def dcp_staging_stream(stager: Any) -> torch.Stream | None:
    """The stream on which a `DefaultStager` copies in the background, if it does."""
    try:
        stream: torch.Stream | None = stager._staging_stream
    except AttributeError as error:
        raise _unsupported("DefaultStager._staging_stream") from error
    return stream


def dcp_stages_later(stager: Any) -> bool:
    """Whether a `DefaultStager` was asked to copy in the background."""
    try:
        return bool(stager._config.use_async_staging)
    except AttributeError as error:
        raise _unsupported("DefaultStager._config") from error


def set_dcp_staging(stager: Any, staged: object) -> None:
    """Give a `DefaultStager` the future that its `synchronize_staging` waits for."""
    if not hasattr(stager, "_staging_future"):
        raise _unsupported("DefaultStager._staging_future")
    stager._staging_future = staged


def dcp_storage(storage: object, checkpoint_id: object, *, reader: bool) -> Any:
    """The writer or reader that DCP would use for these two arguments of a call."""
    return _find("torch.distributed.checkpoint._storage_utils:_storage_setup")(storage, checkpoint_id, reader)


def dcp_fsspec_writer() -> Any:
    return _find("torch.distributed.checkpoint._fsspec_filesystem:FsspecWriter")


def dcp_fsspec_reader() -> Any:
    return _find("torch.distributed.checkpoint._fsspec_filesystem:FsspecReader")


def end_dcp_writer() -> None:
    """DCP has no call that ends its writer process. Dropping its reference to the process does."""
    executor = "torch.distributed.checkpoint._async_process_executor"
    _find(f"{executor}:_CHECKPOINT_PROCESS.__class__")  # Not the process, which the cache would keep alive.
    _find(f"{executor}:")._CHECKPOINT_PROCESS = None
