"""The manifest, whose presence commits a checkpoint.

It is one JSON object. Its first line holds the checksums and the version, and its second the summary, so
that a listing reads and verifies only those two.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import Field, StrictBool, TypeAdapter

from engines.errors import UnsupportedVersion, printable
from engines.format import documents, features, names
from engines.format.checksums import digest
from engines.format.documents import MAX_RANKS, Count, Items, Rank, Shape, damaged, dump, members, parse
from engines.format.dtypes import DTYPES
from engines.format.tree import Path

VERSION = 2
"""The newest that is read. Only a checkpoint that requires a feature is written with it."""
MAX_HEAD = 1 << 20
_USUAL_HEAD = 8192

_FIRST_LINE = re.compile(
    rb'\{"checksum":"([0-9a-f]{16})",("summary_checksum":"([0-9a-f]{16})",("version":([0-9]{1,9}),\n))'
)
# Only among the first plain members: further on, "version" may be a key of the saved state.
_ANY_VERSION = re.compile(rb'\s*\{[\w\s":,.-]{0,400}?"version"\s*:\s*([0-9]{1,9})\s*[,}]')
_LEFT_OUT = {"requires": (), "nan_tensors": 0, "inf_tensors": None, "compression": None, "stored_bytes": None}
"""The values at which these fields of a summary are not written."""
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


@dataclass(frozen=True)
class Summary:
    id: Annotated[str, Field(pattern=f"^{names.SAVE_ID}$")]
    step: Count | None
    created: Annotated[float, Field(ge=0, lt=1e11)]
    """Seconds since the epoch."""
    engine: str
    world_size: Annotated[Count, Field(ge=1, le=MAX_RANKS)]
    tensor_bytes: Count
    metrics: dict[str, float | None] = field(default_factory=dict)
    """A metric that was not finite is `None`."""
    writer: dict[str, str] = field(default_factory=dict)
    """The user, the host, and the versions of this library and of torch."""
    partial: StrictBool = False
    """Imported from a source that lacks some state, so a load only warns of what is missing."""
    ranks: Items[Rank] | None = None
    """On node-local disks, the ranks whose files are in this folder. `None` if all are."""
    requires: Annotated[tuple[str, ...], Field(fail_fast=True)] = ()
    """The features of format version 2 that a reader must know, by name."""
    nan_tensors: Count = 0
    """How many tensors had a NaN among their sampled elements."""
    inf_tensors: Count | None = None
    """How many had an infinity, leaving out those of one element. `None` if the writer did not look."""
    compression: str | None = None
    """The compressor's name, if any data file in this folder is compressed."""
    stored_bytes: Count | None = None
    """In that case, the size of those data files as they are stored."""

    @property
    def version(self) -> int:
        return 2 if self.requires else 1

    @property
    def sequence(self) -> int:
        return names.sequence_of(self.id)


class Part(NamedTuple):
    """What one rank wrote: the size and checksum of its piece table, and the size of its data files."""

    rank: Rank
    table_size: Count
    table_digest: Digest
    data_size: Count
    """As they are stored."""
    compressor: str | None = None
    """Only in a receipt. A manifest has it in its summary."""


@dataclass(frozen=True)
class ByRank:
    """What was found to differ by rank. The manifest has the lowest rank's, and the union of the keys."""

    values: Items[Path] = field(default_factory=list)
    """The nodes of which a piece table may have the rank's own version."""
    keys: Items[tuple[Path, Items[str]]] = field(default_factory=list)
    """Dicts, each with the keys that some rank lacked. A piece table lists all that its rank had."""
    tensors: Items[str] = field(default_factory=list)


