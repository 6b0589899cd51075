"""Reads and writes the checkpoints of ColossalAI's Booster, whose optimizer state has numbers for names."""

from __future__ import annotations

import io
import json
import pickle
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from engines.convert.containers.files import named_by, parsing, read_json, write_json
from engines.convert.containers.lazy import Lazy, Meter, held, leaves, raw_bytes
from engines.convert.containers.pickles import Unpickler
from engines.convert.containers.safetensors_file import read_safetensors, write_safetensors
from engines.convert.containers.shards import is_index, pack, read_indexed, read_weights, size_of, with_prefix
from engines.convert.containers.torch_archive import read_archive, write_archive
from engines.convert.containers.values import plain_data
from engines.convert.errors import ConversionError
from engines.convert.formats.huggingface import read_config, read_configs, write_configs
from engines.convert.formats.interface import (
    Export,
    Exporter,
    ExportOptions,
    Format,
    Imported,
    Importer,
    Source,
    is_optimizer,
    is_state_dict,
)
from engines.convert.formats.saved_dicts import renamed_optimizer
from engines.errors import CheckpointNotFound, ConfigError, CorruptCheckpoint, printable, warn
from engines.state.tokenizers import is_tokenizer_file

_MIB = 1 << 20
_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".safetensors", "")
_SHARD = r".*-\d{5}(-of-\d{5})?\.\w+"
_GROUPS = "pytorch_optim_group.bin"
# Shards and groups go with their index, and configs with their model.
_BELONGING = re.compile(r"-\d{5}|^pytorch_optim_group|^(generation_)?config\.json$")


def detect(source: Source) -> bool:
    """Its files may have any names, so this takes what no other format has, but for a Trainer's output."""
    return source.names_parts or (
        not any(source.path.glob("checkpoint-*/"))
        and any(
            is_index(file) or file.suffix in _SUFFIXES[:-1] or file.name in ("model", "optimizer")
            for file in _files(source.path)
        )
    )


def _files(path: Path) -> list[Path]:
    found = [path] if path.is_file() else [*sorted(path.glob("*")), *sorted(path.glob("[!.]*/*"))]
    return [file for file in found if file.is_file() and not file.name.startswith(".")]


def read(source: Source) -> Imported:
    model_path = find_part(source, "model")
    if model_path is None:
        raise CheckpointNotFound(
            f"{source.path} holds no model. Name its file or folder with model= (--model)."
        )
    model = read_weights(model_path, source.ignore_classes)
    if not is_state_dict(model):
        raise ConversionError(
            f"{model_path} is not a model's state dict. Give that file alone as the source."
        )
    imported = Imported({"model": model}, notes=read_configs(model_path.parent))
    if source.weights_only:
        return imported
    if (optimizer_path := find_part(source, "optimizer")) is not None:
        imported.state["optimizer"] = _read_optimizer(optimizer_path, source.ignore_classes)
        if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in leaves(model)):
            imported.lacks.append("fp32 master weights")
    schedulers = [
        file for file in _files(source.path) if "scheduler" in file.name and file.parent == source.path
    ]
    if len(schedulers) == 1:
        imported.state["scheduler"] = read_archive(schedulers[0], source.ignore_classes)
    used = {model_path, optimizer_path, *(schedulers if len(schedulers) == 1 else ())}
    if rest := [
        str(file.relative_to(source.path))
        for file in _files(source.path)
        if not (file in used or _BELONGING.search(file.name) or is_tokenizer_file(file.name))
    ]:
        imported.remarks.append(f"These files are left out: {printable(', '.join(rest), 1000)}.")
    return imported


