"""Untrusted JSON: the limits on it, and parsing that can only succeed or raise `CorruptCheckpoint`."""

from __future__ import annotations

import collections
import json
from typing import Annotated, Any, TypeVar

from pydantic import Field, Strict, TypeAdapter, ValidationError

from engines.errors import CorruptCheckpoint, printable

T = TypeVar("T")

MAX_BYTES = 512 << 20
MAX_VALUES = 40_000_000
MAX_DEPTH = 100
MAX_DIMENSIONS = 64
MAX_RANKS = 1 << 20
MAX_ELEMENTS = 1 << 48
MAX_COLLISIONS = 1000
MAX_FRACTION_BITS = 1 << 16

Count = Annotated[int, Strict(), Field(ge=0, lt=1 << 63)]
Rank = Annotated[int, Strict(), Field(ge=0, lt=MAX_RANKS)]
Shape = Annotated[tuple[Count, ...], Field(max_length=MAX_DIMENSIONS, fail_fast=True)]
# Without `fail_fast` a long list of bad items is a far longer list of errors.
Items = Annotated[list[T], Field(fail_fast=True)]

_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False)


def dump(value: Any) -> bytes:
    return _encoder.encode(value).encode()


def members(**values: Any) -> bytes:
    """Members of a JSON object without its braces, so that parts encoded apart can be joined."""
    return dump(values)[1:-1]


def damaged(path: str, reason: str) -> CorruptCheckpoint:
    return CorruptCheckpoint(f"{printable(path, 1000)} is damaged: {reason}.", path)


def excess(size: int, data: bytes = b"") -> str | None:
    """The limit that a document exceeds, if any."""
    if size > MAX_BYTES:
        return f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}"
    if len(data) > MAX_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > MAX_VALUES:
        return f"it has more than the limit of {MAX_VALUES:,} values"
    return None


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(node): node for node in level if isinstance(node, dict | list | tuple)}.values()
        if not nested:
            return False
        level = [item for node in nested for item in (node.values() if isinstance(node, dict) else node)]
    return True


def checked_keys(keys: list[T]) -> list[T]:
    """For a dict or a set, which takes quadratic time to build from keys with equal hashes."""
    if len(keys) > MAX_COLLISIONS and max(collections.Counter(map(hash, keys)).values()) > MAX_COLLISIONS:
        raise ValueError(f"more than the limit of {MAX_COLLISIONS:,} keys have one and the same hash")
    return keys


def parse(data: bytes, schema: TypeAdapter[T], path: str) -> T:
    if reason := excess(len(data), data):
        raise damaged(path, reason)
    try:
        return schema.validate_python(json.loads(data))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = printable(".".join(map(str, first["loc"])))
        raise damaged(path, f"{where}: {printable(first['msg'])}") from None
    except RecursionError:
        raise damaged(path, f"it is nested deeper than the limit of {MAX_DEPTH}") from None
    except ValueError as error:
        raise damaged(path, f"it is not JSON ({printable(error)})") from None
