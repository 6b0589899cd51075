"""From a live model's keys to those that `save_pretrained` writes, with one layer in memory at a time."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch

from engines.convert.containers.batches import Batches, on_meta
from engines.convert.containers.lazy import Lazy
from engines.convert.errors import ConversionError
from engines.convert.formats import huggingface_models as models
from engines.errors import printable, warn


class Conversion:
    """What `save_pretrained` would do to these weights, worked out on the meta device."""

    def __init__(self, skeleton: Any, weights: Mapping[str, Lazy]) -> None:
        self._skeleton, self._weights = skeleton, weights
        self._metas = {key: on_meta(tensor) for key, tensor in weights.items()}
        saved = models.as_saved(skeleton, self._metas)
        keys = {id(meta): key for key, meta in self._metas.items()}
        self.renamed = {keys[id(meta)]: name for name, meta in saved.items() if id(meta) in keys}
        """The name in the files of each weight that is stored as it is."""
        self.made = {name: meta for name, meta in saved.items() if id(meta) not in keys}
        """The tensors that are split, joined or rearranged from the other weights."""

    def changed(self) -> list[str]:
        return [key for key in self._weights if self.renamed.get(key) != key]

    def apply(self) -> dict[str, Lazy]:
        saved = {name: self._weights[key] for key in self._weights if (name := self.renamed.get(key))}
        batches = Batches()
        for keys, expected in self._groups():
            saved |= batches.add(expected, functools.partial(self._convert, keys, real=True))
        return saved

    def _groups(self) -> list[tuple[list[str], dict[str, torch.Tensor]]]:
        """The keys of each layer with what is made of them, or of all at once if layers depend on others."""
        layers: dict[str, list[str]] = {}
        for key in self._weights:
            layers.setdefault(re.split(r"(?<=\.)(\d+)\.", key)[0] + _number(key), []).append(key)
        converted = [keys for keys in layers.values() if not self.renamed.keys() >= set(keys)]
        try:
            groups = [(keys, self._convert(keys, real=False)) for keys in converted]
        except ConversionError:
            groups = []
        shapes = sorted((name, meta.shape) for _, made in groups for name, meta in made.items())
        if shapes == sorted((name, meta.shape) for name, meta in self.made.items()):
            return groups
        return [(list(self._weights), self.made)]

    def _convert(self, keys: list[str], *, real: bool) -> dict[str, torch.Tensor]:
        # Those that are only renamed go along unread, since a renaming may depend on its neighbours.
        tensors = {
            key: self._weights[key].compute() if real and key not in self.renamed else self._metas[key]
            for key in keys
        }
        return {name: t for name, t in models.as_saved(self._skeleton, tensors).items() if name in self.made}


def _number(key: str) -> str:
    return found[1] if (found := re.search(r"\.(\d+)\.", key)) else ""


def original(model: dict[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    if "hf_config" not in notes:
        raise ConversionError(
            "Only a Hugging Face config tells the original keys, and the checkpoint has none. Give one with "
            "config= (--config)."
        )
    if not models.installed():
        raise ConversionError("Only transformers knows the original keys. Install zero-ckpt[hf].")
    if (skeleton := models.skeleton_of(notes)) is None:
        warn(
            f"The installed transformers cannot build {printable(notes['hf_config'].get('architectures'))}, "
            "so the keys stay as they are. That is right for a model with code of its own. For any other, "
            "upgrade transformers."
        )
        return model
    left_out = models.never_saved(skeleton)
    weights = {key: value for key, value in _tensors(model).items() if key not in left_out}
    conversion = Conversion(skeleton, weights)
    if conversion.made and "quantization_config" in notes["hf_config"]:
        raise ConversionError(
            "The original layout splits or joins weights, which cannot be done to a quantized model's. "
            "Export with --keys live, or save the model before it is quantized."
        )
    return conversion.apply() | {key: value for key, value in model.items() if not isinstance(value, Lazy)}


def warn_if_changed(model: dict[str, Any], notes: Mapping[str, Any]) -> None:
    if (skeleton := models.skeleton_of(notes)) is None:
        return
    try:
        changed = Conversion(skeleton, _tensors(model)).changed()
    except ConversionError:
        return  # The flag would not help.
    if changed:
        warn(
            f"save_pretrained would write {len(changed)} of these {len(model)} weights under other keys or "
            f"in another layout, such as {printable(changed[0])}. transformers reads both, but other readers "
            'may not. Pass keys="original" (--keys original), or keys="live" for these without a warning.'
        )


def _tensors(model: Mapping[str, Any]) -> dict[str, Lazy]:
    return {key: value for key, value in model.items() if isinstance(value, Lazy)}
