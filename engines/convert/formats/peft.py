"""Reads and writes PEFT's adapter folders, whose keys lack the adapter's name that a live model's have."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from engines.convert.containers.files import missing, read_json, write_json
from engines.convert.containers.lazy import Lazy
from engines.convert.containers.safetensors_file import write_safetensors
from engines.convert.containers.shards import read_weights, size_of
from engines.convert.errors import ConversionError
from engines.convert.formats.huggingface import given_config, name_the_rest, read_trainer_files, vocabulary
from engines.convert.formats.interface import (
    Export,
    Exporter,
    Format,
    GivenConfig,
    Imported,
    Importer,
    Source,
)
from engines.errors import printable, warn
from engines.state.hub import local_folder

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# How each method's containers are named. Other methods rewrite their tensors as they save.
_CONTAINERS = {"LORA": "lora_", "IA3": "ia3_", "LOHA": "hada_", "LOKR": "lokr_"}
_TOKENS = "trainable_tokens_delta"
_DORA = "lora_magnitude_vector"
_SAVES_OWN_BIASES, _MATCHES_WHOLE_NAMES = (0, 21), (0, 22)
_EMBEDDINGS = ("embed_tokens", "lm_head")


def detect(source: Source) -> bool:
    path = source.path
    if source.names_parts:
        return False
    return any((path / name).exists() for name in (CONFIG, *_WEIGHTS)) or (
        any(path.glob(f"*/{CONFIG}")) and not any(path.glob("checkpoint-*"))
    )


def read(source: Source) -> Imported:
    folders = {file.parent.name: file.parent for file in sorted(source.path.glob(f"*/{CONFIG}"))}
    # Trainer keeps its checkpoints beside the final adapter.
    folders = {name: folder for name, folder in folders.items() if not re.fullmatch(r"checkpoint-\d+", name)}
    if any((source.path / name).exists() for name in (CONFIG, *_WEIGHTS)):
        folders = {"default": source.path} | folders
    model, configs, of_base, remarks = {}, {}, [], []
    for adapter, folder in folders.items():
        config = configs[adapter] = read_json(folder / CONFIG)
        file = next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)
        if file is None:
            raise missing(folder / _WEIGHTS[0])
        weights = _without_repeats(read_weights(file, source.ignore_classes))
        if _may_have_lost_biases(weights, config):
            remarks.append(
                f'The adapter {printable(adapter)!r} has bias="lora_only" but no biases, which PEFT before '
                "0.21 failed to save. If the adapted layers have any, their training is lost."
            )
        config = {**config, "modules_to_save": _saved_modules(weights, adapter, config)}
        for key, tensor in weights.items():
            if not tensor.numel:
                raise ConversionError(
                    f"{printable(key)} in {file} is empty: the adapter was saved from ungathered ZeRO-3 "
                    "shards. Import the DeepSpeed checkpoint of that run."
                )
            model[live := _live_key(key, adapter, config)] = tensor
            if live == key:
                of_base.append(key)
    notes = {"peft_config": configs, "trained": of_base}
    imported = Imported({"model": model}, notes=notes, lacks=["the base model's weights"], remarks=remarks)
    read_trainer_files(source, imported)
    name_the_rest(source, imported, {CONFIG, *_WEIGHTS, *folders})
    return imported


def _may_have_lost_biases(weights: dict[str, Lazy], config: dict[str, Any]) -> bool:
    return (
        config.get("bias") == "lora_only"
        and _release(config.get("peft_version")) < _SAVES_OWN_BIASES
        and not any(key.endswith(".base_layer.bias") for key in weights)
    )


def _without_repeats(weights: dict[str, Lazy]) -> dict[str, Lazy]:
    """A resized embedding in `modules_to_save` is saved once more, with all that its wrapper holds."""
    wrappers = {key.partition(".original_module.")[0] for key in weights if ".original_module." in key}
    repeats = tuple(f"{wrapper}.modules_to_save." for wrapper in wrappers)
    return {key: tensor for key, tensor in weights.items() if not key.startswith(repeats)}


def _saved_modules(weights: dict[str, Lazy], adapter: str, config: dict[str, Any]) -> list[str]:
    """`ensure_weight_tying` also wraps the layers that are tied to the embedding, and lists them nowhere."""
    names = list(config.get("modules_to_save") or ())
    if config.get("ensure_weight_tying"):
        live = {key: _live_key(key, adapter, config) for key in weights}
        saved = [weights[key] for key in weights if ".modules_to_save." in live[key]]
        names += [
            key.removeprefix("base_model.").removesuffix(".weight")
            for key, tensor in weights.items()
            if live[key] == key
            and not re.search(r"\.(original_module|base_layer)\.", key)
            and any(
                tensor.shape == other.shape and tensor.compute().equal(other.compute()) for other in saved
            )
        ]
    return names


def _container(config: dict[str, Any]) -> str:
    if config.get("peft_type") not in _CONTAINERS:
        raise ConversionError(
            f"Adapters of type {printable(config.get('peft_type'))} are not converted, only "
            f"{', '.join(_CONTAINERS)}. Pass them through a live PeftModel, which PEFT can load and save."
        )
    return _CONTAINERS[config["peft_type"]]


def is_saved_module(module: str, config: Mapping[str, Any]) -> bool:
    """Whether `modules_to_save` picks this module. Before PEFT 0.22, "norm" also picks "input_layernorm".

    The installed PEFT decides, since it builds the live model. With none, the config's author does.
    """
    release = _release(_installed_version() or config.get("peft_version"))
    dot = "." if release >= _MATCHES_WHOLE_NAMES else ""
    return any(f".{module}".endswith(f"{dot}{name}") for name in config.get("modules_to_save") or ())


@functools.cache
def _installed_version() -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name="peft")), None)


def _release(version: object) -> tuple[int, ...]:
    """Configs from before PEFT 0.18 record no version, and that sorts first."""
    return tuple(int(number) for number in re.findall(r"\d{1,6}", str(version))[:2])


def _live_key(key: str, adapter: str, config: dict[str, Any]) -> str:
    parts, container = key.split("."), _container(config)
    for at in reversed(range(max(len(parts) - 2, 0), len(parts))):
        if parts[at] == _DORA:
            return ".".join([*parts[: at + 1], adapter, "weight"])
        if parts[at].startswith(container) or parts[at] == _TOKENS:
            return ".".join([*parts[: at + 1], adapter, *parts[at + 1 :]])
    if "original_module" in parts:
        return key
    for at in range(1, len(parts)):
        module = ".".join(parts[:at])
        if is_saved_module(module, config):
            return ".".join([module, "modules_to_save", adapter, *parts[at:]])
    return key


def file_keys(
    keys: Collection[str], adapter: str, config: dict[str, Any], trained: Iterable[Any]
) -> dict[str, str]:
    """The live keys that belong in an adapter's file, each with its name there."""
    container, trained, chosen = _container(config), set(trained), {}
    adapted = rf"\.({container}\w+|{_TOKENS}|modules_to_save)\.(?=[^.]+(\.|$))"
    for key in keys:
        if found := re.search(rf"\.modules_to_save\.{re.escape(adapter)}\.", key):
            chosen[key] = f"{key[: found.start()]}.{key[found.end() :]}"
        elif found := re.search(rf"\.({container}\w+|{_TOKENS})\.{re.escape(adapter)}(?=\.|$)", key):
            chosen[key] = key[: found.end(1)] + ("" if found[1] == _DORA else key[found.end() :])
        elif not re.search(adapted, key) and (key in trained or _travels_along(key, config)):
            chosen[key] = key
    return chosen


