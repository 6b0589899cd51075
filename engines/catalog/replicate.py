"""Copying a committed save from a tier to the next location."""

from __future__ import annotations

import contextlib
import threading

from engines.catalog.incremental import EarlierFile
from engines.catalog.ticket import Commit, Ticket
from engines.errors import SaveFailed
from engines.format import names, table
from engines.storage.memory import round_up
from engines.workers import Workers

_BLOCK = 8 << 20


def replicate(ticket: Ticket, commit: Commit, *, threads: int = 4) -> Commit:
    """Copy this rank's files, verified, to `ticket.onward`, and commit there by the usual protocol.

    Every rank must do so for the same save, at about the same time.
    """
    if ticket.onward is None:
        raise SaveFailed("the save has no further location to be copied to")
    folder, buffers = ticket.folder, threading.local()
    with (
        ticket.onward.begin() as transaction,
        Workers(threads, "replicate", background=True) as workers,
    ):
        name = names.table_file(ticket.id, ticket.rank)
        records = table.decode(folder.read(name, commit.part.table_size + 1), commit.part, folder.path(name))
        for spec, record in zip(ticket.files, records.files, strict=True):
            extension = record.name.rpartition(".")[2]
            sink = transaction.create(spec, extension=None if extension == "safetensors" else extension)
            step = round_up(_BLOCK, sink.alignment)
            with contextlib.closing(EarlierFile(folder, record, buffers)) as file:
                workers.each(
                    lambda at, lane: sink.write(at, file.read(at, min(step, file.size - at))),  # noqa: B023
                    range(0, record.size, step),
                )
            sink.finish(record.offsets)
        return transaction.commit()
