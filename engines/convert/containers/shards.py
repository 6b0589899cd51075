"""Shards listed in a JSON index, as Hugging Face and ColossalAI both write them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from engines.convert.containers.files import named_by, parsing, read_json
from engines.convert.containers.lazy import leaves
from engines.convert.containers.safetensors_file import read_safetensors
from engines.convert.containers.torch_archive import read_archive
from engines.errors import CorruptCheckpoint, printable


def is_index(path: Path) -> bool:
    return path.suffix == ".json" and ".index." in path.name


def with_prefix(name: str, prefix: str | None) -> str:
    """Both libraries put it before the last extension. Hugging Face calls it the variant."""
    stem, _, extension = name.rpartition(".")
    return f"{stem}.{prefix}.{extension}" if prefix else name


def read_weights(path: Path, records: Collection[str]) -> Any:
    """What an index, a safetensors file or a torch archive holds."""
    if is_index(path):
        return read_indexed(path, lambda shard: read_weights(shard, records))
    return read_safetensors(path)[0] if path.suffix == ".safetensors" else read_archive(path, records)


def read_indexed(index: Path, read: Callable[[Path], Mapping[str, Any]]) -> dict[str, Any]:
    """The entries of all shards, in the index's order."""
    with parsing(index, "an index of shards"):
        places = read_json(index)["weight_map"]
        shards = {name: read(named_by(index, name)) for name in dict.fromkeys(places.values())}
        for key, name in places.items():
            if key not in shards[name]:
                raise CorruptCheckpoint(
                    f"{index} puts {printable(key)} in {printable(name)}, which lacks it. "
                    "The files may come from different saves.",
                    str(index.parent / name),
                )
        return {key: shards[name][key] for key, name in places.items()}


def size_of(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in leaves(tree))


def pack(
    entries: Mapping[Any, Any], limit: int, size: Callable[[Any], int] = size_of
) -> list[dict[Any, Any]]:
    """Fill shards in order. An entry over the limit gets one to itself."""
    shards: list[dict[Any, Any]] = [{}]
    used = 0
    for key, value in entries.items():
        if used and used + size(value) > limit:
            shards.append({})
            used = 0
        shards[-1][key] = value
        used += size(value)
    return shards