def _travels_along(key: str, config: dict[str, Any]) -> bool:
    """Whether PEFT saves this tensor of the base model with the adapter."""
    bias = config.get("bias", "none")
    if bias != "none" and key.endswith(".bias" if bias == "all" else ".base_layer.bias"):
        return ".original_module." not in key
    # An adapted embedding may have been resized.
    tokens = config.get("trainable_token_indices") is not None
    return not tokens and any(f".{name}.base_layer." in key for name in _EMBEDDINGS)


def resized_keys(model: Mapping[str, Any], notes: Mapping[str, Any]) -> list[str] | None:
    """The base model's embeddings, if its vocabulary has been resized. `None` if there is no telling."""
    size = vocabulary(notes.get("hf_config", {}))
    bases = {config.get("base_model_name_or_path") for config in notes["peft_config"].values()} - {None, ""}
    if size is None or not bases:
        return []
    files = [folder / "config.json" for base in bases if (folder := local_folder(base, "config.json"))]
    sizes = {vocabulary(read_json(file)) for file in files if file.is_file()}
    if not sizes:
        return None
    if sizes <= {size, None}:
        return []
    # A layer inside a numbered block is that large only by chance.
    return [
        key
        for key, value in model.items()
        if tuple(getattr(value, "shape", ()))[:1] == (size,)
        and not re.search(r"\.original_module\.|\.\d+\.(?!base_layer\.)\w+\.", key)
    ]