@dataclass(frozen=True)
class Manifest:
    summary: Summary
    parts: Items[Part]
    tensors: Items[tuple[str, str, Shape, Count]]
    """Name, dtype, shape, and index into `spans`."""
    spans: Items[Items[tuple[Rank, Count, Count]]]
    """Each rank that wrote pieces of a tensor, with the flat range of the tensor that they lie within."""
    aliases: dict[str, Items[str]]
    omitted: Items[tuple[str, str, Shape, Digest, Digest]]
    """Frozen tensors that were left out: name, dtype, shape, and fingerprints, exact and in bfloat16."""
    notes: dict[str, dict[str, Any]]
    tree: Any
    by_rank: ByRank = field(default_factory=ByRank)


@dataclass(frozen=True)
class _Head:
    summary: Summary


@dataclass(frozen=True)
class _Parts:
    parts: Annotated[list[Part], Field(min_length=1, fail_fast=True)]


@dataclass(frozen=True)
class _Requirements:
    requires: Items[str] = field(default_factory=list)


@dataclass(frozen=True)
class _AnyHead:
    """All that is sure to be readable in a summary whose features may be unknown."""

    summary: _Requirements


_HEAD, _ANY_HEAD, _MANIFEST = TypeAdapter(_Head), TypeAdapter(_AnyHead), TypeAdapter(Manifest)
_PARTS = TypeAdapter(_Parts)


def encode_index(*, tensors: Sequence[Any], spans: Sequence[Any], aliases: Mapping[str, Any]) -> bytes:
    """The fields that stay the same for as long as the state keeps its form, to be encoded once."""
    return members(tensors=tensors, spans=spans, aliases=aliases)


def encode_body(
    index: bytes,
    *,
    omitted: Sequence[Any],
    notes: Mapping[str, Any],
    tree: Any,
    by_rank: ByRank | None = None,
) -> bytes:
    """All of a manifest but its summary and parts. `index` comes from `encode_index`."""
    more = {"by_rank": vars(by_rank)} if by_rank not in (None, ByRank()) else {}
    return b"%s,\n%s,\n%s" % (index, members(omitted=omitted, notes=notes, **more), members(tree=tree))


def body_of(data: bytes) -> bytes:
    """The body that a manifest was encoded from. It follows the lines of checksums, summary and parts."""
    return data.split(b"\n", 3)[3].removesuffix(b"}\n")


def as_stored(summary: Summary, parts: Sequence[Part]) -> Summary:
    """With what the ranks' receipts say about compression, which under `auto` nobody knew before."""
    used = ", ".join(sorted({part.compressor for part in parts if part.compressor}))
    requires = set(summary.requires) - {features.COMPRESSION} | ({features.COMPRESSION} if used else set())
    return dataclasses.replace(
        summary,
        requires=tuple(sorted(requires)),
        compression=used or None,
        stored_bytes=sum(part.data_size for part in parts) if used else None,
    )


def encode(summary: Summary, parts: Sequence[Part], body: bytes) -> bytes:
    """`body` comes from `encode_body` or `body_of`."""
    fields = dataclasses.asdict(summary)
    for name, default in _LEFT_OUT.items():
        if fields[name] == default:
            del fields[name]
    head = b'"version":%d,\n"summary":%s,\n' % (summary.version, dump(fields))
    listed = dump([part[:4] for part in parts])
    rest = b'"summary_checksum":"%s",%s"parts":%s,\n%s}\n' % (digest(head).encode(), head, listed, body)
    return b'{"checksum":"%s",%s' % (digest(rest).encode(), rest)


def read_summary(read: Callable[[int], bytes], path: str) -> Summary:
    """Reads little more than the summary. `read` gives at most that many bytes from the manifest's start."""
    head = read(_USUAL_HEAD)
    if len(head) == _USUAL_HEAD and head.count(b"\n") < 2:
        head = read(MAX_HEAD)
    return decode_summary(head, path)


