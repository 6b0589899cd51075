"""Merges a PEFT model's adapters into its base, a layer at a time.

PEFT does the arithmetic, on a model without memory whose layers are filled one by one. So each method, rank
pattern and kind of layer means what it meant in training.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from engines.convert.containers.batches import Batches
from engines.convert.containers.lazy import Lazy
from engines.convert.errors import ConversionError
from engines.convert.formats import huggingface_models as models
from engines.convert.formats.interface import ExportOptions
from engines.convert.merging_base import BaseFolder
from engines.errors import printable, warn
from engines.state.stored import Stored
from engines.state.tokenizers import Files

_OUTER = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")
_COPY = re.compile(r"\.modules_to_save\.([^.]+)(?=\.)")
_OTHER_CLASS = (
    "If training loaded the base as another class, such as a classifier, or resized its vocabulary, give "
    "that model's config.json with config= (--config)."
)
# These change a base model, or import a module by name, while the adapter is being made.
_UNWANTED = (
    "loftq_config",
    "eva_config",
    "corda_config",
    "lora_ga_config",
    "megatron_config",
    "auto_mapping",
)


class Merged(NamedTuple):
    model: dict[str, Any]
    notes: dict[str, Any]
    tokenizer: Files
    """The base model's, if its folder was read and its vocabulary is unchanged."""


def merge(
    model: dict[str, Any], notes: dict[str, Any], omitted: Mapping[str, Stored], options: ExportOptions
) -> Merged:
    adapters = _adapters(notes)
    if not (models.installed() and importlib.util.find_spec("peft")):
        raise ConversionError("Merging takes PEFT and transformers. Install zero-ckpt[lora].")
    base = BaseFolder(
        options.base, notes, {_plain(key.removeprefix(_OUTER)): s for key, s in omitted.items()}
    )
    notes = notes if "hf_config" in notes else base.imported.notes | notes
    if (skeleton := models.own_skeleton(notes)) is None:
        raise ConversionError(
            "Adapters are merged only into the models that the installed transformers has. Export to peft, "
            "and call PeftModel.merge_and_unload()."
        )
    saved = {key.removeprefix(_OUTER): value for key, value in model.items()}
    ties = dict(skeleton.all_tied_weights_keys)
    weights = _base_weights(saved, skeleton.state_dict(), list(adapters), base)
    whole, batches = dict(weights), Batches()
    pending = [name for name in adapters if name not in notes.get("peft_merged", ())]
    layers = _adapted_layers(skeleton, {name: adapters[name] for name in pending})
    saved = _with_tied_adapters(saved, skeleton)
    for name, layer in layers.items():
        weights |= base.rewritten(name, layer, {adapter: adapters[adapter] for adapter in pending})
        keys = [f"{name}.{key}" for key in layer.state_dict()]
        inputs = {key: _input(key, saved, weights) for key in keys}
        outputs = {_plain(key): key for key in keys if _plain(key) in weights}
        expected = {
            plain: torch.empty(
                weights[plain].shape, dtype=options.dtype or weights[plain].dtype, device="meta"
            )
            for plain in outputs
        }
        whole |= batches.add(
            expected, functools.partial(_merged_layer, name, layer, inputs, outputs, pending)
        )
    _check_all_used(saved, weights, layers, pending)
    base.check_used()
    config = {key: value for key, value in notes["hf_config"].items() if key != "quantization_config"}
    # In T5 and its kin the setting also scales the output. transformers leaves weights that differ untied.
    if not skeleton.config.is_encoder_decoder and any(
        whole[alias] is not whole[owner] for alias, owner in ties.items() if {alias, owner} <= whole.keys()
    ):
        config = _untied(config)
    plain_notes = {key: value for key, value in notes.items() if not key.startswith("peft_")}
    return Merged(whole, plain_notes | {"hf_config": config}, base.tokenizer(config))


def _adapters(notes: Mapping[str, Any]) -> dict[str, Any]:
    """The configs of those that were active."""
    if not (configs := notes.get("peft_config")):
        raise ConversionError(
            "merge_lora (--merge-lora) is for a PEFT model, and this checkpoint is of none."
        )
    active = notes.get("peft_active") or (["default"] if "default" in configs else list(configs))
    if "peft_active" not in notes and len(active) > 1:
        raise ConversionError(
            f"The checkpoint does not say which of the adapters {printable(active)} was active. Export it to "
            "peft, and merge the folder of the one that you want."
        )
    if idle := [name for name in configs if name not in active]:
        warn(f"The adapters {printable(idle)} were not active, and are left out of the merged model.")
    return {name: configs[name] for name in active}


