"""Where the keys in a Hugging Face folder differ from those of the live model.

Files leave out tied weights, and old or mixture-of-experts models are renamed and fused as they load. Only
transformers knows how, so it is asked.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch

from engines.convert.containers.lazy import Lazy, held, leaves, replaced
from engines.convert.errors import ConversionError
from engines.convert.formats import huggingface_models as models
from engines.convert.formats.huggingface_original import Conversion
from engines.convert.formats.interface import Imported
from engines.errors import printable
from engines.state.model_configs import conversions_of

_HEAD = "lm_head.weight"


def live_weights(weights: dict[str, Any], imported: Imported) -> dict[str, Any]:
    """The weights under the keys of the model's `state_dict()`."""
    config = imported.notes.get("hf_config")
    if config is None:
        return weights
    skeleton = None if "quantization_config" in config else models.skeleton_of(imported.notes)
    if skeleton is None:
        imported.remarks.append(
            "Its keys are kept as they are in the files, since the model is quantized, or is not one that an "
            "installed transformers (zero-ckpt[hf]) knows."
        )
        return _with_guessed_head(weights, config)
    live = skeleton.state_dict(keep_vars=True)
    if not weights.keys() <= live.keys() or _rearranged_in_place(skeleton, weights):
        weights = _as_loaded(skeleton, weights, imported)
    present = {id(live[key]): weight for key, weight in weights.items() if key in live}
    lacking = [key for key in live if id(live[key]) not in present]
    if lacking:
        imported.lacks.append(f"the weights {printable(', '.join(lacking))}")
        imported.notes["lacks_weights"] = lacking
    return {key: weights.get(key, present[id(live[key])]) for key in live if key not in lacking} | weights


def restored_ties(model: dict[str, Any], notes: Mapping[str, Any]) -> list[str]:
    """The keys that may be left out of the files, because `from_pretrained` ties them again."""
    config, owners = notes["hf_config"], dict[int, str]()
    ties = {key: owners[id(t)] for key, t in model.items() if owners.setdefault(id(t), key) != key}
    if not ties:
        return []
    # The usual case needs no slow import.
    if list(ties) == [_HEAD] and config.get("tie_word_embeddings") and _is_language_model(config):
        return [_HEAD]
    declared = getattr(models.skeleton_of(notes), "all_tied_weights_keys", {})
    return [alias for alias, owner in declared.items() if alias in model and model[alias] is model.get(owner)]


def _is_language_model(config: dict[str, Any]) -> bool:
    return str((config.get("architectures") or [""])[0]).endswith(("ForCausalLM", "LMHeadModel"))


def _with_guessed_head(weights: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    if _HEAD in weights or not (config.get("tie_word_embeddings", True) and _is_language_model(config)):
        return weights
    tables = [t for t in weights.values() if len(t.shape) == 2 and t.shape[0] == config.get("vocab_size")]
    return weights | {_HEAD: tables[0]} if len(tables) == 1 else weights


def _rearranged_in_place(skeleton: Any, weights: dict[str, Any]) -> bool:
    """Some weights are transposed or permuted as they load, and keep their keys."""
    try:
        return not weights.keys().isdisjoint(Conversion(skeleton, weights).made)
    except ConversionError:
        return True


def _as_loaded(skeleton: Any, weights: dict[str, Any], imported: Imported) -> dict[str, Any]:
    """Let transformers rename and fuse, which takes memory for the whole model."""
    tensors = replaced(weights, Lazy, lambda tensor: tensor.compute())
    # It casts every weight to one dtype, which must lose nothing.
    floats = {tensor.dtype for tensor in leaves(weights) if tensor.dtype.is_floating_point}
    widest = functools.reduce(torch.promote_types, floats) if floats else torch.float32
    try:
        model, report = type(skeleton).from_pretrained(
            None,
            config=copy.deepcopy(skeleton.config),
            state_dict=tensors,
            dtype=widest,
            output_loading_info=True,
        )
    except Exception as error:
        raise ConversionError(
            f"transformers cannot load these weights into a {type(skeleton).__name__}: {printable(error)}. "
            "To keep their keys as they are, give the weights file or its index as the source."
        ) from error
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if k not in report["missing_keys"]}
    loaded = dict(replaced(state, torch.Tensor, held))
    imported.notes |= conversions_of(model)
    imported.unused = _unused(model, weights, loaded)
    return loaded


def _unused(model: Any, weights: dict[str, Any], loaded: dict[str, Any]) -> dict[str, Any]:
    """Found by converting back, since transformers does not report those that a class ignores on purpose."""
    back, prefix = Conversion(model, loaded), f"{model.base_model_prefix}."
    used = {key.removeprefix(prefix) for key in (*loaded, *back.renamed.values(), *back.made)}
    return {key: weight for key, weight in weights.items() if key.removeprefix(prefix) not in used}