def _resized_or_warned(export: Export, model: Mapping[str, Any]) -> list[str]:
    resized = resized_keys({**model, **export.omitted}, export.notes)
    if resized is None:
        message = (
            "The base model's config.json is not on this machine, so its vocabulary is taken to be "
            "unchanged. If the embeddings were resized, export where the base model is."
        )
        warn(message)
    elif lost := [key for key in resized if key in export.omitted]:
        message = (
            f"The vocabulary was resized, and trainable_only did not save {printable(', '.join(lost))}. "
            "The adapter is right only on a base model whose new rows are the same as in training."
        )
        warn(message)
    return resized or []


def _trained(export: Export) -> list[Any]:
    """An optimizer that was given all of `model.parameters()` lists the frozen base model too."""
    saved, stepped = export.optimizer(), list[Any]()
    state, groups = (saved.get("state", {}), saved["param_groups"]) if saved else ({}, [])
    for group in groups:
        with_state = [name for name in group["params"] if state.get(name)]
        # Plain SGD leaves no trace of what it has stepped.
        stateless = not with_state and (not state or group.get("momentum") == 0)
        stepped += group["params"] if stateless else with_state
    untrained = set(export.notes.get("untrained", ()))
    return [*export.notes.get("trained", ()), *(name for name in stepped if name not in untrained)]


def _under_peft_model(key: str) -> str:
    """A model with adapters from transformers' `add_adapter` has no PeftModel around it."""
    return key if key.startswith("base_model.") else f"base_model.model.{key}"


def read_config(config: GivenConfig) -> dict[str, Any]:
    return {"peft_config": {"default": given_config(config, CONFIG, "peft_type")}}


def write(export: Export) -> None:
    model = export.model(whole=False)
    if "peft_config" not in export.notes:
        raise ConversionError(
            "The checkpoint has no PEFT config, so it is not known to hold an adapter. If it does, give its "
            f"{CONFIG} with config= (--config). A plain model exports to hf."
        )
    trained = [*model] if export.notes.get("only_trained") else _trained(export)
    trained += _resized_or_warned(export, model)
    files = {}
    for adapter, config in export.notes["peft_config"].items():
        keys = file_keys(model, adapter, config, trained)
        lost = [key for key, name in file_keys(export.omitted, adapter, config, ()).items() if key != name]
        if lost:
            message = f"An adapter is left out, since trainable_only did not save {printable(lost)}."
            warn(message)
            continue
        if all(key == name for key, name in keys.items()):
            raise ConversionError(f"The checkpoint has no weights of the adapter {printable(adapter)!r}.")
        if not re.fullmatch(r"[^/.\0]+", adapter):
            raise ConversionError(f"The adapter's name {printable(adapter)!r} cannot be a folder's.")
        files[adapter] = {_under_peft_model(name): model[key] for key, name in keys.items()}
    if not files:
        raise ConversionError("The checkpoint holds no whole adapter.")
    export.meter.expect(size_of(files))
    for adapter, tensors in files.items():
        folder = export.out if adapter == "default" else export.out / adapter
        folder.mkdir(exist_ok=True)
        write_safetensors(folder / _WEIGHTS[0], tensors, export.meter)
        write_json(folder / CONFIG, {**export.notes["peft_config"][adapter], "inference_mode": True})


FORMAT = Format(
    importer=Importer(what="a PEFT folder", detect=detect, read=read, order=40, exportable=True),
    # No `owned`: an adapter has no shards to go stale, and one of another name stays, as under PEFT.
    exporter=Exporter(
        write=write,
        holds="adapters",
        options=("safetensors", "sharded=False", "tokenizer"),
        read_config=read_config,
    ),
)
