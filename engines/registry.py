"""Finds engines by their entry points. Only the one that is asked for gets imported."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from engines.config import WriterConfig
from engines.config.fields import as_written
from engines.config.problems import located, nearest, suggestion, validate
from engines.engine import API_VERSION, Engine, EngineOptions
from engines.entry_points import ENGINES_GROUP, Package, Registry, registered
from engines.errors import CheckpointError, ConfigError, EngineNotFound, printable

_ADD_ONS = {"nebula": "zero-ckpt-nebula", "datastates": "zero-ckpt-datastates"}


@dataclass(frozen=True)
class OptionInfo:
    default: Any
    """As a JSON value; `None` if the option is required."""
    required: bool
    description: str


@dataclass(frozen=True)
class EngineInfo:
    name: str
    package: str
    version: str
    summary: str = ""
    options: Mapping[str, OptionInfo] = field(default_factory=dict)
    error: str | None = None
    """Why the engine cannot be used, or `None` if it can."""


def load_engine(name: str, *, key: str = "checkpoint.writer") -> type[Engine]:
    """The engine class registered as `name`, or `EngineNotFound`. `key` is the setting that chose it."""
    name = name.strip().lower()
    found = registered(ENGINES_GROUP)
    if name not in found:
        raise EngineNotFound(_not_installed(name, key, list(found)))
    return _ENGINES.load(found[name])


def engine_options(cls: type[Engine], writer: WriterConfig) -> EngineOptions:
    """Validate the writer's options by the engine's own model."""

    def unknown(key: str, known: list[str]) -> str:
        allowed = f"Allowed: {', '.join(known)}." if known else "It has no options."
        problem = f"checkpoint.writer.{printable(key)} is not an option of the {writer.type} engine."
        return f"{problem}{suggestion(key, [*known, 'type'])} {allowed}"

    options = writer.options
    for key, option in cls.Options.model_fields.items():
        if key in options:
            try:
                options[key] = as_written(options[key], option.annotation)
            except ValueError as error:
                raise ConfigError(located(writer.origin, f"checkpoint.writer.{key} {error}.")) from None
    return validate(cls.Options, options, "checkpoint.writer", lambda key: writer.origin, unknown)


def installed_engines() -> list[EngineInfo]:
    """Every registered engine by name, with those that fail to load. This imports them all."""
    return [
        _describe(registration.name, package, loaded)
        for registration, loaded in _ENGINES.load_all()
        for package in registration.packages
    ]


def engine_packages() -> dict[str, str]:
    """The name of each registered engine, and what provides it. This imports none of them."""
    return {name: str(found.packages[0]) for name, found in registered(ENGINES_GROUP).items()}


def _fault(cls: object) -> str | None:
    if not (isinstance(cls, type) and issubclass(cls, Engine)):
        return "is not a subclass of engines.Engine"
    version = getattr(cls, "api_version", None)
    if not isinstance(version, int):
        return f"declares no api_version. Its class needs `api_version = {API_VERSION}`"
    if version != API_VERSION:
        older = "zero-ckpt" if version > API_VERSION else "that package"
        return f"is written for engine API version {version}, but this is {API_VERSION}. Upgrade {older}"
    if inspect.isabstract(cls):
        return f"does not implement {', '.join(sorted(cls.__abstractmethods__))}"
    options = getattr(cls, "Options", None)
    if not (isinstance(options, type) and issubclass(options, EngineOptions)):
        return "has an `Options` that is not a subclass of engines.EngineOptions"
    return None


_ENGINES = Registry[type[Engine]](group=ENGINES_GROUP, noun="engine", error=EngineNotFound, fault=_fault)


def _not_installed(name: str, key: str, installed: list[str]) -> str:
    meant = nearest(name, [*installed, *_ADD_ONS])
    if name in _ADD_ONS:
        hint = f" It comes with the add-on {_ADD_ONS[name]}."
    elif meant in _ADD_ONS and meant not in installed:
        hint = f' Did you mean "{meant}", which comes with the add-on {_ADD_ONS[meant]}?'
    elif not installed:
        hint = " The built-in engines are found only once zero-ckpt itself is installed with pip."
    else:
        hint = suggestion(name, installed)
    return (
        f'{key} is "{printable(name)}", but no installed package provides it.\n'
        f"Installed: {', '.join(installed) or 'none'}.{hint}"
    )


def _describe(name: str, package: Package, cls: type[Engine] | CheckpointError) -> EngineInfo:
    if isinstance(cls, CheckpointError):
        return EngineInfo(name, *package, error=str(cls))
    options = {
        key: OptionInfo(
            None if option.is_required() else to_jsonable_python(_default(option), fallback=str),
            option.is_required(),
            option.description or "",
        )
        for key, option in cls.Options.model_fields.items()
    }
    summary = " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())
    return EngineInfo(name, *package, summary, options)


def _default(option: Any) -> Any:
    try:
        return option.get_default(call_default_factory=True)
    except Exception:
        # An add-on's factory may need other options, or a machine that this is not.
        return None
