"""The files of `torch.save`, read and written a tensor at a time, which torch itself cannot do."""

from __future__ import annotations

import collections
import io
import pickle
import struct
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch

from engines.convert.containers.files import parsing
from engines.convert.containers.lazy import Extent, Lazy, Meter
from engines.convert.containers.pickles import STORAGE_DTYPES, Unpickler
from engines.format.regions import strides
from engines.torch_private import tensor_rebuilder

_LOCAL_HEADER = 30
_ZIP64_FIELD = 20
_ALIGNMENT = 64
_MOST_INFLATION = 20
_STORAGE_NAMES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}


def read_archive(
    path: Path,
    records: Collection[str] = (),
    part: tuple[int, int] | None = None,
    *,
    data: bytes | None = None,
) -> Any:
    """The saved object, with `Lazy` tensors.

    `part` is the offset and length of an archive within a file. `data` is an archive that is in memory.
    """
    with (
        parsing(path, "a file from torch.save"),
        open(path, "rb") if data is None else io.BytesIO(data) as whole,
    ):
        base, length = part or (0, whole.seek(0, io.SEEK_END))
        file = _Window(whole, base, length)
        zipped = file.read(2) == b"PK"
        file.seek(0)
        return (_read_zip if zipped else _read_legacy)(file, Extent(path, base, length, data), records)


def _read_zip(file: Any, whole: Extent, records: Collection[str]) -> Any:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        for entry in filter(None, map(entries.get, ("byteorder", "data.pkl"))):
            if entry.file_size > _MOST_INFLATION * entry.compress_size + (1 << 20):
                raise ValueError(f"it inflates by more than the limit of {_MOST_INFLATION} times")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("its tensors are big-endian")
        pickled = archive.read(entries["data.pkl"])

    def locate(key: str, nbytes: int) -> Extent:
        entry = entries[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its tensors were compressed afterwards; load it and save it again")
        file.seek(entry.header_offset + _LOCAL_HEADER - 4)
        start = entry.header_offset + _LOCAL_HEADER + sum(struct.unpack("<HH", file.read(4)))
        return replace(whole, offset=whole.offset + start, nbytes=min(nbytes, entry.file_size))

    return Unpickler(io.BytesIO(pickled), whole.path, records, locate).load()


def _read_legacy(file: Any, whole: Extent, records: Collection[str]) -> Any:
    """The format before torch 1.6: five pickles, then each storage after its length."""
    path = whole.path
    if Unpickler(file, path).load() != torch.serialization.MAGIC_NUMBER:
        raise ValueError("it does not start as one")
    Unpickler(file, path).load()
    if not Unpickler(file, path).load()["little_endian"]:
        raise ValueError("its tensors are big-endian")
    unpickler = Unpickler(file, path, records, lambda _, nbytes: replace(whole, nbytes=nbytes))
    value = unpickler.load()
    keys = Unpickler(file, path).load()
    at = file.tell()
    for key in keys:
        extent = unpickler.storages.pop(key).extent
        extent.offset = whole.offset + at + 8
        at += 8 + extent.nbytes
    if unpickler.storages or at > file.seek(0, io.SEEK_END):
        raise ValueError("it is cut short")
    return value


class _Window:
    """A range of a file, as a file."""

    def __init__(self, file: IO[bytes], base: int, length: int) -> None:
        self._file, self._base, self._length = file, base, length
        file.seek(base)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell() - self._base

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file.seek(self._base + max(offset + (0, self.tell(), self._length)[whence], 0))
        return self.tell()

    def read(self, count: int = -1) -> bytes:
        left = max(self._length - self.tell(), 0)
        return self._file.read(left if count < 0 else min(count, left))

    def readline(self) -> bytes:
        return self._file.readline(max(self._length - self.tell(), 0))


def write_archive(path: Path, value: Any, meter: Meter) -> None:
    """Write what `torch.save(value, path)` would, were each `Lazy` a tensor with a storage of its own."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    with open(path, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickled.getvalue())
        archive.writestr("archive/byteorder", "little")
        for key, tensor in enumerate(pickler.tensors):
            entry = zipfile.ZipInfo(f"archive/data/{key}")
            # torch.load(mmap=True) uses the bytes where they lie, so an extra field pads them into line.
            padding = -(file.tell() + _LOCAL_HEADER + len(entry.filename) + 4 + _ZIP64_FIELD) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as record:
                meter.copy(tensor, record)
        archive.writestr("archive/version", "3\n")


class _Reference:
    def __init__(self, *identity: Any) -> None:
        self.identity = identity


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[Lazy] = []

    def persistent_id(self, value: Any) -> Any:
        return value.identity if isinstance(value, _Reference) else None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Lazy):
            return NotImplemented
        key = str(len(self.tensors))
        self.tensors.append(value)
        view: tuple[Any, ...] = (0, value.shape, strides(value.shape), False, collections.OrderedDict())
        if value.dtype in _STORAGE_NAMES:
            kind = getattr(torch, _STORAGE_NAMES[value.dtype])
            return tensor_rebuilder(typed_storage=True), (
                _Reference("storage", kind, key, "cpu", value.numel),
                *view,
            )
        storage = _Reference("storage", torch.UntypedStorage, key, "cpu", value.nbytes)
        return tensor_rebuilder(typed_storage=False), (storage, *view, value.dtype)
