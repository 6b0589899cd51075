"""Asking transformers about a model, by building it without memory. Its private names are used only here.

It is asked about its own model classes, and never about a repository's code.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
import json
from collections.abc import Mapping
from typing import Any

import torch

from engines.convert.errors import ConversionError
from engines.state.model_configs import CONVERSIONS_ATTRIBUTE, describe_conversion


def installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


def skeleton_of(notes: Mapping[str, Any]) -> Any:
    """The unquantized model on the meta device, which is shared. None if transformers cannot build it."""
    if "hf_config" not in notes or not installed():
        return None
    return _skeleton(json.dumps([notes.get(key) for key in ("hf_config", "hf_class", "hf_conversions")]))


def own_skeleton(notes: Mapping[str, Any]) -> Any:
    """A copy for the caller to change."""
    return copy.deepcopy(skeleton_of(notes))


@functools.lru_cache(maxsize=4)
def _skeleton(described: str) -> Any:
    import transformers

    config, library_class, used = json.loads(described)
    try:
        kind: Any = getattr(transformers, library_class or config["architectures"][0])
        if not issubclass(kind, transformers.PreTrainedModel):
            return None
        # Some models draw random numbers even there, and the caller may be a training job.
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            model = kind(kind.config_class.from_dict(_inert(config)))
    except Exception:
        # Model classes reject a config in any way they like.
        return None
    if used:
        _note_conversions(model, used)
    return model


def _inert(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that make transformers fetch code or other models."""
    fetching = ("auto_map", "backbone", "use_pretrained_backbone", "custom_pipelines", "trust_remote_code")
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not ("implementation" in key or key.startswith("_") or key in (*fetching, "quantization_config"))
    }


def _note_conversions(model: Any, used: list[Any]) -> None:
    """`save_pretrained` undoes just the conversions that `from_pretrained` made, or else the usual ones."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    known = [each for each in get_model_conversion_mapping(model) if describe_conversion(each) in used]
    # Another release of transformers may spell them otherwise.
    if all(each in map(describe_conversion, known) for each in used):
        setattr(model, CONVERSIONS_ATTRIBUTE, known)


def as_saved(model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Under the keys of `save_pretrained`. A tensor that is only renamed stays the same object."""
    import transformers

    try:
        from transformers.core_model_loading import revert_weight_conversion

        with torch.no_grad():
            return dict(revert_weight_conversion(model, dict(tensors)))
    except Exception as error:
        raise ConversionError(
            f"transformers {transformers.__version__} cannot give the original keys of this "
            f"{type(model).__name__}: {error!r}. Export with --keys live."
        ) from error


def never_saved(model: Any) -> set[str]:
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ())
