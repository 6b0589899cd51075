"""The files that DCP's `FileSystemWriter` leaves, read without running their pickles.

A *listing* names each *item*, which is a chunk of a tensor or one pickled value, and says where its bytes
are. There is one listing, or one for each rank where the save used no collectives.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engines.convert.containers.files import missing, named_by, parsing
from engines.convert.containers.lazy import Extent, Lazy, in_file
from engines.convert.containers.pickles import Record, Unpickler
from engines.convert.containers.torch_archive import read_archive
from engines.convert.errors import ConversionError
from engines.errors import CorruptCheckpoint, printable
from engines.format.regions import Box
from engines.storage.location import Location

LISTING = ".metadata"
FILES = r"__\d+_\d+\.distcp|(__\d+)?\.metadata"
_CLASSES = (
    *(
        f"torch.distributed.checkpoint.metadata.{name}"
        for name in (
            *("BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta"),
            *("TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING"),
        )
    ),
    *(
        "torch.distributed._shard.sharded_tensor.metadata." + n
        for n in ("TensorProperties", "MEM_FORMAT_ENCODING")
    ),
    *(
        f"{module}.{name}"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
)


class Item(NamedTuple):
    file: str
    offset: int
    length: int
    extensions: tuple[str, ...]


@dataclass
class Chunked:
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: dict[Box, Item] = field(default_factory=dict)


class DcpFolder:
    """Where several listings have an item, that of `rank` is used, or else the lowest rank's.

    `transforms` is that of a `FileSystemReader`, for extensions beyond DCP's own.
    """

    def __init__(
        self, folder: Location, *, rank: int = 0, records: Collection[str] = (), transforms: Any = None
    ) -> None:
        self._folder, self._records, self._transforms = folder, records, transforms
        self._headers: dict[tuple[str, int], tuple[dict[str, Any], dict[str, Any], int]] = {}
        self._sizes: dict[str, int] = {}
        self.entries: dict[str, Chunked | Item] = {}
        """By dotted name."""
        self.paths: dict[str, tuple[Any, ...]] = {}
        self.repeated: dict[str, None] = {}
        """The names of which another rank's copy is passed over."""
        listings = self._listings()
        for name in sorted(listings, key=lambda name: name != f"__{rank}{LISTING}"):
            with parsing(self._path(name), "DCP's metadata"):
                self._add(name)

    def check_whole(self, name: str) -> None:
        if isinstance(entry := self.entries[name], Chunked):
            check_tiling(name, entry.shape, entry.chunks, self._folder.path())

    def chunk(self, name: str, entry: Chunked, box: Box) -> Lazy:
        item = entry.chunks[box]
        with parsing(self._path(item.file), "a DCP data file"):
            # An archive is always longer than its tensor.
            bare = item.length == math.prod(box.sizes) * entry.dtype.itemsize
            if bare and not item.extensions:
                return self._from_safetensors(name, item, entry.dtype, box)
            if bare and not self._is_archive(item):
                raise ConversionError(
                    f"{self._path(item.file)} was written as safetensors through an extension, where DCP "
                    "records no usable offsets. Save it again with only one of the two."
                )
            chunk: Lazy = self.value(item)
            if (chunk.shape, chunk.dtype) != (box.sizes, entry.dtype):
                raise ValueError(f"a piece of {name} is not as the metadata describes it")
            return chunk

    def value(self, item: Item) -> Any:
        """With `Lazy` tensors, and a `Record` for each object of a class in `records`."""
        path = self._path(item.file)
        if item.extensions or self._folder.remote:
            return read_archive(path, self._records, data=self.archive(item))
        return read_archive(path, self._records, (item.offset, item.length))

    def archive(self, item: Item) -> bytes:
        """What `torch.save` wrote for an item."""
        with parsing(self._path(item.file), "a DCP data file"):
            data = self._read(item.file, item.offset, item.length)
            return bytes(self._decoded(item, data).read(-1)) if item.extensions else data

    def _is_archive(self, item: Item) -> bool:
        with contextlib.suppress(CorruptCheckpoint):
            return self.archive(item).startswith(b"PK")
        return False

    def _decoded(self, item: Item, data: bytes) -> Any:
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        transforms: Any = self._transforms or FileSystemReader("").transforms
        try:
            return transforms.transform_load_stream(None, item.extensions, io.BytesIO(data))
        except ValueError as error:
            advice = (
                "Run: pip install 'zero-ckpt[zstd]'"
                if all(name.startswith("stream.zstd/") for name in item.extensions)
                else "Load it with engines.hosts.dcp, and a reader whose registry has that extension."
            )
            raise ConversionError(
                f"{self._path(item.file)} was written through DCP's extension "
                f"{printable(', '.join(item.extensions))}, which cannot be undone here "
                f"({printable(error)}). {advice}"
            ) from None

    def _from_safetensors(self, name: str, item: Item, dtype: torch.dtype, box: Box) -> Lazy:
        """Every tensor's offset is that of one safetensors file, which follows the pickled values."""
        if (item.file, item.offset) not in self._headers:
            length = int.from_bytes(self._read(item.file, item.offset, 8), "little")
            header = json.loads(self._read(item.file, item.offset + 8, length))
            offsets = saved_offsets(header["__metadata__"])
            self._headers[item.file, item.offset] = header, offsets, item.offset + 8 + length
        header, offsets, base = self._headers[item.file, item.offset]
        if offsets[name] != box.offsets:
            raise ConversionError(
                f"{self._path(item.file)} lacks a piece of {printable(name)}: as safetensors, DCP writes "
                "only the last of a rank's pieces. Save it again in DCP's default format."
            )
        start, stop = header[name]["data_offsets"]
        if (tuple(header[name]["shape"]), stop - start) != (box.sizes, item.length):
            raise ValueError(f"a piece of {name} is not as the metadata describes it")
        extent = Extent(self._path(item.file), base + start, item.length)
        if self._folder.remote:
            extent = Extent(extent.path, 0, item.length, self._read(item.file, extent.offset, item.length))
        return in_file(extent, dtype, box.sizes)

    def _listings(self) -> list[str]:
        names = self._folder.names()
        if LISTING in names:
            return [LISTING]
        if not any(re.fullmatch(r"__\d+\.metadata", name) for name in names):
            raise missing(self._path(LISTING))
        ranks = [int(found[1]) for name in names if (found := re.match(r"__(\d+)[._]", name))]
        return [f"__{rank}{LISTING}" for rank in range(max(ranks) + 1)]

    def _add(self, listing: str) -> None:
        path, pickled = self._path(listing), io.BytesIO(self._read(listing, 0, self._size(listing)))
        metadata = Unpickler(pickled, path, (*_CLASSES, *self._records)).load().fields
        items = dict(self._items(path, metadata["storage_data"]))
        self.paths |= metadata.get("planner_data") or {}
        for name, record in metadata["state_dict_metadata"].items():
            described = record.fields
            if "chunks" not in described:
                if name in self.entries:
                    self.repeated[name] = None
                self.entries.setdefault(name, items[name, None])
                continue
            properties = described["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            shape = tuple(described["size"])
            entry = self.entries.setdefault(name, Chunked(shape, dtype))
            for chunk in described["chunks"]:
                box = Box(tuple(chunk.fields["offsets"]), tuple(chunk.fields["sizes"]))
                if (item := items.get((name, box.offsets))) is None or 0 in box.sizes:
                    continue
                if isinstance(entry, Chunked) and entry.shape == shape and box not in entry.chunks:
                    entry.chunks[box] = item
                else:
                    self.repeated[name] = None

    def _items(self, listing: Path, places: dict[Record, Record]) -> Iterable[tuple[tuple[str, Any], Item]]:
        for index, place in places.items():
            where, offset = place.fields, index.fields.get("offset")
            path = named_by(listing, where["relative_path"])
            extensions = tuple(map(str, where.get("transform_descriptors") or ()))
            item = Item(where["relative_path"], where["offset"], where["length"], extensions)
            if item.offset + item.length > self._size(item.file):
                raise CorruptCheckpoint(f"{path} is cut short. Copy it again.", str(path))
            yield (index.fields["fqn"], None if offset is None else tuple(offset)), item

    def _path(self, name: str) -> Path:
        """For a URL it serves only in messages."""
        return Path(self._folder.path(name))

    def _size(self, name: str) -> int:
        if name not in self._sizes:
            # A `Location` follows no link, and a folder that was fetched from elsewhere may be all links.
            self._sizes[name] = (
                self._folder.size(name) if self._folder.remote else self._path(name).stat().st_size
            )
        return self._sizes[name]

    def _read(self, name: str, offset: int, length: int) -> bytes:
        if offset + length > self._size(name):
            raise ValueError("it is cut short")
        if not self._folder.remote:
            with open(self._path(name), "rb") as file:
                file.seek(offset)
                return file.read(length)
        data = memoryview(bytearray(length))
        with contextlib.closing(self._folder.open(name)) as remote:
            return bytes(data[: remote.read_into(offset, data)])


def saved_offsets(metadata: dict[str, str]) -> dict[str, tuple[int, ...]]:
    """Where in its whole tensor each tensor of one of DCP's safetensors files starts."""
    pieces = json.loads(metadata["DCP_SHARDING_INFO"])
    return {name: tuple(piece["saved_offsets"]) for name, piece in pieces.items()}


def check_tiling(name: str, shape: tuple[int, ...], boxes: Collection[Box], folder: str) -> None:
    if not _tiles(shape, sorted(boxes)):
        raise CorruptCheckpoint(
            f"The pieces of {printable(name)} in {folder} do not make up the tensor. "
            "A rank's files may be missing.",
            folder,
        )


def _tiles(shape: tuple[int, ...], boxes: list[Box]) -> bool:
    whole = Box((0,) * len(shape), shape)
    if sum(math.prod(box.sizes) for box in boxes) != math.prod(shape):
        return False
    for index, box in enumerate(boxes):
        if box.intersect(whole) != box:
            return False
        for other in itertools.islice(boxes, index + 1, None):
            if other.offsets[0] >= box.offsets[0] + box.sizes[0]:
                break
            if box.intersect(other):
                return False
    return True
