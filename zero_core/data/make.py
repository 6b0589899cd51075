"""Checks what a loader is asked to do, and picks its kind."""

from __future__ import annotations

import numbers
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from engines.sharding_api import suggestion
from zero_core.data.indexed import IndexedLoader
from zero_core.data.loader import Batching, Loader
from zero_core.data.stream import StreamLoader
from zero_core.errors import ZeroError

_PASSED_ON = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
)
_OWN_ORDER = (
    "the loader deals out the samples itself, so that it can resume on any number of ranks. "
    "Use shuffle=, or put your order in a torch.utils.data.Subset"
)
_REFUSED = {
    "sampler": _OWN_ORDER,
    "batch_sampler": _OWN_ORDER,
    "generator": "the order depends on the seed and the epoch alone. Pass seed=",
}


def make_loader(
    dataset: Any,
    *,
    rank: int,
    world_size: int,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    sharded: bool | None = None,
    drop_last: bool = False,
    collate_fn: Any = None,
    **loader_kwargs: Any,
) -> Loader:
    """A loader for one of `world_size` data-parallel ranks. Other keywords are `DataLoader`'s.

    `sharded` is for iterable datasets: whether the dataset yields only this rank's samples.
    """
    world_size, rank, seed = (
        _whole("world_size", world_size, 1),
        _whole("rank", rank, 0),
        _whole("seed", seed),
    )
    if rank >= world_size:
        raise ZeroError(f"rank is {rank}, but it must be less than world_size, which is {world_size}.")
    size = _batch_size(batch_size, global_batch_size, world_size)
    batching = Batching(rank, world_size, size, bool(drop_last), collate_fn or default_collate)
    options = _options(loader_kwargs)
    if isinstance(dataset, DataLoader | Loader):
        raise ZeroError("prepare_dataloader takes a dataset, and was given a loader. Pass its .dataset.")
    try:
        if isinstance(dataset, IterableDataset):
            _check_stream(world_size, shuffle, sharded)
            return StreamLoader(dataset, batching, bool(sharded), seed, options)
        _check_indexed(dataset, sharded)
        return IndexedLoader(dataset, batching, bool(shuffle), seed, options)
    except ValueError as error:
        raise ZeroError(f"prepare_dataloader: {error}") from error


def _whole(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ZeroError(f"{name} is {value!r}, but it must be a whole number.")
    if least is not None and value < least:
        raise ZeroError(f"{name} is {value}, but it must be at least {least}.")
    return int(value)


def _batch_size(batch_size: object, global_batch_size: object, world_size: int) -> int:
    if global_batch_size is None:
        return _whole("batch_size", 1 if batch_size is None else batch_size, 1)
    if batch_size is not None:
        raise ZeroError("Give batch_size (for each rank) or global_batch_size (for all together), not both.")
    total = _whole("global_batch_size", global_batch_size, 1)
    each, over = divmod(total, world_size)
    if over:
        near = " or ".join(str(count * world_size) for count in (each, each + 1) if count)
        raise ZeroError(
            f"global_batch_size {total} does not divide among {world_size} data-parallel ranks, and unequal "
            f"batches would weight samples unequally in the mean gradient. Use {near}, or another world size."
        )
    return each


def _options(given: dict[str, Any]) -> dict[str, Any]:
    for key, value in given.items():
        if key in _REFUSED:
            if value is not None:
                raise ZeroError(f"prepare_dataloader takes no {key}: {_REFUSED[key]}.")
        elif key not in _PASSED_ON:
            own = ["batch_size", "global_batch_size", "shuffle", "seed", "sharded", "drop_last", "collate_fn"]
            raise ZeroError(f"prepare_dataloader has no option {key}.{suggestion(key, [*own, *_PASSED_ON])}")
    if not given.get("in_order", True):
        raise ZeroError("in_order=False hands out batches by chance, so the loader could not resume exactly.")
    return {key: value for key, value in given.items() if key in _PASSED_ON}


def _check_stream(world_size: int, shuffle: bool, sharded: bool | None) -> None:
    if shuffle:
        raise ZeroError("An iterable dataset has no indices to shuffle. Shuffle inside the dataset.")
    if sharded is None and world_size > 1:
        raise ZeroError(
            "An iterable dataset does not tell whether it splits itself among ranks, and a wrong guess would "
            "drop or repeat samples. Pass sharded=True if it yields only this rank's samples, or "
            "sharded=False if it yields the same ones on every rank and the loader is to deal them out."
        )


def _check_indexed(dataset: Any, sharded: bool | None) -> None:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise ZeroError(
            f"A {type(dataset).__name__} is no dataset: it needs __getitem__ and __len__, or to be a "
            "torch.utils.data.IterableDataset."
        )
    if sharded:
        raise ZeroError("sharded=True is for iterable datasets. Give every rank the whole of this one.")
