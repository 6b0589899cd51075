"""The base of every config model, and the kinds of value that people write in more than one way."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)

_NUMBER = r"[-+]?(?:\d++(?:_\d++)*+\.?\d*+|\.\d++)(?:[eE][-+]?\d{1,3})?"
LONGEST_TEXT = 8192
_QUANTITY = re.compile(rf"({_NUMBER})\s*([a-zA-Z]*)")
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {
    unit: seconds
    for seconds, units in (
        (1, ("", "s", "sec", "secs", "second", "seconds")),
        (60, ("m", "min", "mins", "minute", "minutes")),
        (3600, ("h", "hr", "hrs", "hour", "hours")),
    )
    for unit in units
}


def _quantity(value: object, units: Mapping[str, int]) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None or match[2].lower() not in units:
        return None
    return Decimal(match[1]) * units[match[2].lower()]


def _size(value: object) -> int:
    # pydantic's ByteSize reads "1,024" as 1 and refuses "64e6".
    size = _quantity(value, _BYTES)
    if size is None or (size % 1 and not str(value).strip()[-1].isalpha()):
        raise ValueError('must be a whole number of bytes, such as 67108864, 64e6 or "64MiB"')
    return int(size)


def _seconds(value: object) -> float:
    seconds = _quantity(value.total_seconds() if hasattr(value, "total_seconds") else value, _SECONDS)
    if seconds is None:
        raise ValueError('must be a number of seconds, or a time such as "90s", "30min" or "2h"')
    return float(seconds)


Size = Annotated[
    int,
    Field(gt=0),
    BeforeValidator(_size),
    WithJsonSchema({"type": ["number", "string"], "exclusiveMinimum": 0, "examples": ["64MiB"]}),
]
"""A positive count of bytes: `67108864`, `64e6`, `"64MB"` (powers of 1000) or `"64MiB"` (of 1024)."""

Seconds = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(_seconds),
    WithJsonSchema({"type": ["number", "string"], "exclusiveMinimum": 0, "examples": ["30min"]}),
]
"""A positive time: `1800`, `"90s"`, `"30min"`, `"2h"` or a `timedelta`."""


def alternatives(annotation: Any) -> Iterator[Any]:
    """The types that a field may hold, with unions and `Annotated` taken apart."""
    if get_origin(annotation) is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    else:
        yield annotation


def choices(annotation: Any) -> list[Any]:
    return [c for kind in alternatives(annotation) if get_origin(kind) is Literal for c in get_args(kind)]


def check_length(value: object) -> None:
    """First, so that no pattern or conversion needs to be quick on a text of any length."""
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        raise ValueError(f"must not be longer than the limit of {LONGEST_TEXT:,} characters")


def as_written(value: Any, annotation: Any) -> Any:
    """Bring a value as a person wrote it to the form that pydantic validates for `annotation`."""
    kinds, allowed = list(alternatives(annotation)), choices(annotation)
    numeric = int in kinds or float in kinds or any(type(choice) is int for choice in allowed)
    if isinstance(value, bool):
        if numeric and bool not in kinds:
            raise ValueError("must be a number, not true or false")
    elif isinstance(value, int) and value.bit_length() > 256:
        raise ValueError("must have fewer digits")
    elif isinstance(value, str):
        check_length(value)
        text = value.strip()
        for choice in allowed:
            if str(choice).lower() == text.lower():
                return choice
        if str not in kinds:
            if numeric and re.fullmatch(_NUMBER, text):
                number = Decimal(text)
                return int(number) if number == number.to_integral_value() else float(number)
            return text
    return value


class Section(BaseModel):
    """Frozen, with no unknown keys. `Literal` choices match in any case, and `true` is not a number."""

    # pydantic's own errors quote their input, which may hold credentials.
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_written(cls, value: Any, info: ValidationInfo) -> Any:
        return as_written(value, cls.model_fields[str(info.field_name)].annotation)
