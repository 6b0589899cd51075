"""The base model's folder, for a merge of a checkpoint that lacks some of its weights."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from engines.convert.containers.files import parsing
from engines.convert.containers.lazy import Lazy
from engines.convert.errors import ConversionError
from engines.convert.formats import huggingface
from engines.convert.formats.interface import Imported, Source
from engines.errors import ConfigError, printable, warn
from engines.state.fingerprints import MODULUS, additive_fingerprints
from engines.state.hub import local_folder
from engines.state.sharded import Piece
from engines.state.stored import Stored
from engines.state.tokenizers import Files, files_in

# The values of `init_lora_weights` that rewrite the base's weights begin with these.
_REWRITING = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")
_LIVE_MERGE = "Export it to peft, and call merge_and_unload() on a model that is built as in training."


class BaseFolder:
    """It is read only if a weight is asked for."""

    def __init__(self, given: str | None, notes: Mapping[str, Any], omitted: Mapping[str, Stored]) -> None:
        self._adapters = notes["peft_config"].values()
        named = [config.get("base_model_name_or_path") for config in self._adapters]
        self._given, self._name = given, given or next(filter(None, named), "")
        self._class = notes.get("hf_class") or _architecture(notes)
        self._omitted = omitted
        self._folder: Path | None = None
        self._taken: dict[str, Lazy] = {}
        self._shared: dict[Lazy, Lazy] = {}

    @functools.cached_property
    def imported(self) -> Imported:
        if any(config.get("layer_replication") for config in self._adapters):
            raise ConversionError(
                f"The checkpoint lacks its base model, whose layers layer_replication changed. {_LIVE_MERGE}"
            )
        self._folder = local_folder(self._name, "config.json") if self._name else None
        if self._folder is None or not huggingface.detect(Source(path=self._folder)):
            raise ConfigError(
                f"The checkpoint lacks its base model, and {printable(self._name)!r} is no folder of weights "
                "here, nor in this machine's Hugging Face cache. Give the folder with base= (--base)."
            )
        return self._read(None)

    @functools.cached_property
    def _as_trained(self) -> Imported:
        """A classifier, say, takes other weights from the folder than the class that its config names."""
        is_other = self._class not in (None, _architecture(self.imported.notes))
        return self._read(self._class) if is_other else self.imported

    def _read(self, hf_class: str | None) -> Imported:
        assert self._folder is not None
        with parsing(self._folder, "a Hugging Face folder"):
            return huggingface.read(Source(path=self._folder, weights_only=True), hf_class)

    def weight(self, key: str, shape: tuple[int, ...]) -> Lazy:
        found = self.imported.state["model"].get(key) or self._as_trained.state["model"].get(key)
        if not isinstance(found, Lazy) or found.shape != shape:
            raise ConversionError(
                f"Neither the checkpoint nor the base model in {self._folder} has {printable(key)} of shape "
                f"{shape}, unquantized. Give the model that training started from with base= (--base)."
            )
        self._taken[key] = found
        # One object for weights that the folder ties. Its config may claim more, as Flan-T5's does.
        verified = Lazy(shape, found.dtype, functools.partial(self._verified, key))
        return self._shared.setdefault(found, verified)

    def rewritten(self, name: str, layer: Any, adapters: Mapping[str, Any]) -> dict[str, Lazy]:
        """The layer's weight, if it is from this folder and making an adapter has changed it."""
        key = f"{name}.weight"
        methods = {
            adapter: method
            for adapter, config in adapters.items()
            if (method := str(config.get("init_lora_weights")).lower()).startswith(_REWRITING)
            and adapter in getattr(layer, "lora_A", ())
        }
        if not methods or (found := self._taken.get(key)) is None:
            return {}

        def compute() -> torch.Tensor:
            value = found.compute()
            if self._matches(key, value):  # The folder was saved after the change.
                return value
            changed = copy.deepcopy(layer).to_empty(device="cpu")
            changed.get_base_layer().weight.data = value.clone()
            for adapter, method in methods.items():
                if method == "pissa":
                    changed.pissa_init(adapter, method)
                elif method == "olora":
                    changed.olora_init(adapter)
                else:
                    raise ConversionError(
                        f"The checkpoint lacks its base model, whose weights init_lora_weights={method!r} "
                        f"changed in a way that cannot be repeated. {_LIVE_MERGE}"
                    )
            weight: torch.Tensor = changed.get_base_layer().weight.data
            return weight

        # The result is not verified, since a decomposition's last bits depend on the device.
        return {key: Lazy(found.shape, found.dtype, lambda: compute().contiguous())}

    def _verified(self, key: str) -> torch.Tensor:
        if self._matches(key, value := self._taken[key].compute()) is False:
            raise ConversionError(
                f"{printable(key)} in {self._folder} is not the weight that the adapter was trained on. Give "
                "the model that training started from with base= (--base)."
            )
        return value

    def _matches(self, key: str, value: torch.Tensor) -> bool | None:
        """None if there is no telling. A quantized weight's fingerprint says nothing of its original."""
        stored, shape = self._omitted.get(key), tuple(value.shape)
        if stored is None or not (
            stored.omitted and stored.shape == shape and stored.dtype.is_floating_point
        ):
            return None
        ((exact, _),) = additive_fingerprints([(shape, Piece(value.to(stored.dtype)))])
        return f"{exact % MODULUS:016x}" == stored.omitted[0]

    def check_used(self) -> None:
        if self._given and self._folder is None:
            warn("base has no effect: the checkpoint holds all of its base model.")

    def tokenizer(self, config: Mapping[str, Any]) -> Files:
        if self._folder is None:
            return {}
        sizes = {huggingface.vocabulary(each) for each in (config, self.imported.notes.get("hf_config", {}))}
        return files_in(self._folder) if len(sizes) == 1 else {}


def _architecture(notes: Mapping[str, Any]) -> str | None:
    return next(iter(notes.get("hf_config", {}).get("architectures") or ()), None)
