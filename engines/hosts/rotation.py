"""What holds for a host's own removal of old checkpoints, as it does for retention."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

from engines.catalog.divergence import judge_all, last_finite
from engines.catalog.entries import Entry
from engines.catalog.pins import Pinned
from engines.errors import StorageError, warn

log = logging.getLogger("engines")
_undeletable: set[str] = set()


def is_last_finite(path: str, run: Sequence[Entry]) -> bool:
    """Whether it must stay since those after it have diverged, which is then warned of. Oldest first."""
    saves = {entry.folder.path(): entry.summary for entry in run if entry.summary}
    verdicts = judge_all([*saves.values()])
    if not (verdicts and any(verdicts[-1]) and path in {[*saves][at] for at in last_finite(verdicts)}):
        return False
    warn(f"The run looks diverged ({verdicts[-1]}), so {path} stays as its last finite checkpoint.")
    return True


@contextlib.contextmanager
def removing(path: str) -> Iterator[None]:
    """A checkpoint that cannot be removed stops neither training nor the removal of others."""
    try:
        yield
    except Pinned as error:
        log.info("%s", error)
    except (OSError, StorageError) as error:
        if path not in _undeletable:
            _undeletable.add(path)
            log.warning("%s cannot be removed, and stays. Others are still pruned. %s", path, error)
