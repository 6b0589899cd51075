"""Reads and writes the folders of `torch.distributed.checkpoint`. Its own reader unpickles freely."""

from __future__ import annotations

import functools
import math
import pickle
import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from engines.convert.containers.dcp_folder import (
    FILES,
    LISTING,
    Chunked,
    DcpFolder,
    check_tiling,
    saved_offsets,
)
from engines.convert.containers.everyday import VALUE_CLASSES, read_with_values, with_values
from engines.convert.containers.files import parsing
from engines.convert.containers.lazy import Lazy, fresh, replaced
from engines.convert.containers.safetensors_file import read_safetensors
from engines.convert.containers.shards import pack, size_of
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
from engines.errors import printable, warn
from engines.format.regions import Box
from engines.state.tensors import box_view
from engines.storage.resolve import resolve
from engines.torch_private import dcp_flatten, dcp_place

_SHARD = r"shard-\d+-model-\d+-of-\d+\.safetensors"
"""What each rank writes with a `HuggingFaceStorageWriter`. Once joined they are a Hugging Face folder."""
_LIGHTNING = "meta.pt"


def detect(source: Source) -> bool:
    path = source.path
    if (path / LISTING).is_file() or any(path.glob("*.distcp")):
        return True
    return bool(_shards(path)) and not any(path.glob("model*.safetensors"))


def read(source: Source) -> Imported:
    tree, remarks = read_tree(source)
    if (source.path / _LIGHTNING).is_file():
        tree = read_with_values(source.path / _LIGHTNING, source.ignore_classes) | tree
    imported = from_saved_dict(tree if source.model else _with_model_apart(tree), source)
    if imported.state.get("optimizer", {}).pop("regrouped", False):
        remarks.append("Its optimizer is flattened, so parameters with equal settings form one group.")
    progress = tree.get("train_state")
    if imported.step is None and isinstance(progress, dict) and type(progress.get("step")) is int:
        imported.step = progress["step"]
    files = [file for file in source.path.iterdir() if file.is_file() and file.name != _LIGHTNING]
    if others := sorted(file.name for file in files if not re.fullmatch(f"{FILES}|{_SHARD}", file.name)):
        remarks.append(f"These files are not DCP's, and are left out: {printable(', '.join(others))}.")
    imported.remarks += remarks
    return imported


def read_tree(source: Source) -> tuple[dict[Any, Any], list[str]]:
    """The state as it was given to DCP, with `Lazy` tensors, and what there is to say about it."""
    if not (source.path / LISTING).exists() and (shards := _shards(source.path)):
        said = "These files record no whole shapes, so a last rank's file that is missing would go unnoticed."
        return _from_shards(shards), [said]
    folder = DcpFolder(resolve(source.path), records=(*VALUE_CLASSES, *source.ignore_classes))
    tree: dict[Any, Any] = {}
    for name, entry in folder.entries.items():
        folder.check_whole(name)
        *parents, last = folder.paths.get(name, (name,))
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        if isinstance(entry, Chunked):
            chunk = functools.partial(folder.chunk, name, entry)
            node[last] = _joined(entry.shape, entry.dtype, entry.chunks, chunk)
        else:
            node[last] = with_values(folder.value(entry), source.ignore_classes)
    repeated = printable(", ".join(folder.repeated))
    said = f"Several ranks saved their own {repeated}, and only the lowest rank's is imported."
    return _restored(tree), [said] if repeated else []


def _shards(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("shard-*") if re.fullmatch(_SHARD, file.name))


def _from_shards(files: list[Path]) -> dict[str, Lazy]:
    pieces: dict[str, dict[Box, Lazy]] = {}
    for file in files:
        with parsing(file, "one of DCP's safetensors files"), open(file, "rb") as opened:
            if opened.read(4) == b"PK\x03\x04":
                raise ConversionError(
                    f"DCP wrote values that are no tensors into {file}, and no record of where its "
                    "safetensors data starts. Save the tensors alone, or use a FileSystemWriter."
                )
            tensors, metadata = read_safetensors(file)
            offsets = saved_offsets(metadata)
            for name, tensor in tensors.items():
                pieces.setdefault(name, {})[Box(offsets[name], tensor.shape)] = tensor
    whole = {}
    for name, chunks in pieces.items():
        boxes = {box: chunk for box, chunk in chunks.items() if chunk.numel}
        ends = [[at + size for at, size in zip(*box, strict=True)] for box in boxes or chunks]
        shape = tuple(map(max, zip(*ends, strict=True)))
        check_tiling(name, shape, boxes, str(files[0].parent))
        whole[name] = _joined(shape, next(iter(chunks.values())).dtype, boxes, boxes.__getitem__)
    return whole


def _joined(
    shape: tuple[int, ...], dtype: torch.dtype, boxes: Mapping[Box, object], chunk: Callable[[Box], Lazy]
) -> Lazy:
    def read_whole() -> torch.Tensor:
        whole = fresh(math.prod(shape), dtype).view(shape)
        for box in boxes:
            if (part := box_view(whole, box)).is_contiguous():
                chunk(box).fill(0, part.view(-1))
            else:
                part.copy_(chunk(box).compute())
        return whole

    return Lazy(shape, dtype, read_whole)


def _with_model_apart(tree: dict[Any, Any]) -> dict[Any, Any]:
    """torchtitan has the model's keys at the top, beside its other objects."""
    model = {key: value for key, value in tree.items() if isinstance(value, Lazy)}
    if "model" in tree or not any("." in key for key in model) or not is_optimizer(tree.get("optimizer")):
        return tree
    return {"model": model} | {key: value for key, value in tree.items() if key not in model}


def _restored(node: Any) -> Any:
    """Undo flattening, which indexes lists by integers and turns all other keys into strings."""
    if type(node) is not dict:
        return node
    node = {key: _restored(value) for key, value in node.items()}
    if node and all(isinstance(key, int) for key in node):
        return [node.get(index) for index in range(max(node) + 1)]
    parts = {str(key).partition(".")[:2] for key in node}
    if ("param_groups", ".") in parts and parts <= {("param_groups", "."), ("state", ".")}:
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
    (export.out / LISTING).write_bytes(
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
        owned=lambda options: FILES,
    ),
)
