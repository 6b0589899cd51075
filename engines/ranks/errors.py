"""An error on its way from one rank to the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from engines import errors
from engines.errors import CheckpointError

_FIELDS = ("path", "rank", "errno", "missing", "unexpected", "mismatched")


class SentError(NamedTuple):
    kind: str
    """The name of a class in `engines.errors`."""
    text: str
    fields: dict[str, Any]
    rank: int | None = None
    """The rank that raised it. `None` for an error that concerns them all."""
    timed_out: bool = False
    """The ranks that had come gave up waiting for the rest."""

    @classmethod
    def of(cls, error: Exception, rank: int | None = None) -> SentError:
        kind = next((base for base in type(error).__mro__ if base.__module__ == errors.__name__), None)
        if kind is None:
            return cls(CheckpointError.__name__, f"{type(error).__name__}: {error}", {}, rank)
        return cls(kind.__name__, str(error), {k: v for k, v in vars(error).items() if k in _FIELDS}, rank)

    def is_a(self, kind: type[CheckpointError]) -> bool:
        return issubclass(getattr(errors, self.kind), kind)

    def rebuild(self) -> CheckpointError:
        named = self.rank is None or self.fields.get("rank") is not None
        error: CheckpointError = getattr(errors, self.kind)(
            self.text if named else f"On rank {self.rank}: {self.text}"
        )
        vars(error).update(self.fields)
        return error


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:16])) + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
