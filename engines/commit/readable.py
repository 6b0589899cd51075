"""Checks that a reader would accept what an engine wrote. They make no request to an object store."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

from engines.commit.spec import SaveSpec
from engines.errors import CorruptCheckpoint, SaveFailed, printable
from engines.format import manifest, names, table
from engines.format.documents import damaged
from engines.format.manifest import Part
from engines.format.table import FileRecord, FileSpec

# These write the planned layout through the sink, which has checked it, and change nothing on the ticket.
_AS_PLANNED = ("fast", "pinned", "decoupled")


def check_part(ticket: SaveSpec, data: bytes, part: Part) -> None:
    """`data` is this rank's piece table, and its data files are finished."""
    if ticket.summary.engine in _AS_PLANNED:
        return
    folder = ticket.folder
    with _refusing():
        records = table.decode(data, part, folder.path(names.table_file(ticket.id, ticket.rank))).files
        for spec, record in zip(ticket.files, records, strict=True):
            path = folder.path(record.name)
            _check_layout(spec, record, path)
            if not folder.remote and (os.path.islink(path) or folder.size(record.name) != record.stored_size):
                raise damaged(path, "it was changed after it had been finished")


def check_manifest(ticket: SaveSpec, data: bytes) -> None:
    if ticket.summary.engine not in _AS_PLANNED:
        with _refusing():
            manifest.decode(data, ticket.folder.path(names.MANIFEST))


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except CorruptCheckpoint as error:
        message = f"no reader could load what the engine wrote. {error} Report this to the engine's authors"
        raise SaveFailed(message, path=error.path) from None


def _check_layout(planned: FileSpec, record: FileRecord, path: str) -> None:
    """A reader wants each piece's bytes as they are, in order, and aligned to their element's size."""
    written = record.spec()
    if written.pieces != planned.pieces and json.loads(written.pieces) != json.loads(planned.pieces):
        raise damaged(path, "it lists other pieces than those that were planned for it")
    if (written.size, list(written.offsets)) == (planned.size, list(planned.offsets)):
        return
    # The plan has no gaps, so it tells each piece's length.
    ends, reached = [*planned.offsets[1:], planned.size], 0
    for (name, start, stop, _), offset, begin, end in zip(
        record.pieces, record.offsets, planned.offsets, ends, strict=False
    ):
        if start == stop:
            continue
        if (
            offset < reached
            or offset % ((end - begin) // (stop - start))
            or offset + end - begin > record.size
        ):
            raise damaged(
                path,
                f"the {end - begin:,} bytes of {printable(name)} cannot start at byte {offset:,} of "
                f"{record.size:,}. Pieces must be stored uncompressed, in order and aligned",
            )
        reached = offset + end - begin
