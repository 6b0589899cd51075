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

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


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
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    at = 0
    for name, tensor in ordered:
        offsets = [at, at := at + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with open(path, "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, tensor in ordered:
            meter.copy(tensor, file)
