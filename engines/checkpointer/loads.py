"""Where a front door's loads meet its saves."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator, MutableMapping
from typing import Any

from engines.config import CheckpointConfig
from engines.loading.loader import StateLoader
from engines.saving.request import check_state
from engines.saving.run import await_all_copies, await_saves_in
from engines.saving.saver import Saver
from engines.state.changes import Changes
from engines.state.interrupted_steps import note_loaded
from engines.storage.location import Location


@contextlib.contextmanager
def loading(
    saver: Saver,
    config: CheckpointConfig,
    state: MutableMapping[Any, Any],
    folder: Location | None = None,
    *,
    strict: bool,
    optional: Collection[Any],
    changes: Changes,
) -> Iterator[StateLoader]:
    """Saves in flight end first, and later ones learn what was loaded and what was found damaged."""
    check_state(state, MutableMapping)
    optional = (optional,) if isinstance(optional, str) else tuple(optional)
    loader = StateLoader(saver.team, config, state, strict=strict, optional=optional, changes=changes)
    saver.queue.drain()
    await_all_copies()
    # Only now, since `saver.team` may have brought in the fallback engine, with another tier or none.
    for location in saver.places.locations(folder):
        await_saves_in(location.path())
    started = time.perf_counter()
    try:
        yield loader
    finally:
        saver.places.damaged |= loader.damaged
    if loader.overwritten:
        saver.places.has_loaded = True
        note_loaded(state)
    if loader.summary is not None:
        saver.note_load(loader.summary, time.perf_counter() - started)
    saver.renames.loaded(state, changes.rules)
    saver.base = saver.base or loader.base
    if saver.frozen is not None:
        saver.frozen.loaded(loader.loaded)
        saver.frozen.observe_state(state, loader.team.rank)
