"""One file from `torch.save` or safetensors: a state dict, or a dict that holds one."""

from __future__ import annotations

from pathlib import Path

from engines.convert.containers.lazy import leaves
from engines.convert.containers.shards import read_weights, size_of
from engines.convert.containers.torch_archive import write_archive
from engines.convert.containers.values import plain_data
from engines.convert.formats.interface import Export
from engines.convert.formats.saved_dicts import Imported, Source, from_saved_dict


def detect(path: Path) -> bool:
    return path.is_file()


def read(source: Source) -> Imported:
    source.refuse("a single file", "prefix")
    return from_saved_dict(read_weights(source.path, source.ignore_classes), source)


def owned(prefix: str | None) -> None:
    return None


def write(export: Export) -> None:
    state = plain_data(export.state)
    export.meter.expect(size_of(list(dict.fromkeys(leaves(state)))))
    write_archive(export.out, state, export.meter)
