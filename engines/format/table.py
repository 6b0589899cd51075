"""A rank's piece table: its data files, their checksums, what lies where in them, and its `PerRank` state."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter

from engines.format import names
from engines.format.checksums import MAX_CHUNK, MIN_CHUNK, SUM_SIZE, digest
from engines.format.documents import Count, Items, Shape, damaged, dump, members, parse
from engines.format.manifest import Part, check_tensor
from engines.format.regions import Region


class FileSpec(NamedTuple):
    """A data file as planned: small, and free of torch, so that it can be sent to another process."""

    slot: int
    """Its place among this rank's files."""
    size: int
    offsets: Sequence[int]
    """Where each piece starts."""
    pieces: bytes
    """The `pieces` of its `FileRecord`, from `encode_pieces`."""


@dataclass(frozen=True)
class Frames:
    """How a compressed file is stored. The lists have an item for each frame, in the plain file's order."""

    compressor: Annotated[str, Field(pattern=f"^{names.COMPRESSOR}$")]
    package: str
    """The one that provided the compressor."""
    extension: Annotated[str, Field(pattern=f"^{names.EXTENSION}$")]
    """That of the plain file."""
    size: Annotated[Count, Field(ge=MIN_CHUNK, le=MAX_CHUNK)]
    """The plain bytes in each frame but the last."""
    starts: Items[Count]
    lengths: Items[Count]
    sums: Annotated[str, Field(pattern=r"^[0-9a-f]*$")]
    """Of the frames as they are stored."""

    def sum_of(self, index: int) -> str:
        return self.sums[2 * SUM_SIZE * index : 2 * SUM_SIZE * (index + 1)]


@dataclass(frozen=True)
class FileRecord:
    """A data file as written. Its size, checksums and offsets are those of the plain bytes."""

    name: Annotated[str, Field(pattern=f"^{names.DATA_FILE}$")]
    size: Count
    chunk: Annotated[Count, Field(ge=MIN_CHUNK, le=MAX_CHUNK)]
    sums: Annotated[str, Field(pattern=r"^[0-9a-f]*$")]
    offsets: Items[Count]
    pieces: Items[tuple[str, Count, Count, tuple[Shape, Shape] | None]]
    """The tensor's name and the piece's region: start, stop and box."""
    frames: Frames | None = None

    @property
    def stored_size(self) -> int:
        return self.size if self.frames is None else sum(self.frames.lengths)

    def stored_size_of(self, offset: int, length: int) -> int:
        """How many stored bytes hold that range."""
        if self.frames is None:
            return length
        step = self.frames.size
        return sum(self.frames.lengths[offset // step : -(-(offset + length) // step)])

    @property
    def plain_extension(self) -> str:
        return names.extension_of(self.name) if self.frames is None else self.frames.extension

    def spec(self) -> FileSpec:
        """The plan for a copy of this file."""
        return FileSpec(names.slot_of(self.name), self.size, self.offsets, dump(self.pieces))

    def sums_of(self, offset: int, length: int) -> bytes:
        """The stored sums of the chunks in a range that starts at a chunk's start."""
        first, last = offset // self.chunk, -(-(offset + length) // self.chunk)
        return bytes.fromhex(self.sums[2 * SUM_SIZE * first : 2 * SUM_SIZE * last])


@dataclass(frozen=True)
class Table:
    files: Items[FileRecord]
    tensors: Items[tuple[str, str, Shape]]
    """The tensors of this rank's `PerRank` state: name, dtype and shape."""
    values: dict[str, Any]
    """The tree of each `PerRank` entry, by name."""


_TABLE = TypeAdapter(Table)


def encode_pieces(pieces: Iterable[tuple[str, Region]]) -> bytes:
    """Each piece is given by its tensor's name and its region."""
    return dump([(name, *region) for name, region in pieces])


def first_piece(spec: FileSpec) -> tuple[str, int, int]:
    """The tensor's name, the start and the stop of a file's first piece."""
    name, start, stop, _ = json.loads(spec.pieces)[0]
    return name, start, stop


def encode_per_rank(*, tensors: Sequence[Any], values: Mapping[str, Any]) -> bytes:
    """All of a table but its files."""
    return members(tensors=tensors, values=values)


def per_rank_of(data: bytes) -> bytes:
    """The `per_rank` that a table was encoded from, which is its last line."""
    return data.removesuffix(b"}\n").rpartition(b"\n")[2]


def encode_file(
    spec: FileSpec, name: str, size: int, chunk: int, sums: bytes, frames: Frames | None = None
) -> bytes:
    more = {} if frames is None else {"frames": vars(frames)}
    described = members(name=name, size=size, chunk=chunk, sums=sums.hex(), **more)
    return b'{%s,"offsets":%s,"pieces":%s}' % (described, dump(spec.offsets), spec.pieces)


def encode(files: Sequence[bytes], per_rank: bytes) -> bytes:
    """`files` come from `encode_file`, and `per_rank` from `encode_per_rank` or `per_rank_of`."""
    return b'{"files":[%s],\n%s}\n' % (b",\n".join(files), per_rank)


def part_for(rank: int, data: bytes, files: Iterable[tuple[int, Frames | None]]) -> Part:
    """The receipt for the table `data`. `files` has the plain size and the frames of each data file."""
    stored, compressor = 0, None
    for size, frames in files:
        stored += size if frames is None else sum(frames.lengths)
        compressor = compressor if frames is None else frames.compressor
    return Part(rank, len(data), digest(data), stored, compressor)


def check(data: bytes, part: Part, path: str) -> None:
    if len(data) != part.table_size or digest(data) != part.table_digest:
        raise damaged(path, "it does not match its checksum")


def decode(data: bytes, part: Part, path: str) -> Table:
    check(data, part, path)
    table = parse(data, _TABLE, path)
    for file in table.files:
        if file.chunk & (file.chunk - 1) or len(file.sums) != 2 * SUM_SIZE * -(-file.size // file.chunk):
            raise damaged(path, f"its checksums do not cover {file.name}")
        if len(file.offsets) != len(file.pieces):
            raise damaged(path, f"its offsets are not those of the pieces of {file.name}")
        if file.frames is not None and not _make_up(file.frames, file):
            raise damaged(path, f"its frames do not make up {file.name}")
    if len({file.name for file in table.files}) != len(table.files):
        raise damaged(path, "it lists a file twice")
    for tensor in table.tensors:
        check_tensor(*tensor, path)
    return table


def _make_up(frames: Frames, file: FileRecord) -> bool:
    """They must fill the stored file with no overlap, or a few bytes could stand for a huge one."""
    count, reached = -(-file.size // frames.size), 0
    if frames.size % file.chunk or len(frames.sums) != 2 * SUM_SIZE * count:
        return False
    if not len(frames.starts) == len(frames.lengths) == count:
        return False
    for start, length, index in sorted(zip(frames.starts, frames.lengths, range(count), strict=True)):
        if start != reached or not 0 < length <= min(frames.size, file.size - index * frames.size):
            return False
        reached += length
    return True