def find_part(source: Source, role: str) -> Path | None:
    """The index or the one file of the model or the optimizer."""
    chosen = getattr(source, role)
    root = source.path
    if chosen is not None:
        root = source.path / chosen if (source.path / chosen).exists() else Path(chosen)
        if not root.exists():
            raise CheckpointNotFound(f"{role} is {chosen!r}, but {source.path / chosen} does not exist.")
        if root.is_file():
            return root
    files = [file for file in _files(root) if _role(file, root) == role]
    indexes = [file for file in files if is_index(file)]
    if source.prefix is not None:
        indexes = [file for file in indexes if file.name.endswith(f".index.{source.prefix}.json")]
    shards = [file for file in files if re.fullmatch(_SHARD, file.name)]
    whole = [file for file in files if file not in shards and not is_index(file)]
    if source.prefix is not None:
        whole = [file for file in whole if source.prefix in file.name.split(".")]
    found = indexes + whole
    if len(found) > 1:
        # What is named for its role wins over whatever else lies about.
        found = [file for file in found if role[:5] in file.relative_to(root).as_posix()] or found
    if len(found) > 1:
        raise ConversionError(
            f"{root} has several files that could be the {role}: "
            f"{printable(', '.join(str(file.relative_to(root)) for file in found))}. "
            f"Name one with {role}= (--{role}), or give their prefix with prefix= (--prefix)."
        )
    if not found and source.prefix is not None and files:
        raise ConfigError(f"{root} has no {role} with the prefix {source.prefix!r}. Name it with {role}=.")
    if not found and shards:
        raise CorruptCheckpoint(
            f"{shards[0]} is a shard, but the *.index.json that lists the shards is missing.",
            str(shards[0].parent),
        )
    if not found and chosen is not None:
        raise CheckpointNotFound(f"{root} holds no {role}.")
    return found[0] if found else None


def _role(file: Path, root: Path) -> str | None:
    name = file.relative_to(root).as_posix().lower()
    if not (is_index(file) or file.suffix in _SUFFIXES) or re.search(r"optim_group|scheduler", file.name):
        return None
    if is_index(file):
        return "optimizer" if "param_groups" in read_json(file).get("metadata", {}) else "model"
    if "optim" in name or re.match(r"opt\b", name):
        return "optimizer"
    return "model" if file.suffix or "model" in name else None


def _read_optimizer(path: Path, records: Collection[str]) -> dict[str, Any]:
    def read_file(file: Path) -> Any:
        return _unflatten(file) if file.suffix == ".safetensors" else read_archive(file, records)

    def read_shard(file: Path) -> dict[str, Any]:
        saved = read_file(file)
        return {str(key): value for key, value in saved.get("state", saved).items()}

    if not is_index(path):
        optimizer = read_file(path)
        if not is_optimizer(optimizer):
            raise ConversionError(f"{path} is not a whole optimizer's state: it has no param_groups.")
        return dict(optimizer)
    with parsing(path, "an optimizer's index"):
        groups = read_archive(named_by(path, read_json(path)["metadata"]["param_groups"]), records)
        state = {int(key): value for key, value in read_indexed(path, read_shard).items()}
    return {"state": state, "param_groups": groups}


def _unflatten(path: Path) -> dict[str, Any]:
    tensors, metadata = read_safetensors(path)
    with parsing(path, "an optimizer in safetensors"):
        pickled = json.loads(metadata.get("non_tensor_keys", "[]"))
        optimizer: dict[str, Any] = {"state": {}}
        for key, tensor in tensors.items():
            value = (
                Unpickler(io.BytesIO(raw_bytes(tensor.compute())), path).load() if key in pickled else tensor
            )
            if key == "param_groups":
                optimizer[key] = value
            else:
                _, number, name = key.split(".", 2)
                optimizer["state"].setdefault(int(number), {})[name] = value
        return optimizer


def owned(options: ExportOptions) -> str:
    # Both kinds of file go stale, since ColossalAI refuses a folder with two indexes.
    tag = re.escape(f".{options.prefix}") if options.prefix else ""
    stems = "(model/(pytorch_model|model)|optimizer/(pytorch_optim|optimizer))"
    shards = (
        rf"{stems}({tag}-\d{{5}}\.(bin|safetensors)|\.(bin|safetensors)\.index{tag}\.json)"
        rf"|optimizer/pytorch_optim_group{tag}\.bin"
    )
    # An earlier export's optimizer must not stay beside a new model.
    return shards if options.sharded else rf"{shards}|optimizer{tag}\.(bin|safetensors)"


