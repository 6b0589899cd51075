"""Moving a pinned checkpoint out of the way of a new save of its step."""

from __future__ import annotations

import contextlib
import logging

from engines.catalog.leftovers import discard, mark_unfinished
from engines.format import documents, names
from engines.runtime.control import Control
from engines.runtime.memory import round_up
from engines.storage.location import Location

log = logging.getLogger("engines")
_BLOCK = 16 << 20


def set_aside(save: str, folder: Location, aside: Location, control: Control) -> None:
    """Commit the checkpoint in `folder` in `aside` as well. Its files are linked if the storage can."""
    aside.make()
    mark_unfinished(aside, save)
    try:
        for name in folder.names():
            if name.startswith(f"{save}-rank") and not aside.exists(names.MANIFEST):
                aside.delete(name)  # An earlier attempt may have been killed.
                try:
                    aside.link(folder, name, name)
                except OSError:
                    _copy(folder, aside, name, control)
                control.advance()
        aside.sync()
        aside.write(
            names.MANIFEST, folder.read(names.MANIFEST, documents.MAX_BYTES), durable=True, owner=save
        )
        aside.sync()
    finally:
        with contextlib.suppress(OSError):
            discard(aside, save)
    log.warning("%s is being saved again. Its pinned checkpoint is now %s.", folder.path(), aside.path())


def _copy(folder: Location, aside: Location, name: str, control: Control) -> None:
    with contextlib.closing(folder.open(name)) as reader:
        writer = aside.create(name, reader.size, direct=False)
        try:
            buffer = memoryview(bytearray(round_up(_BLOCK, writer.alignment)))
            for offset in range(0, reader.size, len(buffer)):
                block = buffer[: reader.size - offset]
                writer.write(offset, block[: reader.read_into(offset, block)])
                control.advance()
            writer.finish(reader.size)
        except BaseException:
            writer.discard()
            raise
