"""Reading a record that is kept in files with ever new names.

Its writer puts a new file in place and then removes those that it has taken in. So no name is written twice,
no cache serves an old version, and two writers at once lose nothing. Readers merge what they find.
"""

from __future__ import annotations

import contextlib
import re

from engines.catalog.entries import in_parallel, names_in, unreadable
from engines.errors import StorageError
from engines.format import documents
from engines.runtime.waiting import polls
from engines.storage.location import Location

_PATIENCE_SECONDS = 30.0


def read_all(
    folder: Location, pattern: re.Pattern[str], listing: list[str] | None = None
) -> dict[str, bytes]:
    """The files of such names, in the order of those. `listing` is a recent one of the folder."""
    waits = polls(0.001)
    while next(waits) < _PATIENCE_SECONDS:
        listing = names_in(folder) if listing is None else listing
        # A filesystem lists in no order, so one pass can miss both a file and the one that replaces it.
        files = sorted(set(filter(pattern.fullmatch, listing + ([] if folder.remote else names_in(folder)))))
        try:
            with contextlib.suppress(FileNotFoundError):
                found = in_parallel(folder, lambda name: folder.read(name, documents.MAX_BYTES), files)
                return dict(zip(files, found, strict=True))
        except OSError as error:
            raise unreadable(folder.path(), error) from error
        listing = None
    raise StorageError(f"The records in {folder.path()} are replaced faster than they can be read.")
