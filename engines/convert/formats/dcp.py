"""Reads and writes the folders of `torch.distributed.checkpoint`. Its own reader unpickles freely."""

from __future__ import annotations

import itertools
import math
import pickle
import re
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from engines.convert.containers.files import missing, named_by, parsing
from engines.convert.containers.lazy import Lazy, fresh, replaced
from engines.convert.containers.pickles import Record, Unpickler
from engines.convert.containers.shards import pack, size_of
from engines.convert.containers.torch_archive import read_archive
from engines.convert.containers.values import plain_data
from engines.convert.errors import ConversionError
from engines.convert.formats.interface import (
    Export,
    Exporter,
    Format,
    Imported,
    Importer,
    Source,
    is_optimizer,
)
from engines.convert.formats.saved_dicts import from_saved_dict
from engines.errors import CorruptCheckpoint, printable, warn
from engines.format.regions import Box
from engines.torch_private import dcp_flatten, dcp_place

_CLASSES = (
    *(
        f"torch.distributed.checkpoint.metadata.{name}"
        for name in (
            *("BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta"),
            *("TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING"),
        )
    ),
    *(
        "torch.distributed._shard.sharded_tensor.metadata." + n
        for n in ("TensorProperties", "MEM_FORMAT_ENCODING")
    ),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
)
# A file, and the offset and length of an archive in it.
_Place = tuple[Path, tuple[int, int]]


def detect(source: Source) -> bool:
    return (source.path / ".metadata").is_file() or any(source.path.glob("*.distcp"))


def read(source: Source) -> Imported:
    entries: dict[str, Record] = {}
    places: dict[str, dict[Box | None, _Place]] = {}
    paths: dict[str, tuple[Any, ...]] = {}
    for listing in _listings(source.path):
        with parsing(listing, "DCP's metadata"), open(listing, "rb") as file:
            metadata = Unpickler(file, listing, (*_CLASSES, *source.ignore_classes)).load().fields
            stored = _stored(listing, metadata["storage_data"])
            for name, entry in metadata["state_dict_metadata"].items():
                entries.setdefault(name, entry)
                for chunk in entry.fields.get("chunks", [None]):
                    box = chunk and Box(tuple(chunk.fields["offsets"]), tuple(chunk.fields["sizes"]))
                    if (place := stored.get((name, box and box.offsets))) and not (box and 0 in box.sizes):
                        places.setdefault(name, {})[box] = place
            paths |= metadata.get("planner_data") or {}
    tree: dict[Any, Any] = {}
    for name, entry in entries.items():
        value: Any
        if "chunks" in entry.fields:
            value = _tensor(name, entry.fields, places.get(name, {}), source.path)
        else:
            value = _read_value(places[name][None], source.ignore_classes)
        *parents, last = paths.get(name, (name,))
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = value
    imported = from_saved_dict(_restored(tree), source)
    if imported.state.get("optimizer", {}).pop("regrouped", False):
        imported.remarks.append(
            "Its optimizer is flattened, so parameters with equal settings form one group."
        )
    return imported


def _listings(folder: Path) -> list[Path]:
    if (folder / ".metadata").exists():
        return [folder / ".metadata"]
    # Without collectives each rank writes a listing of its own.
    ranks = {int(found[1]) for file in folder.iterdir() if (found := re.match(r"__(\d+)[._]", file.name))}
    if not any(folder.glob("__*.metadata")):
        raise missing(folder / ".metadata")
    return [folder / f"__{rank}.metadata" for rank in range(max(ranks) + 1)]


def _stored(listing: Path, storage_data: dict[Record, Record]) -> dict[tuple[str, Any], _Place]:
    stored, sizes = {}, dict[Path, int]()
    for index, info in storage_data.items():
        where, offset = info.fields, index.fields.get("offset")
        file = named_by(listing, where["relative_path"])
        if where.get("transform_descriptors"):
            raise ConversionError(
                f"{file} was written through {printable(where['transform_descriptors'])}, which cannot be "
                "imported. Load the checkpoint with DCP and save it again without extensions."
            )
        if file not in sizes:
            sizes[file] = file.stat().st_size
        if where["offset"] + where["length"] > sizes[file]:
            raise CorruptCheckpoint(f"{file} is cut short. Copy it again.", str(file))
        key = (index.fields["fqn"], None if offset is None else tuple(offset))
        stored[key] = (file, (where["offset"], where["length"]))
    return stored


def _read_value(place: _Place, records: Collection[str] = ()) -> Any:
    return read_archive(place[0], records, place[1])