def _plain(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _base_weights(
    saved: Mapping[str, Any],
    live: Mapping[str, torch.Tensor],
    active: list[str],
    base: BaseFolder,
) -> dict[str, Lazy]:
    """The plain model's weights before the merge. A module in `modules_to_save` has its trained copy's."""
    own = {_plain(key): value for key, value in saved.items()}
    for key, value in saved.items():
        if (copied := _COPY.search(key)) and copied[1] in active:
            own[_plain(_COPY.sub("", key))] = value
    # bitsandbytes keeps scales under a quantized weight's key, and may pack its bits into floats.
    weights, quantized = {}, {key.rpartition(".")[0] for key in own}
    for key, like in live.items():
        found = None if key in quantized else own.get(key)
        if isinstance(found, Lazy) and (found.is_plain_float or not like.is_floating_point()):
            if found.shape != like.shape:
                raise ConversionError(
                    f"{printable(key)} has the shape {found.shape}, and the model's config calls for "
                    f"{tuple(like.shape)}. {_OTHER_CLASS}"
                )
            weights[key] = found
        else:
            weights[key] = base.weight(key, tuple(like.shape))
    return weights


def _adapted_layers(skeleton: nn.Module, adapters: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Adds the adapters to `skeleton`, and gives the outermost of its layers that hold any."""
    import peft
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, fields in adapters.items():
        fields = {key: value for key, value in fields.items() if key not in _UNWANTED}
        if "init_lora_weights" in fields:
            fields["init_lora_weights"] = True
        try:
            # Its warnings are advice on training. Not on the meta device: some methods compute buffers.
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                config = peft.PeftConfig.from_peft_type(**fields)
                peft.inject_adapter_in_model(config, skeleton, name, low_cpu_mem_usage=True)
        except Exception as error:
            raise ConversionError(f"PEFT cannot merge the adapter {printable(name)!r}: {error!r}") from error
    layers: dict[str, Any] = {}
    for name, module in skeleton.named_modules(remove_duplicate=False):
        if isinstance(module, BaseTunerLayer) and not name.startswith(f"{next(reversed(layers), '')}."):
            layers[name] = module
    return layers


def _with_tied_adapters(saved: Mapping[str, Any], adapted: nn.Module) -> dict[str, Any]:
    """PEFT's files hold an adapter's tensor once, where tied layers share it."""
    live = adapted.state_dict(keep_vars=True)
    found = {id(tensor): saved[key] for key, tensor in live.items() if key in saved}
    return {key: found[id(tensor)] for key, tensor in live.items() if id(tensor) in found} | dict(saved)


def _input(key: str, saved: Mapping[str, Any], weights: Mapping[str, Lazy]) -> Lazy:
    found = weights.get(_plain(key)) or saved.get(key)
    if not isinstance(found, Lazy):
        raise ConversionError(
            f"The checkpoint lacks {printable(key)}, which its adapter's config calls for. {_OTHER_CLASS}"
        )
    return found


def _merged_layer(
    name: str, empty: nn.Module, inputs: Mapping[str, Lazy], outputs: Mapping[str, str], adapters: list[str]
) -> dict[str, torch.Tensor]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    layer, inner = copy.deepcopy(empty), len(name) + 1
    # In fp32 at least, so that the sum is rounded only once.
    values = {key[inner:]: _widened(tensor.compute) for key, tensor in inputs.items()}
    try:
        with torch.no_grad():
            layer.load_state_dict(values, assign=True)
            _check_filled(layer)
            for part in list(layer.modules()):
                if isinstance(part, BaseTunerLayer):
                    held = {word for key in part.state_dict() for word in key.split(".")}
                    part.merge(adapter_names=[adapter for adapter in adapters if adapter in held])
    except Exception as error:
        raise ConversionError(f"PEFT cannot merge the adapter of {printable(name)}: {error!r}") from error
    merged = layer.state_dict()
    return {plain: merged[key[inner:]] for plain, key in outputs.items()}


def _check_filled(layer: Any) -> None:
    """Indexing with a meta tensor does nothing, and raises no error."""
    of_base = set(layer.get_base_layer().buffers())
    for key, buffer in layer.named_buffers():
        # Trainable tokens keep the original rows, only to undo a merge.
        if buffer.is_meta and buffer not in of_base and "trainable_tokens_original" not in key:
            raise ValueError(f"its buffer {key} is in no checkpoint")


def _widened(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
    value = compute()
    # A copy, since PEFT works in place and a source may hand out its own tensor.
    wide = torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else value.dtype
    return value.to(wide, copy=True)


def _check_all_used(
    saved: Mapping[str, Any], weights: Mapping[str, Lazy], layers: Mapping[str, nn.Module], active: list[str]
) -> None:
    merged = {f"{name}.{key}" for name, layer in layers.items() for key in layer.state_dict()}
    for key in saved:
        if (
            key not in merged
            and _plain(_COPY.sub("", key)) not in weights
            and set(active) & set(key.split("."))
        ):
            raise ConversionError(
                f"{printable(key)} has no place in the base model, so a merge would lose it. {_OTHER_CLASS}"
            )


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    """`from_pretrained` must not tie again what the merge has made different."""
    nested = {key: _untied(value) for key, value in config.items() if key == "text_config" and value}
    return config | nested | {"tie_word_embeddings": False}
