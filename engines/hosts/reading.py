"""Reading a folder that another rank, or the writer of a killed job, may still be saving to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from engines.catalog import liveness
from engines.catalog.debris import unfinished_saves
from engines.catalog.entries import Entry, look_at, unreadable
from engines.catalog.liveness import Pulse, polls
from engines.state.stored import map_leaves
from engines.storage.location import Location

MapLocation = str | int | torch.device | dict[str, str] | Callable[[Any, str], Any] | None


def settled(folder: Location, timeout: float) -> Entry | None:
    """What is committed in `folder`, once its live writers have ended."""
    try:
        pulses = [pulse for writers in unfinished_saves(folder).values() for pulse in writers]
        for _ in polls(0.002):
            if not (pulses := [pulse for pulse in pulses if _writing(pulse, timeout)]):
                break
    except OSError as error:
        raise unreadable(folder.path(), error) from error
    return look_at(folder)


def _writing(pulse: Pulse, timeout: float) -> bool:
    pulse.look()
    if not pulse.present or pulse.beat is None or pulse.beat.who.alive() is False:
        return False
    return pulse.silent < liveness.SILENCE_SECONDS and pulse.stalled < timeout


def moved(state: Any, map_location: MapLocation) -> Any:
    """Apply `torch.load`'s argument. A checkpoint records no devices, so all tensors come from `"cpu"`."""
    if callable(map_location):
        probe = map_location(torch.UntypedStorage(0), "cpu")
        device = torch.device("cpu") if probe is None else probe.device
    else:
        where = map_location.get("cpu") if isinstance(map_location, dict) else map_location
        device = torch.device("cpu" if where is None else where)
    copies: dict[int, torch.Tensor] = {}

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and id(leaf) not in copies:
            copies[id(leaf)] = leaf.to(device)
        return copies.get(id(leaf), leaf)

    return state if device.type == "cpu" else map_leaves(state, move)
