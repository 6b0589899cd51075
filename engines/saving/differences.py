"""What it means when a value differs by rank. Each rank gets its own back in any case."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence

from engines.errors import printable, warn
from engines.state.capture import Capture, Holder
from engines.state.sharded import Sharded
from engines.torch_private import EXTRA_STATE_KEY

Digests = dict[int, str]
"""For each group of ranks that this rank is in, a digest of what that group holds in common."""
_LISTED = 5


class Concern(enum.IntEnum):
    NONE = 0
    """The next step gives every rank rank 0's, so a reader that does the same has misread nothing."""
    EXPECTED = 1
    DRIFT = 2
    """It ought to be equal, and the user is warned."""


def disagree(ranks: Iterable[Digests]) -> bool:
    first: Digests = {}
    return any(first.setdefault(group, value) != value for own in ranks for group, value in own.items())


def concern_about_value(capture: Capture, name: str) -> Concern:
    """Also of a tensor whose shape or dtype differs."""
    holder, leaf = capture.holder_of(name), capture.tensors.get(name)
    if holder is Holder.MODULE and isinstance(leaf, Sharded) and not leaf.first_holder:
        return Concern.EXPECTED if EXTRA_STATE_KEY in name else Concern.DRIFT
    own = holder in (Holder.OBJECT, Holder.MODULE, Holder.BROADCASTER)
    return Concern.EXPECTED if own and "param_groups" not in name else Concern.DRIFT


def concern_about_tensor(capture: Capture, name: str, *, once_equal: bool) -> Concern:
    leaf, holder = capture.tensors[name], capture.holder_of(name)
    if name in capture.plain or EXTRA_STATE_KEY in name:
        return concern_about_value(capture, name)
    if isinstance(leaf, Sharded) and leaf.first_holder:
        return Concern.NONE if holder is Holder.BROADCASTER else Concern.EXPECTED
    # An object may hold a model's state dict, whose weights look like this.
    is_matrix = leaf.dtype.is_floating_point and len(leaf.shape) > 1
    if holder is Holder.OBJECT and not (is_matrix and (once_equal or name.endswith(("/weight", ".weight")))):
        return concern_about_value(capture, name)
    return Concern.DRIFT


def warn_of_drift(names: Sequence[str]) -> None:
    more = f" and {len(names) - _LISTED} more" if names[_LISTED:] else ""
    warn(
        f"{printable(', '.join(names[:_LISTED]), 600)}{more}: not the same on all ranks. Each rank's is "
        "saved and comes back to it, but another world size and an export get rank 0's. If these ought to be "
        "equal, the ranks have drifted apart. If not, wrap them in engines.PerRank."
    )
