"""Reads a YAML, JSON or TOML file as editors save them.

Errors give the line but never quote it, since it may hold credentials.
"""

from __future__ import annotations

import functools
import json
import os
import re
import tomllib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from engines.config.problems import shown
from engines.errors import ConfigError, printable
from engines.storage.remote.credentials import public_url
from engines.trees import unfold

_LIMIT = 2 << 20
_MOST_YAML_VALUES = 50_000
_IF_LARGE = "If it is yours, read it yourself and pass it as a dict"
_LONGEST_NUMBER = 100
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
# tomllib takes quadratic time and memory over the parts of one key.
_LONG_TOML_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{32}}", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_LAYOUT_BLANKS = re.compile(r"(?:^|(?<=[:=]))[ \xa0]+|(?<![ \xa0])[ \xa0]++(?=[=#]|$)", re.MULTILINE)


class Tagged:
    """Stands for a YAML value with a custom tag. It may lie in the user's sections; ours refuse it."""


class _Malformed(Exception):
    pass


def read_file(path: str | os.PathLike[str]) -> Any:
    name = public_url(os.fspath(path))
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_LIMIT + 1)
    except OSError as error:
        hint = "A config is a local YAML, JSON or TOML file; a checkpoint folder is given as `directory`."
        raise ConfigError(f"The config {printable(name)} cannot be read: {error.strerror}. {hint}") from None
    try:
        if len(data) > _LIMIT:
            raise _Malformed(
                f"the file is too large to be a config; the limit is {_LIMIT >> 20} MiB. {_IF_LARGE}"
            )
        text = _decode(data)
        return _PARSERS.get(Path(name).suffix.lower(), _guess(text))(text)
    except _Malformed as error:
        problem = str(error)
    except RecursionError:
        problem = "the file is nested too deeply"
    raise ConfigError(f"{name}: {problem}.")


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _Malformed(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise _Malformed("this is not a UTF-8 text file; save it as UTF-8")
    text = re.sub(r"\r\n?", "\n", text).removesuffix("\x1a")
    if text.lstrip().startswith("```"):
        raise _Malformed("the file starts with a Markdown fence; remove the ``` lines")
    # Text from a web page has no-break spaces, and YAML would take an indent of them for part of the key.
    return _LAYOUT_BLANKS.sub(lambda run: " " * len(run[0]), text)


def _guess(text: str) -> Any:
    """For a name such as `train.cfg` or `/dev/stdin`."""
    if re.match(r'\s*\{\s*"', text):
        return _json
    return _toml if re.search(r"^\[[\w.]+\][ \t]*+(#.*)?$", text, re.MULTILINE) else _yaml


def _json(text: str) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise _Malformed(f"the key {shown(key)} is given twice; keep one")
            result[key] = value
        return result

    # Editors allow comments and trailing commas in settings files. Blanking them keeps line numbers.
    # A string or a comment that is never closed is matched too, or it would be scanned again and again.
    for pattern in (r"//[^\n]*|/\*.*?\*/|(/\*.*)", r",(?=\s*+[}\]])"):
        text = re.sub(
            rf'("(?:[^"\\\n]|\\.)*+"?)|{pattern}',
            lambda match: match[0] if match.lastindex else re.sub(r"[^\n]", " ", match[0]),
            text,
            flags=re.DOTALL,
        )
    try:
        return json.loads(text, object_pairs_hook=mapping) if text.strip() else None
    except json.JSONDecodeError as error:
        raise _Malformed(
            f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except ValueError:
        raise _Malformed("a number has too many digits") from None


def _toml(text: str) -> Any:
    if _LONG_TOML_KEY.search(text):
        raise _Malformed("a key has more than the limit of 32 dotted parts")
    try:
        return tomllib.loads(text) or None
    except tomllib.TOMLDecodeError as error:
        rule = "In TOML each key and each table is given once, and text is put in quotes"
        raise _Malformed(f"not valid TOML: {printable(error)}. {rule}") from None
    except ValueError:
        raise _Malformed("a number has too many digits") from None


def _below(node: yaml.Node) -> list[yaml.Node] | None:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else None


def _check_count(values: int) -> None:
    if values > _MOST_YAML_VALUES:
        raise _Malformed(
            f"the file has more than the limit of {_MOST_YAML_VALUES:,} values, counting those of an alias "
            f"each time that it is used. {_IF_LARGE}"
        )


class _Loader(yaml.SafeLoader):
    """Numbers as in YAML 1.2. PyYAML follows 1.1, where `010` is 8, `1:30` is 90 and `1e-3` is text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._checked: set[yaml.Node] = set()
        self._composed = self._unfolded = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        self._composed += 1
        _check_count(self._composed)
        node = super().compose_node(parent, index)
        if node.tag in (_TAG + "int", _TAG + "float") and len(node.value) > _LONGEST_NUMBER:
            raise _Malformed(f"the number on line {node.start_mark.line + 1} has too many digits")
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Before any `<<` is merged, which copies what it refers to."""
        self._unfolded += unfold(node, functools.cache(_below), _MOST_YAML_VALUES)[0]
        _check_count(self._unfolded)
        return super().construct_document(node)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Once `<<` has been merged in, a key that overrides it would look like a duplicate.
        if node not in self._checked:
            self._checked.add(node)
            lines: dict[Hashable, int] = {}
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                    line = key.start_mark.line + 1
                    if (key.tag, key.value) in lines:
                        where = f"on lines {lines[key.tag, key.value]} and {line}"
                        raise _Malformed(f"the key {shown(key.value)} is given twice, {where}; keep one")
                    lines[key.tag, key.value] = line
        super().flatten_mapping(node)


_Loader.yaml_implicit_resolvers = {
    first: [entry for entry in entries if entry[0].removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in (
    ("int", r"[-+]?(0|[1-9]\d*(_\d+)*|0x[0-9a-fA-F]+)$"),
    ("float", r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$"),
):
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("-+.0123456789"))
_Loader.add_multi_constructor("", lambda loader, tag, node: Tagged())


def _yaml(text: str) -> Any:
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = printable(re.sub(r"(alias|handle) '.*", r"\1", str(error.problem)))
        hint = "; indent with spaces, not tabs" if mark and text.startswith("\t", mark.index) else ""
        raise _Malformed(f"not valid YAML{where}: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _Malformed(f"line {line} holds a control character") from None
    except (ValueError, KeyError, AttributeError):
        raise _Malformed("not valid YAML: a value does not fit its !!tag") from None
    if len(documents) > 1:
        raise _Malformed("the file holds several YAML documents, separated by `---`; keep one")
    return documents[0] if documents else None


_PARSERS = {".json": _json, ".jsonc": _json, ".toml": _toml, ".yaml": _yaml, ".yml": _yaml}
