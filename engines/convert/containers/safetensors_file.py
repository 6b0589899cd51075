"""Safetensors files, a tensor at a time. The library maps a file to read it, and writes only whole ones."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from engines.convert.containers.files import missing, parsing
from engines.convert.containers.lazy import Extent, Lazy, Meter, in_file
from engines.convert.errors import ConversionError
from engines.format.header import ALL_CODES, safetensors_header

_DTYPES = {code: getattr(torch, name) for name, code in ALL_CODES.items()}
_NAMES = {getattr(torch, name): name for name in ALL_CODES}


def read_safetensors(path: Path) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The tensors and the header's metadata."""
    if not path.exists():
        raise missing(path)
    with parsing(path, "a safetensors file"), open(path, "rb") as file:
        # The library checks the header against the file.
        with safetensors.safe_open(path, "pt"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        metadata, tensors = header.pop("__metadata__", None) or {}, {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise ConversionError(f"{name!r} in {path} has the unsupported dtype {entry['dtype']}.")
            start, stop = entry["data_offsets"]
            extent = Extent(path, 8 + length + start, stop - start)
            tensors[name] = in_file(extent, _DTYPES[entry["dtype"]], entry["shape"])
        return tensors, metadata


def write_safetensors(path: Path, tensors: Mapping[str, Any], meter: Meter, **metadata: str) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Lazy) or tensor.dtype not in _NAMES:
            kind = tensor.dtype if isinstance(tensor, Lazy) else type(tensor).__name__
            raise ConversionError(f"safetensors cannot hold {name!r}, which is a {kind}. Export to torch.")
    # Falling element size keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries = [(name, _NAMES[tensor.dtype], tensor.shape, tensor.nbytes) for name, tensor in ordered]
    with open(path, "wb") as file:
        file.write(safetensors_header(entries, codes=ALL_CODES, metadata=metadata))
        for _, tensor in ordered:
            meter.copy(tensor, file)
