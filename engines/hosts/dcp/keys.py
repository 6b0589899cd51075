"""DCP's view of a state: a flat set of dotted keys, so that `{"a": {"b": x}}` and `{"a.b": x}` are alike.

A *branch* is a mapping, or a list with a tensor or a branch in it. All else is a leaf, tuples included.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex

from engines.format.regions import Box
from engines.state.codecs import is_stateful
from engines.state.sharded import ELSEWHERE, PerRank, Piece, Sharded, is_dtensor
from engines.state.stored import Stored
from engines.torch_private import local_tensor


class Entry(NamedTuple):
    name: str
    path: tuple[str | int, ...]
    parent: Any
    key: Any
    value: Any


def is_branch(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, torch.Tensor | Stored) or is_branch(item) for item in value)
    return not isinstance(value, torch.Tensor) and isinstance(value, Mapping)


def children(branch: Any, above: Entry | None = None) -> Iterator[Entry]:
    prefix, path = (f"{above.name}.", above.path) if above else ("", ())
    listed = isinstance(branch, list)
    for key, value in enumerate(branch) if listed else branch.items():
        yield Entry(f"{prefix}{key!s}", (*path, key if listed else str(key)), branch, key, value)


def saved_entries(saved: Any, above: Entry | None = None) -> Iterator[Entry]:
    """The branches and the leaves of a checkpoint's tree, as far as it has values for them."""
    for entry in children(saved, above):
        if isinstance(entry.value, PerRank):
            entry = entry._replace(value=entry.value.value)
        if entry.value is ELSEWHERE or (isinstance(entry.value, Stored) and entry.value.omitted):
            continue
        yield entry
        if is_branch(entry.value):
            yield from saved_entries(entry.value, entry)


def state_dicts(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value.state_dict() if gives_state_dict(value) else value for key, value in state.items()}


def gives_state_dict(value: object) -> bool:
    """Our own objects, such as a ZeRO model, say where their pieces are, and need not gather them."""
    return (
        type(value) is not torch.Tensor
        and is_stateful(value)
        and not hasattr(type(value), "checkpoint_state")
    )


def own_chunks(name: str, tensor: Any) -> Sharded | None:
    """The pieces of a tensor subclass that describes itself to DCP, by itself or inside a DTensor."""
    if not hasattr(local_tensor(tensor) if is_dtensor(tensor) else tensor, "__create_chunk_list__"):
        return None
    pieces = [
        Piece(
            tensor.__get_tensor_shard__(MetadataIndex(name, chunk.offsets, index)).detach(),
            Box(tuple(chunk.offsets), tuple(chunk.sizes)),
        )
        for index, chunk in enumerate(tensor.__create_chunk_list__())
    ]
    return Sharded(tuple(tensor.size()), tensor.dtype, pieces)
