"""Values that are common among hyperparameters, made from the records of their pickles. No code is run."""

from __future__ import annotations

import argparse
import io
import pathlib
import types
from collections.abc import Collection
from typing import Any

from engines.convert.containers.lazy import Lazy
from engines.convert.containers.pickles import Record
from engines.convert.containers.shards import read_weights
from engines.trees import map_leaves, walk

_NAMESPACES: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "jsonargparse._namespace.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
}
_PATHS: dict[str, Any] = {
    f"{module}.{name}": make
    for module in ("pathlib", "pathlib._local")
    for name, make in {
        "PosixPath": pathlib.Path,
        "PurePosixPath": pathlib.PurePosixPath,
        "WindowsPath": lambda *parts: pathlib.PureWindowsPath(*parts).as_posix(),
    }.items()
}
_DICTS = [
    f"{module}.AttributeDict"
    for module in (
        "lightning.fabric.utilities.data",
        "lightning_fabric.utilities.data",
        "lightning.pytorch.utilities.parsing",
        "pytorch_lightning.utilities.parsing",
    )
]
# For each of OmegaConf's classes, the field that has its value.
_OMEGACONF = {
    "omegaconf.dictconfig.DictConfig": "_content",
    "omegaconf.listconfig.ListConfig": "_content",
} | {
    f"omegaconf.nodes.{kind}Node": "_val" for kind in ("Any", "Boolean", "Float", "Integer", "Path", "String")
}
# What OmegaConf describes its values with. Protocol 2 has Python 2's names for `int` and `str`.
_DESCRIPTIONS = (
    *("omegaconf.base.Metadata", "omegaconf.base.ContainerMetadata", "typing.Any"),
    *("builtins.long", "builtins.unicode", "builtins.bool"),
)
_BYTES_IO = "_io.BytesIO"
VALUE_CLASSES = (*_NAMESPACES, *_PATHS, *_DICTS, *_OMEGACONF, *_DESCRIPTIONS, _BYTES_IO)


def read_with_values(path: pathlib.Path, ignored: Collection[str]) -> Any:
    """As `read_weights`, with namespaces and paths as themselves, and configs as plain data."""
    return with_values(read_weights(path, (*VALUE_CLASSES, *ignored)), ignored)


def with_values(saved: Any, ignored: Collection[str]) -> Any:
    """`saved` was read with records for `VALUE_CLASSES`."""

    def convert(value: Any) -> Any:
        if not isinstance(value, Record) or value.origin in ignored:
            return value
        if value.origin in _NAMESPACES:
            fields = map_leaves(value.fields, convert)
            # Tensors are read, and ignored objects dropped, only in containers.
            opaque = any(isinstance(leaf, Lazy | Record) or callable(leaf) for _, leaf in walk(fields))
            return fields if opaque else _NAMESPACES[value.origin](**fields)
        if value.origin in _PATHS:
            return _PATHS[value.origin](*value.args)
        if value.origin == _BYTES_IO:
            data, position, _ = value.state
            (stream := io.BytesIO(data)).seek(position)
            return stream
        if value.origin in _DICTS:
            return map_leaves(value.entries, convert)
        if value.origin in _OMEGACONF:
            return map_leaves(value.fields[_OMEGACONF[value.origin]], convert)
        return value

    return map_leaves(saved, convert)
