"""A value's name is its path through the state, such as `optimizer/state/fc.weight/exp_avg`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

# "[" starts a key that is no string, and the rest would be ambiguous or unfit for a safetensors header.
_SPECIAL = re.compile(r"[/%\[\ud800-\udfff]|^__metadata__$")


def child_name(parent: str, key: object) -> str:
    if type(key) is not str:
        text = f"[{_SPECIAL.sub(_escape, repr(key))}]"
    elif _SPECIAL.search(key):
        text = _SPECIAL.sub(_escape, key)
    else:
        text = key or "%"
    return f"{parent}/{text}" if parent else text


def name_of(path: Sequence[str]) -> str:
    """Of the value at a path in an encoded tree."""
    name = ""
    for step in path:
        name = child_name(name, json.loads(step)[0] if step[:1] == "[" else step)
    return name


def _escape(match: re.Match[str]) -> str:
    return f"%{ord(match[0][0]):02X}{match[0][1:]}"