def decode_summary(data: bytes, path: str) -> Summary:
    """`data` is the manifest's start, with at least its first two lines."""
    first = _FIRST_LINE.match(data)
    if first is None:
        claimed = _ANY_VERSION.match(data[:4096])
        # With a trace of our checksums, a version that we read is damage. With none, it is another's file.
        if claimed and int(claimed[1]) > (VERSION if b"checksum" in claimed[0] else 1):
            raise _newer(path, int(claimed[1]))
        raise damaged(path, "it does not start as a manifest does")
    version, line = int(first[5]), data[first.end() : data.find(b"\n", first.end(), MAX_HEAD) + 1]
    for written in range(1, VERSION + 1):
        if digest(b'"version":%d,\n%s' % (written, line)) == first[3].decode():
            if first[5] != b"%d" % written:
                raise damaged(path, "its version is not the one that was written")
            return _parse_summary(b"{%s}" % line.removesuffix(b",\n"), version, path)
    if version > VERSION:
        raise _newer(path, version)
    raise damaged(path, "its summary does not match its checksum")


def _parse_summary(head: bytes, version: int, path: str) -> Summary:
    if version > 1 and (unknown := set(parse(head, _ANY_HEAD, path).summary.requires) - features.KNOWN):
        raise UnsupportedVersion(
            f"{path} has format version {version} and requires {printable(', '.join(sorted(unknown)))}, "
            "which this zero-ckpt does not know. Upgrade zero-ckpt to load it."
        )
    summary = parse(head, _HEAD, path).summary
    if summary.version != version:
        raise damaged(path, "its version does not fit the features that it requires")
    return summary


def _verify(data: bytes, path: str) -> Summary:
    summary = decode_summary(data, path)
    first = _FIRST_LINE.match(data)
    if first is None or digest(memoryview(data)[first.start(2) :]) != first[1].decode():
        raise damaged(path, "it does not match its checksum")
    return summary


def decode_parts(data: bytes, path: str) -> tuple[Summary, list[Part]]:
    """For copying a save: verifies the whole manifest, but leaves its large body unparsed."""
    summary = _verify(data, path)
    return summary, parse(b"{%s}" % data.split(b"\n", 3)[2].removesuffix(b","), _PARTS, path).parts


def decode(data: bytes, path: str) -> Manifest:
    summary = _verify(data, path)
    manifest = parse(data, _MANIFEST, path)
    if manifest.summary != summary:
        raise damaged(path, "it has two summaries")
    if documents.too_deep(manifest.notes):
        raise damaged(path, f"its notes are nested deeper than the limit of {documents.MAX_DEPTH}")
    if len(manifest.parts) != (summary.world_size if summary.ranks is None else len(summary.ranks)) or any(
        part.rank != rank or rank >= summary.world_size
        for part, rank in zip(manifest.parts, summary.ranks or range(summary.world_size), strict=False)
    ):
        raise damaged(path, "its parts are not those of its ranks")
    for name, dtype, shape, span in manifest.tensors:
        check_tensor(name, dtype, shape, path)
        if span >= len(manifest.spans):
            raise damaged(path, f"tensor {printable(name)} has no pieces")
    for name, dtype, shape, _, _ in manifest.omitted:
        check_tensor(name, dtype, shape, path)
    if any(rank >= summary.world_size for span in manifest.spans for rank, _, _ in span):
        raise damaged(path, "it places pieces on a rank that did not exist")
    return manifest


def check_tensor(name: str, dtype: str, shape: tuple[int, ...], path: str) -> None:
    if dtype not in DTYPES:
        raise damaged(path, f"tensor {printable(name)} has the unknown dtype {printable(dtype)}")
    if math.prod(filter(None, shape)) > (limit := documents.MAX_ELEMENTS):
        raise damaged(path, f"tensor {printable(name)} exceeds the limit of {limit:,} elements")


def _newer(path: str, version: int) -> UnsupportedVersion:
    return UnsupportedVersion(
        f"{path} has format version {version}, in a form that is newer than this zero-ckpt reads. "
        "Upgrade zero-ckpt to load it."
    )
