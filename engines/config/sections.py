"""Finds our two sections in a document that may hold the user's own, and notices where they went astray."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from engines.config.checkpoint import CheckpointConfig
from engines.config.files import Tagged
from engines.config.problems import located, nearest, shown
from engines.config.zero import ZeroConfig
from engines.errors import ConfigError, printable, warn
from engines.trees import items_of, unfold

MODELS: dict[str, type[BaseModel]] = {"zero": ZeroConfig, "checkpoint": CheckpointConfig}
_NICKNAMES = {"ckpt": "checkpoint", "chkpt": "checkpoint"}

Sections = dict[str, dict[Any, Any]]
_MOST_VALUES = 50_000
_MOST_GUESSES = 500
"""Of the user's own keys, how many are compared with ours for a misspelling."""


def section_of(key: object) -> str | None:
    return next((name for name, model in MODELS.items() if key in model.model_fields), None)


def keys_given(section: object, name: str, origin: str | None) -> dict[Any, Any]:
    """The keys that were set in a section, which is a mapping, its model, or empty."""
    if isinstance(section, MODELS[name]):
        return {key: getattr(section, key) for key in section.model_fields_set}
    if section is not None and not isinstance(section, Mapping):
        example = "{directory: checkpoints}" if name == "checkpoint" else "{stage: 2}"
        problem = (
            f"{name} is {shown(section)}, but it must be a mapping of keys to values, such as {example}."
        )
        raise ConfigError(located(origin, problem))
    if unfold(section, items_of, _MOST_VALUES)[0] > _MOST_VALUES:
        raise ConfigError(located(origin, f"{name} has more than the limit of {_MOST_VALUES:,} values."))
    return dict(_plain(section or {}, name, origin))


def find_sections(document: Mapping[Any, Any], origin: str | None) -> Sections:
    others = {key: value for key, value in document.items() if key not in MODELS and key != "$schema"}
    for key, value in [*others.items()][:_MOST_GUESSES]:
        _refuse_misspelt(key, value, document, origin)
    if others and not MODELS.keys() & document.keys():
        return _without_sections(others, origin)
    sections = {name: keys_given(document.get(name), name, origin) for name in MODELS}
    for key in others:
        name = section_of(key)
        if name is None or key in sections[name]:
            continue
        if name in document and not sections[name]:
            raise ConfigError(
                located(origin, f"{name} is empty, and {key} stands beside it. Move it inside.")
            )
        problem = (
            f"the top-level key {key} is taken to be yours, and ignored. To set ours, put it under {name}."
        )
        warn(located(origin, problem))
    return sections


def _refuse_misspelt(key: object, value: object, document: Mapping[Any, Any], origin: str | None) -> None:
    text = str(key).strip().lower()
    head, _, rest = text.partition(".")
    if head in MODELS and section_of(rest) == head:
        raise ConfigError(located(origin, f"{printable(key)} is one key. Write {rest} inside {head}."))
    name = _NICKNAMES.get(text) or nearest(text, MODELS, cutoff=0.7)
    if name is None or not isinstance(value, Mapping):
        return
    # The user may have a section such as `checkpointing` for something else.
    ours = [
        inner for inner in [*value][:_MOST_GUESSES] if nearest(inner, MODELS[name].model_fields, cutoff=0.85)
    ]
    if text == name or (ours and not document.get(name)):
        raise ConfigError(located(origin, f'{printable(key)} is not a known section. Did you mean "{name}"?'))


def _without_sections(document: Mapping[Any, Any], origin: str | None) -> Sections:
    """Keys at the top level are taken for the sections' own, but only if every one of them is."""
    strangers = [key for key in document if section_of(key) is None]
    if not strangers:
        return {
            name: keys_given({k: v for k, v in document.items() if section_of(k) == name}, name, origin)
            for name in MODELS
        }
    known = [key for model in MODELS.values() for key in model.model_fields]
    lines = ["there is no `zero` or `checkpoint` section. Put the settings under those names."]
    for key in strangers[:_MOST_GUESSES]:
        value = document[key]
        if isinstance(value, Mapping) and MODELS.keys() & value.keys():
            lines.append(f"There is one inside {printable(key)}: pass that mapping, or move it to the top.")
        elif meant := nearest(key, [*MODELS, *known], cutoff=0.75):
            lines.append(f'{printable(key)} is not a known key. Did you mean "{meant}"?')
    raise ConfigError(located(origin, " ".join(lines)))


def _plain(value: Any, path: str, origin: str | None) -> Any:
    """A copy in plain dicts, whatever mapping type the user's config library has."""
    if isinstance(value, Tagged):
        raise ConfigError(located(origin, f"{printable(path)} has a YAML !tag. Write a plain value."))
    if isinstance(value, Mapping):
        if path.count(".") > 20:
            raise ConfigError(located(origin, f"{printable(path, 40)} contains itself."))
        return {key: _plain(item, f"{path}.{printable(key, 100)}", origin) for key, item in value.items()}
    return value
