"""Finds engines by their entry points. Only the one that is asked for gets imported."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import invalidate_caches
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic_core import to_jsonable_python
from stevedore import DriverManager

from engines.config import WriterConfig
from engines.config.fields import as_written
from engines.config.problems import located, nearest, suggestion, validate
from engines.engine import API_VERSION, Engine, EngineOptions
from engines.errors import ConfigError, EngineNotFound, printable

GROUP = "zero_ckpt.engines"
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
    registered = _registered()
    if name not in registered:
        raise EngineNotFound(_not_installed(name, key, sorted(registered)))
    return _load(name, registered[name])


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
        _describe(name, point, points) for name, points in sorted(_registered().items()) for point in points
    ]


def engine_packages() -> dict[str, str]:
    """The name of each registered engine, and what provides it. This imports none of them."""
    return {name: " ".join(_package(points[0])) for name, points in sorted(_registered().items())}


def _registered() -> dict[str, list[EntryPoint]]:
    # stevedore's own list comes from three caches, which miss a package that was installed since this
    # process started or reinstalled within two minutes, and which do not know the supplying package.
    invalidate_caches()
    found: dict[str, dict[str, EntryPoint]] = {}
    for point in entry_points(group=GROUP):
        # One class that is registered twice, as by a package and its fork, is no conflict.
        found.setdefault(point.name.lower(), {}).setdefault(point.value, point)
    return {name: list(points.values()) for name, points in found.items()}


def _load(name: str, points: list[EntryPoint]) -> type[Engine]:
    # Checked before any import: stevedore does not count a duplicate that fails to load.
    if len(points) > 1:
        packages = " and ".join(sorted(" ".join(_package(point)) for point in points))
        raise EngineNotFound(f'The engine "{name}" is provided by {packages}. Uninstall all but one.')

    class Driver(DriverManager[Engine]):
        def list_entry_points(self) -> list[EntryPoint]:
            return points

    which = f'The engine "{name}" from {" ".join(_package(points[0]))}'
    try:
        cls: object = Driver(GROUP, points[0].name).extensions[0].plugin
    except (Exception, SystemExit) as error:
        raise EngineNotFound(
            f"{which} cannot be imported: {type(error).__name__}: {printable(error)}. "
            "Reinstall that package, or choose another engine."
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, Engine)):
        raise EngineNotFound(f"{which} is {points[0].value}, which is not a subclass of engines.Engine.")
    if fault := _fault(cls):
        raise EngineNotFound(f"{which} {fault}.")
    return cls


def _fault(cls: type[Engine]) -> str | None:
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


def _package(point: EntryPoint) -> tuple[str, str]:
    return (point.dist.name, point.dist.version) if point.dist else (point.module, "")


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


def _describe(name: str, point: EntryPoint, points: list[EntryPoint]) -> EngineInfo:
    try:
        cls = _load(name, points)
    except EngineNotFound as error:
        return EngineInfo(name, *_package(point), error=str(error))
    options = {
        key: OptionInfo(
            None if option.is_required() else to_jsonable_python(_default(option), fallback=str),
            option.is_required(),
            option.description or "",
        )
        for key, option in cls.Options.model_fields.items()
    }
    summary = " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())
    return EngineInfo(name, *_package(point), summary, options)


def _default(option: Any) -> Any:
    try:
        return option.get_default(call_default_factory=True)
    except Exception:
        # An add-on's factory may need other options, or a machine that this is not.
        return None
