"""Copying a committed data file into another save."""

from __future__ import annotations

import contextlib

from engines.commit.incremental import EarlierFile
from engines.commit.transaction import Transaction
from engines.compression.codec import Workspace
from engines.format.table import FileRecord
from engines.runtime.memory import round_up
from engines.runtime.workers import Workers
from engines.storage.location import Location

_BLOCK = 4 << 20


def copy_file(transaction: Transaction, source: Location, record: FileRecord, workers: Workers) -> None:
    """The copy is verified, and is compressed as the transaction's ticket says, whatever the original is."""
    extension = record.plain_extension
    sink = transaction.create(record.spec(), extension=None if extension == "safetensors" else extension)
    with contextlib.closing(EarlierFile(source, record, Workspace())) as file:
        blocks = sink.blocks(round_up(_BLOCK, record.chunk))
        workers.each(lambda block, _: sink.write(block[0], file.read(*block)), blocks)
    sink.finish(record.offsets)
