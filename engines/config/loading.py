"""From a file, a dict or a model, with keywords on top, to a validated `Config`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from engines.config.checkpoint import CheckpointConfig
from engines.config.deepspeed import translate
from engines.config.deepspeed_auto import filled_in
from engines.config.deepspeed_keys import deepspeed_signs
from engines.config.fields import Section
from engines.config.files import read_file
from engines.config.problems import shown, validate
from engines.config.sections import MODELS, find_sections, keys_given, section_of
from engines.config.zero import ZeroConfig
from engines.errors import ConfigError


class Config(Section):
    """Both sections. Other top-level sections of a file are the user's, and are not kept."""

    zero: ZeroConfig = Field(default_factory=lambda: ZeroConfig.model_validate({}))
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)


ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | ZeroConfig | CheckpointConfig | None


def load_config(
    source: ConfigSource = None,
    *,
    zero: Mapping[str, Any] | ZeroConfig | None = None,
    checkpoint: Mapping[str, Any] | CheckpointConfig | None = None,
    training: bool = True,
    training_args: Any = None,
) -> Config:
    """Validate `source`. Each key in `zero` or `checkpoint` replaces that key of it, whole.

    A caller that only saves and loads passes `training=False`. A DeepSpeed file's keys about training are
    then left alone, since DeepSpeed itself may be the one to use them. `training_args`, such as a
    Hugging Face Trainer's, fill in what a DeepSpeed file leaves as "auto".
    """
    origin = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    keywords = {
        "zero": keys_given(zero, "zero", None),
        "checkpoint": keys_given(checkpoint, "checkpoint", None),
    }
    document = _document(source, origin)
    if signs := deepspeed_signs(document):
        if training_args is not None:
            document = filled_in(document, training_args, origin)
        sections = translate(document, signs, origin, keywords, training)
    elif training_args is None:
        sections = find_sections(document, origin)
    else:
        raise ConfigError(
            'training_args only fill in a DeepSpeed config\'s "auto", and this is no such config.'
        )
    models: dict[str, Any] = {}
    problems = []
    for name in MODELS:
        try:
            models[name] = _section(name, sections[name], keywords[name], origin)
        except ConfigError as error:
            problems.append(str(error))
    if problems:
        raise ConfigError("\n".join(problems))
    config = Config(**models)
    if origin and "writer" not in keywords["checkpoint"]:
        config.checkpoint.writer.read_from(origin)
    return config


def _document(source: object, origin: str | None) -> Mapping[Any, Any]:
    if origin is not None:
        source = read_file(origin)
        if not isinstance(source, Mapping):
            found = "is empty" if source is None else "does not hold a mapping of keys to values"
            raise ConfigError(f"{origin}: the file {found}. It needs a `zero` or a `checkpoint` section.")
    elif source is None:
        source = {}
    elif isinstance(source, Config):
        source = dict(source)
    elif isinstance(source, ZeroConfig):
        source = {"zero": source}
    elif isinstance(source, CheckpointConfig):
        source = {"checkpoint": source}
    if not isinstance(source, Mapping):
        raise ConfigError(f"The config is {shown(source)}, but it must be a file's path, a dict or a Config.")
    return source


def _section(name: str, written: dict[Any, Any], keywords: dict[Any, Any], origin: str | None) -> Any:
    def elsewhere(key: str, known: list[str]) -> str | None:
        other = section_of(key)
        return other and f"{name}.{key} is not a known key. It belongs in the `{other}` section."

    return validate(
        MODELS[name], written | keywords, name, lambda key: None if key in keywords else origin, elsewhere
    )
