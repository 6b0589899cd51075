"""Reads and writes the folders of `save_pretrained` in transformers, and reads what Trainer adds to them."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from engines.convert.containers.files import local_path, missing, read_json, write_json
from engines.convert.containers.lazy import leaves
from engines.convert.containers.safetensors_file import write_safetensors
from engines.convert.containers.shards import is_index, pack, read_weights, size_of, with_prefix
from engines.convert.containers.torch_archive import read_archive
from engines.convert.errors import ConversionError
from engines.convert.formats import huggingface_names as names
from engines.convert.formats.huggingface_original import original, warn_if_changed
from engines.convert.formats.interface import (
    Export,
    Exporter,
    ExportOptions,
    Format,
    GivenConfig,
    Imported,
    Importer,
    Source,
)
from engines.convert.formats.saved_dicts import from_grad_scaler
from engines.errors import ConfigError, printable, warn
from engines.state.tokenizers import is_tokenizer_file

_CONFIGS = {"hf_config": "config.json", "generation_config": "generation_config.json"}
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD_SIZE = 50 * 10**9


def detect(source: Source) -> bool:
    path = source.path
    # ColossalAI uses the same names for a model, but other ones for an optimizer.
    others = [file for file in path.glob("*optim*") if file.name != "optimizer.pt"]
    if source.names_parts or (others and not (path / "trainer_state.json").exists()):
        return False
    weights = r"(model|pytorch_model)(\.[^/]+)?(-\d+-of-\d+)?\.(safetensors|bin)(\.index.*\.json)?"
    return any(re.fullmatch(weights, file.name) for file in path.glob("*")) and (
        (path / "config.json").exists() or not (path / "optimizer.pt").exists()
    )


def read(source: Source, hf_class: str | None = None) -> Imported:
    """`hf_class` is the class to read the weights for, where that is not the one that the config names."""
    imported = Imported({}, notes=read_configs(source.path) | ({"hf_class": hf_class} if hf_class else {}))
    weights = read_weights(chosen := _weights_file(source), source.ignore_classes)
    imported.state["model"] = names.live_weights(weights, imported)
    read_trainer_files(source, imported)
    shards = read_json(chosen)["weight_map"].values() if is_index(chosen) else ()
    name_the_rest(source, imported, {chosen.name, *shards})
    return imported


def _weights_file(source: Source) -> Path:
    for name in _WEIGHTS:
        if (path := source.path / with_prefix(name, source.prefix)).exists():
            return path
    files = sorted(source.path.glob("*model*"))
    variants = [file for file in files if is_index(file) or not re.search(r"-\d{5}", file.name)]
    if source.prefix is None and len(variants) == 1:
        return variants[0]
    if variants:
        listed = ", ".join(file.name for file in variants)
        raise ConfigError(f"{source.path} has {listed}. Choose a variant of these with prefix= (--prefix).")
    raise missing(
        source.path / with_prefix(_WEIGHTS[1 if files[0].suffix == ".safetensors" else 3], source.prefix)
    )


def read_configs(folder: Path) -> dict[str, Any]:
    found = {key: read_json(folder / name) for key, name in _CONFIGS.items() if (folder / name).is_file()}
    return _by_library(found)


def _by_library(configs: dict[str, Any]) -> dict[str, Any]:
    """timm and others have a config.json of their own, which travels unchanged."""
    if "hf_config" not in configs:
        return {}
    return configs if "model_type" in configs["hf_config"] else {"other_config": configs["hf_config"]}


def vocabulary(config: Mapping[str, Any]) -> Any:
    return config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")


def name_the_rest(source: Source, imported: Imported, read: Collection[str]) -> None:
    """Remark on the folder's other files and folders, where the whole of the source was asked for."""
    known = {*read, *_CONFIGS.values(), "optimizer.pt", "scheduler.pt", "scaler.pt", "README.md"}
    rest = [
        path.name
        for path in sorted(source.path.iterdir())
        if not (path.name in known or path.name.startswith(".") or is_tokenizer_file(path.name))
    ]
    if rest and not source.weights_only:
        but = ", but for the step" if "trainer_state.json" in rest else ""
        imported.remarks.append(f"These are not imported{but}: {printable(', '.join(rest), 1000)}.")