def _tensor(name: str, entry: dict[str, Any], chunks: dict[Any, _Place], folder: Path) -> Lazy:
    properties = entry["properties"].state
    shape, dtype = (
        tuple(entry["size"]),
        properties["dtype"] if isinstance(properties, dict) else properties[0],
    )
    if not _tiles(shape, list(chunks)):
        raise CorruptCheckpoint(
            f"The pieces of {printable(name)} in {folder} do not make up the tensor. "
            "A rank's files may be missing.",
            str(folder),
        )

    def read_whole() -> torch.Tensor:
        whole = fresh(math.prod(shape), dtype).view(shape)
        for box, place in chunks.items():
            with parsing(place[0], "a DCP data file"):
                chunk = _read_value(place)
                if (chunk.shape, chunk.dtype) != (box.sizes, dtype):
                    raise ValueError(f"a piece of {name} is not as the metadata describes it")
                part = whole[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))]
                if part.is_contiguous():
                    chunk.fill(0, part.view(-1))
                else:
                    part.copy_(chunk.compute())
        return whole

    return Lazy(shape, dtype, read_whole)


def _tiles(shape: tuple[int, ...], boxes: list[Box]) -> bool:
    whole = Box((0,) * len(shape), shape)
    if sum(math.prod(box.sizes) for box in boxes) != math.prod(shape):
        return False
    boxes = sorted(boxes)
    for index, box in enumerate(boxes):
        if box.intersect(whole) != box:
            return False
        for other in itertools.islice(boxes, index + 1, None):
            if other.offsets[0] >= box.offsets[0] + box.sizes[0]:
                break
            if box.intersect(other):
                return False
    return True


def _restored(node: Any) -> Any:
    """Undo flattening, which indexes lists by integers and turns all other keys into strings."""
    if type(node) is not dict:
        return node
    node = {key: _restored(value) for key, value in node.items()}
    if node and all(isinstance(key, int) for key in node):
        return [node.get(index) for index in range(max(node) + 1)]
    if any(str(key).startswith("param_groups.") for key in node):
        return _unflattened_optimizer(node)
    if is_optimizer(node):
        names = {str(name): name for group in node["param_groups"] for name in group["params"]}
        node["state"] = {names.get(key, key): value for key, value in node.get("state", {}).items()}
    if isinstance(node.get("milestones"), dict) and "last_epoch" in node:
        node["milestones"] = {int(step): count for step, count in node["milestones"].items()}
    return node


def _unflattened_optimizer(flat: dict[str, Any]) -> dict[str, Any]:
    """`flatten_optimizer_state_dict` keeps each parameter's settings, and no groups."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        part, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        parts[part].setdefault(name, {})[field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in parts["param_groups"].items():
        values = replaced(settings, Lazy, lambda tensor: tensor.compute().tolist())
        groups.setdefault(repr(sorted(values.items())), {**settings, "params": []})["params"].append(name)
    return {"state": parts["state"], "param_groups": list(groups.values()), "regrouped": True}


def write(export: Export) -> None:
    # dcp.save wants every tensor in memory, so only its classes are used.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION

    state = plain_data(export.state)
    optimizer = state.get("optimizer")
    if is_optimizer(optimizer) and any(isinstance(name, int) for name in optimizer["state"]):
        message = "The optimizer's state has numbers for names, which DCP's get_state_dict does not match."
        warn(f"{message} Resume and save once to name it.")

    tensors: dict[torch.Tensor, Lazy] = {}

    def placeholder(tensor: Lazy) -> torch.Tensor:
        tensors[empty := torch.empty(0)] = tensor
        return empty

    try:
        flat, paths = dcp_flatten(replaced(state, Lazy, placeholder))
    except ValueError as error:
        raise ConversionError(f"DCP joins keys with dots, which makes two of them equal: {error}.") from None
    flat = replaced(flat, torch.Tensor, tensors.__getitem__)
    export.meter.expect(size_of(flat))
    entries: dict[str, Any] = {}
    places = {}
    for number, shard in enumerate(pack(flat, export.options.max_shard_size or 1 << 62)):
        file_name = f"__0_{number}.distcp"
        with open(export.out / file_name, "wb") as file:
            for name, value in shard.items():
                start, origin = file.tell(), None
                torch.save(replaced(value, Lazy, export.meter.read), file)
                entries[name] = dcp.BytesStorageMetadata()
                if isinstance(value, Lazy):
                    origin, size = torch.Size([0] * len(value.shape)), torch.Size(value.shape)
                    chunks = [dcp.ChunkStorageMetadata(origin, size)]
                    entries[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(value.dtype), size, chunks)
                places[dcp.MetadataIndex(name, origin)] = dcp_place(
                    file_name, offset=start, length=file.tell() - start
                )
    about = dcp.StorageMeta(save_id=str(uuid.uuid4()))
    (export.out / ".metadata").write_bytes(
        pickle.dumps(dcp.Metadata(entries, paths, places, about, CURRENT_DCP_VERSION))
    )


FORMAT = Format(
    importer=Importer(
        what="a DCP folder",
        detect=detect,
        read=read,
        options=("model", "optimizer"),
        order=30,
        exportable=True,
    ),
    exporter=Exporter(
        write=write,
        holds="whole state",
        options=("max_shard_size", "safetensors=False"),
        owned=lambda options: r"__\d+_\d+\.distcp|(__\d+)?\.metadata",
    ),
)