def write(export: Export) -> None:
    model, optimizer = export.model(), export.optimizer()
    if optimizer is not None:
        optimizer = _numbered(plain_data(optimizer))
    elif found := [key for key, value in export.state.items() if is_optimizer(value)]:
        message = (
            f"The export has no optimizer: there are several, {printable(found)}, and none is 'optimizer'."
        )
        warn(message)
    export.meter.expect(size_of([model, optimizer]))
    write_model = write_safetensors if export.options.safetensors else write_archive
    if export.options.sharded:
        stem = "model.safetensors" if export.options.safetensors else "pytorch_model.bin"
        _write_shards(export, "model", stem, model, write_model, size_of)
        write_configs(export.out / "model", export.notes, model)
    else:
        write_model(export.out / _whole_name("model", export), model, export.meter)
    if optimizer is not None:
        _write_optimizer(export, optimizer)


def _whole_name(role: str, export: Export) -> str:
    return with_prefix(
        f"{role}.{'safetensors' if export.options.safetensors else 'bin'}", export.options.prefix
    )


def _numbered(optimizer: dict[str, Any]) -> dict[str, Any]:
    names = [name for group in optimizer["param_groups"] for name in group["params"]]
    numbered = renamed_optimizer(optimizer, {name: number for number, name in enumerate(names)}.__getitem__)
    return {"state": dict(sorted(numbered["state"].items())), "param_groups": numbered["param_groups"]}


def _write_optimizer(export: Export, optimizer: dict[str, Any]) -> None:
    if not export.options.sharded:
        write_whole = _write_flattened if export.options.safetensors else write_archive
        write_whole(export.out / _whole_name("optimizer", export), optimizer, export.meter)
        return

    def write_shard(path: Path, state: dict[Any, Any], meter: Meter) -> None:
        if export.options.safetensors:
            _write_flattened(path, {"state": state}, meter)
        else:
            write_archive(path, state, meter)

    def size(state: dict[str, Any]) -> int:
        return size_of([value for name, value in state.items() if name != "step"])

    stem = "optimizer.safetensors" if export.options.safetensors else "pytorch_optim.bin"
    groups = with_prefix(_GROUPS, export.options.prefix)
    _write_shards(export, "optimizer", stem, optimizer["state"], write_shard, size, param_groups=groups)
    write_archive(export.out / "optimizer" / groups, optimizer["param_groups"], export.meter)


def _write_shards(
    export: Export,
    role: str,
    stem: str,
    entries: dict[Any, Any],
    write_shard: Callable[[Path, Any, Meter], None],
    size: Callable[[Any], int],
    **metadata: Any,
) -> None:
    folder = export.out / role
    folder.mkdir()
    base, _, extension = with_prefix(stem, export.options.prefix).rpartition(".")
    places: dict[str, str] = {}
    for number, shard in enumerate(pack(entries, export.options.max_shard_size or 1024 * _MIB, size), 1):
        name = f"{base}-{number:05d}.{extension}"
        write_shard(folder / name, shard, export.meter)
        places |= {str(key): name for key in shard}
    metadata["total_size"] = sum(map(size, entries.values())) / _MIB
    index = with_prefix(f"{stem}.index.json", export.options.prefix)
    write_json(folder / index, {"metadata": metadata, "weight_map": places})


def _write_flattened(path: Path, optimizer: dict[str, Any], meter: Meter) -> None:
    flat = {
        f"state.{number}.{name}": value
        for number, state in optimizer["state"].items()
        for name, value in state.items()
        if value is not None
    }
    if "param_groups" in optimizer:
        flat["param_groups"] = optimizer["param_groups"]
    pickled = [key for key, value in flat.items() if not isinstance(value, Lazy)]
    for key in pickled:
        if any(leaves(flat[key])):
            raise ConversionError(f"The optimizer's {key} has tensors inside it. Export without safetensors.")
        flat[key] = held(torch.frombuffer(bytearray(pickle.dumps(flat[key], 4)), dtype=torch.uint8))
    write_safetensors(path, flat, meter, **({"non_tensor_keys": json.dumps(pickled)} if pickled else {}))


FORMAT = Format(
    importer=Importer(
        what="a ColossalAI checkpoint",
        detect=detect,
        read=read,
        options=("model", "optimizer", "prefix"),
        order=60,
    ),
    exporter=Exporter(
        write=write,
        holds="weights and optimizer",
        options=("prefix", "max_shard_size", "safetensors", "safetensors=False", "sharded=False"),
        read_config=read_config,
        owned=owned,
    ),
)