def read_trainer_files(source: Source, imported: Imported) -> None:
    if (source.path / "trainer_state.json").exists():
        imported.step = read_json(source.path / "trainer_state.json").get("global_step")
    for key in ("optimizer", "scheduler", "scaler"):
        if not source.weights_only and (path := source.path / f"{key}.pt").exists():
            imported.state[key] = read_archive(path, source.ignore_classes)
    if scaler := imported.state.get("scaler"):
        imported.state["loss_scale"] = from_grad_scaler(scaler)


def read_config(config: GivenConfig) -> dict[str, Any]:
    """A folder also gives its generation config."""
    beside = {} if isinstance(config, Mapping) else read_configs(local_path(config, "config"))
    given = given_config(config, _CONFIGS["hf_config"], "model_type", "architecture")
    # What was noted of the saved model's class gives way to this config.
    return beside | _by_library({"hf_config": given}) | {"hf_class": None}


def given_config(config: GivenConfig, name: str, *telling_keys: str) -> dict[str, Any]:
    """From a dict, a file, or a folder with a file of that name."""
    if not isinstance(config, Mapping):
        path = local_path(config, "config")
        path = path / name if path.is_dir() else path
        if not path.is_file():
            raise ConfigError(f"config is {path}, which does not exist.")
        config = read_json(path)
    if config.keys().isdisjoint(telling_keys):
        raise ConfigError(f"config has no {telling_keys[0]}, so it is not the {name} of a model.")
    return dict(config)


def owned(options: ExportOptions) -> str:
    tag = re.escape(f".{options.prefix}") if options.prefix else ""
    return rf"model{tag}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{tag}\.json"


def write(export: Export) -> None:
    if "peft_config" in export.notes:
        raise ConversionError(
            "The checkpoint is of a PEFT model, whose keys transformers would not recognise. Export it to "
            "peft, or make a whole model of it with merge_lora=True (--merge-lora)."
        )
    model, keys = export.model(), export.options.keys
    if "hf_config" in export.notes:
        for alias in names.restored_ties(model, export.notes):
            del model[alias]
        if keys is None:
            warn_if_changed(model, export.notes)
    elif "other_config" in export.notes:
        write_json(export.out / _CONFIGS["hf_config"], export.notes["other_config"])
        keys = "live"  # Only transformers renames weights.
    elif keys != "original":
        warn(
            "The checkpoint has no Hugging Face config, so the export has no config.json, which "
            "from_pretrained needs. Give one with config= (--config)."
        )
    if keys == "original":
        model = original(model, export.notes)
    export.meter.expect(size_of(model))
    shards = pack(model, export.options.max_shard_size or _SHARD_SIZE)
    single = with_prefix(_WEIGHTS[0], export.options.prefix)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        count = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        name = f"{single.removesuffix('.safetensors')}{count}.safetensors"
        write_safetensors(export.out / name, shard, export.meter)
        places |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        totals = {
            "total_parameters": sum(tensor.numel for tensor in leaves(model)),
            "total_size": size_of(model),
        }
        index = with_prefix(_WEIGHTS[1], export.options.prefix)
        write_json(export.out / index, {"metadata": totals, "weight_map": places})
    write_configs(export.out, export.notes, model)


def write_configs(folder: Path, notes: dict[str, Any], model: dict[str, Any]) -> None:
    """`from_pretrained` casts to the config's dtype, so that is made the weights' own."""
    counts = collections.Counter[str]()
    for tensor in leaves(model):
        if tensor.is_plain_float:
            counts[str(tensor.dtype).removeprefix("torch.")] += tensor.numel
    for key, name in _CONFIGS.items():
        config = notes.get(key)
        if config is not None and key == "hf_config" and counts and "quantization_config" not in config:
            dtype = counts.most_common(1)[0][0]
            config = _with_dtype(config if "torch_dtype" in config else {**config, "dtype": dtype}, dtype)
        if config is not None:
            write_json(folder / name, config)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    nested = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


FORMAT = Format(
    importer=Importer(
        what="a Hugging Face folder", detect=detect, read=read, options=("prefix",), order=50, exportable=True
    ),
    exporter=Exporter(
        write=write,
        options=("prefix", "max_shard_size", "safetensors", "keys", "tokenizer", "merge_lora"),
        read_config=read_config,
        owned=owned,
    ),
)
