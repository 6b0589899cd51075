"""Turns pydantic's findings into messages that name the file, the key, what is allowed and what was meant."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from engines.config.fields import LONGEST_TEXT, alternatives, choices
from engines.errors import ConfigError, printable
from engines.storage.remote.credentials import public_url

Model = TypeVar("Model", bound=BaseModel)

_SECRET = re.compile(r"storage_options|secret|password|token|credential|(^|[_.])key$")
_MOST_PROBLEMS = 50
_MUST_BE = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "float_parsing": "a number, such as 0.5 or 1e-3",
    "float_type": "a number",
    "int_from_float": "a whole number",
    "int_parsing": "a whole number, such as 1000",
    "int_type": "a whole number",
    "string_type": "text; in a file, put it in quotes",
}


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6, prefixes: bool = True) -> str | None:
    known = list(known)
    name = re.sub(r"[-\s]+", "_", str(name).strip().lower()[:200])
    close = difflib.get_close_matches(name, known, 1, cutoff)
    longer = [other for other in known if prefixes and len(name) >= 3 and other.startswith(name)]
    return next(iter(close or longer), None)


def suggestion(name: object, known: Iterable[str]) -> str:
    meant = nearest(name, known)
    return f' Did you mean "{meant}"?' if meant else ""


def shown(value: object) -> str:
    """A value for a message. Containers are only named, since they may hold credentials."""
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        return f"a text of {len(value):,} characters"
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    if isinstance(value, str):
        return f'"{printable(public_url(value), 80)}"'
    if value is None:
        return "empty"
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    return "a mapping" if isinstance(value, Mapping) else f"a {type(value).__name__}"


def located(origin: str | None, message: str) -> str:
    return f"{origin}: {message}" if origin else message


def validate(
    model: type[Model],
    values: Mapping[Any, Any],
    section: str,
    origin_of: Callable[[object], str | None],
    unknown: Callable[[str, list[str]], str | None] = lambda key, known: None,
) -> Model:
    """Build `model`, or raise one `ConfigError` with a line for each mistake.

    `origin_of` gives the file that a key came from; `unknown` may word the message for an unknown key.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = error.errors(include_url=False)
    lines = [
        located(origin_of(next(iter(problem["loc"]), None)), _describe(model, section, problem, unknown))
        for problem in problems[:_MOST_PROBLEMS]
    ]
    if problems[_MOST_PROBLEMS:]:
        lines.append(f"There are {len(problems) - _MOST_PROBLEMS:,} more mistakes.")
    # Raised out here, so that the traceback does not carry pydantic's error and the input in it.
    raise ConfigError("\n".join(dict.fromkeys(lines)))


def _describe(
    model: type[BaseModel],
    section: str,
    problem: ErrorDetails,
    unknown: Callable[[str, list[str]], str | None],
) -> str:
    path, owner = _follow(model, problem["loc"])
    key = printable(".".join([section, *path] if section else path))
    kind, value = problem["type"], problem["input"]
    if kind in ("extra_forbidden", "invalid_key"):
        known = [field.alias or name for name, field in owner.model_fields.items()]
        special = unknown(path[-1], known) if len(path) == 1 else None
        allowed = f"Allowed: {', '.join(known)}."
        return special or f"{key} is not a known key.{suggestion(path[-1], known)} {allowed}"
    if kind == "missing":
        return f"{key} is required."
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not path:
        return f"{section}: {message}."
    message = re.sub(r"^\w+ should ", "must ", message)
    if kind in _MUST_BE:
        message = f"must be {_MUST_BE[kind]}"
    hint = ""
    field = owner.model_fields.get(path[-1])
    if kind == "literal_error" and field and (allowed_values := [str(c) for c in choices(field.annotation)]):
        message = f"must be one of: {', '.join(allowed_values)}"
        hint = suggestion(value, allowed_values) if isinstance(value, str) else ""
    if _SECRET.search(key) or isinstance(value, Mapping):
        return f"{key} {message}." if message.startswith("must") else f"{key}: {message}."
    joint = ", but it " if message.startswith("must") else ": "
    return f"{key} is {shown(value)}{joint}{message}.{hint}"


def _follow(model: type[BaseModel], location: Sequence[str | int]) -> tuple[list[str], type[BaseModel]]:
    """The keys in an error's location, without pydantic's labels for union members, and their model."""
    path: list[str] = []
    owner = model
    inner: type[BaseModel] | None = model
    for part in location:
        if inner is None:
            break
        if part == inner.__name__:
            continue
        path.append(str(part))
        owner, field = inner, inner.model_fields.get(str(part))
        kinds = alternatives(field.annotation) if field else ()
        inner = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
    return path, owner
