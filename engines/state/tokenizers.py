"""A tokenizer, processor or chat template, which travels as the files that transformers would save.

In a checkpoint each file is a `uint8` tensor, under a top-level key whose notes say `tokenizer`. A load
leaves the live object alone, since the script that resumes has built it.
"""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engines.errors import ConfigError, printable
from engines.state.hub import local_folder

KEY = "tokenizer"
"""The top-level key of what the keyword gave, and the note that marks any such entry."""

Files = dict[str, torch.Tensor]

_CLASSES = {"PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin", "FeatureExtractionMixin"}
_TEMPLATE = "chat_template.jinja"
_FILE_NAMES = re.compile(
    r"(\w+_(tokenizer|processor)/|additional_chat_templates/)?"
    r"(tokenizer(_config)?\.json|(\w+_)?(pre)?processor_config\.json|special_tokens_map\.json"
    r"|added_tokens\.json|chat_template\.json|normalizer\.json|tekken\.json|(\w+_)?vocab\.(json|txt)"
    r"|merges\.txt|dict\.txt|bpe\.codes|(tokenization|processing|image_processing)_\w+\.py"
    r"|[\w.-]+\.(jinja|spm|tiktoken|model(\.v\d+)?))"
)
_CACHED, _LONG = 8, 1000
# By id, with the object itself so that the id stays its own. Serializing takes up to a second.
_saved: dict[int, tuple[object, str, Files]] = {}


class GivenTokenizer:
    """What `tokenizer=` takes: such an object, a folder, a chat template or its file, or a list of those."""

    def __init__(self, given: Any) -> None:
        parts = given if isinstance(given, list | tuple) else [given]
        self._parts = [part if is_tokenizer(part) else _read(part) for part in parts]
        if not self._parts:
            raise ConfigError("tokenizer is an empty list. Leave it out.")

    def files(self) -> Files:
        """A later part's file takes the place of an earlier one's."""
        each = [part if isinstance(part, dict) else files_of(part) for part in self._parts]
        return functools.reduce(overlaid, each)

    def add_to(self, state: Any) -> Any:
        if not isinstance(state, Mapping):
            return state  # The save says what is wrong with it.
        if KEY in state and not is_tokenizer(state[KEY]):
            raise ConfigError(
                f'The state has the key "{KEY}", which {KEY}= is saved under. Rename that entry.'
            )
        return {**state, KEY: self}


def overlaid(older: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """A processor reads its template from the older JSON file if it finds one, so that must give way too."""
    outdated = "chat_template.json" if _TEMPLATE in newer else None
    return {name: data for name, data in older.items() if name != outdated} | dict(newer)


def is_tokenizer(value: object) -> bool:
    """By the names of its classes, since importing transformers takes seconds."""
    kinds = type(value).__mro__
    return GivenTokenizer in kinds or any(kind.__name__ in _CLASSES for kind in kinds)


def files_of(tokenizer: Any) -> Files:
    if isinstance(tokenizer, GivenTokenizer):
        return tokenizer.files()
    settings, known = _settings(tokenizer), _saved.pop(id(tokenizer), None)
    if known is None or known[1] != settings:
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer.save_pretrained(scratch)
            paths = [path for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
            known = tokenizer, _settings(tokenizer), _contents(Path(scratch), paths)
    _saved[id(tokenizer)] = known
    for oldest in list(_saved)[:-_CACHED]:
        _saved.pop(oldest, None)
    return known[2]


def files_in(folder: Path) -> Files:
    """A tokenizer's or processor's files, from a folder that may hold a model too."""
    paths = sorted([*folder.glob("*"), *folder.glob("*/*")])
    found = [path for path in paths if is_tokenizer_file(path.relative_to(folder).as_posix())]
    return _contents(folder, [path for path in found if path.is_file()])


def is_tokenizer_file(name: str) -> bool:
    return _FILE_NAMES.fullmatch(name) is not None


def _contents(folder: Path, paths: list[Path]) -> Files:
    return {path.relative_to(folder).as_posix(): _as_tensor(path.read_bytes()) for path in paths}


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.tensor(np.frombuffer(data, np.uint8), device="cpu")


def _settings(tokenizer: Any) -> str:
    """What a script may change between saves. Long lists, such as a vocabulary, count by their length."""
    seen = []
    for name, value in {**vars(tokenizer), "added": getattr(tokenizer, "added_tokens_decoder", None)}.items():
        if is_tokenizer(value):
            seen.append((name, _settings(value)))
        elif isinstance(value, dict | list | tuple | set):
            seen.append((name, repr(value if len(value) < _LONG else len(value))))
        elif isinstance(value, str | int | float | None):
            seen.append((name, repr(value)))
    return repr(seen)


def _read(given: object) -> Files:
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(
            "tokenizer takes a Hugging Face tokenizer or processor, its folder, a chat template or a list "
            f"of those, not a {type(given).__name__}."
        )
    if isinstance(given, str) and re.search(r"\{[{%]", given):
        return {_TEMPLATE: _as_tensor(given.encode())}
    path = Path(given).expanduser()
    if path.suffix in (".jinja", ".jinja2", ".j2") and path.is_file():
        # Jinja would put an editor's byte order mark at the start of every prompt.
        try:
            return {_TEMPLATE: _as_tensor(path.read_text("utf-8-sig").encode())}
        except UnicodeDecodeError:
            raise ConfigError(f"The chat template {path} is not UTF-8 text. Save it as that.") from None
    if path.is_file():
        raise ConfigError(f"tokenizer is the file {path}. Give its folder, or a chat template's .jinja file.")
    if (folder := local_folder(os.fspath(given), "tokenizer_config.json")) is None:
        raise ConfigError(
            f"tokenizer is {printable(given)}, which is no folder, and no model in this machine's Hugging "
            "Face cache. Check the path, or download it first."
        )
    if not (files := files_in(folder)):
        raise ConfigError(f"{folder} has no tokenizer. Write one there with tokenizer.save_pretrained().")
    return files
