"""How an object takes charge of its own saving and loading."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from engines.state.recurring import Memo
from engines.state.restore import LoadContext


@dataclass
class SaveContext:
    """What an object's `checkpoint_state` is told about the save, and may add to it."""

    snapshot: str
    """`eager`, `auto` or `lazy`: how much may be put behind a fence. Blocking engines always get `eager`."""
    parameter_names: Mapping[int, str]
    """By `id()`, the name of each parameter that a module in the state owns."""
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON values for the manifest under this top-level entry, such as a config. Rank 0's are used."""
    before_copy: list[Callable[[], None]] = field(default_factory=list)
    """Called once on the save's thread, before any fenced tensor is copied and while the fences hold."""
    name: str = ""
    """Where the object is in the state, as `LoadContext.name` will have it."""


class Checkpointable(Protocol):
    """Takes precedence over `state_dict` and `load_state_dict`."""

    def checkpoint_state(self, context: SaveContext) -> Any:
        """Return what to store: containers of plain values, tensors, `Sharded`, `Spread` and `PerRank`."""

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        """Plan a load from `saved`, which has a `Stored` in the place of each tensor.

        This must change nothing and run no collective: the load may yet be refused, here or on another
        rank. Reads are asked for through `context`, and everything else goes in `context.after`.
        """


class Recurs(Protocol):
    """ZeRO's objects have this beside `checkpoint_state`. It is private, since only a capture can use it."""

    def _recurring_state(self, context: SaveContext, memo: Memo) -> Any:
        """As `checkpoint_state`, but it may put a `Recurring` in the place of a dict of tensors."""
