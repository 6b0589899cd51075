"""How the script has changed since the save, and what a load has done about it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engines.errors import ConfigError
from engines.state.renaming import Rename as Rename
from engines.state.renaming import Renaming, Rules

OptimizerSettings = Literal["saved", "live"]
Shape = tuple[int, ...]


class Changes:
    """The arguments of a load that say what has changed."""

    def __init__(
        self,
        rename: Rename | None = None,
        resize: bool = False,
        optimizer_settings: OptimizerSettings = "saved",
    ) -> None:
        if type(resize) is not bool:
            raise ConfigError(f"resize is {resize!r}, but it must be True or False.")
        if optimizer_settings not in ("saved", "live"):
            raise ConfigError(
                f'optimizer_settings is {optimizer_settings!r}, but it must be "saved" or "live".'
            )
        self.rules = None if rename is None or rename == {} else Rules(rename)
        self.resize, self.live_settings = resize, optimizer_settings == "live"

    def __bool__(self) -> bool:
        return self.rules is not None or self.resize or self.live_settings


class Report(NamedTuple):
    """As in `LoadResult`."""

    renamed: dict[str, str]
    resized: dict[str, tuple[Shape, Shape]]
    regrouped: dict[str, list[list[int]]]
    kept_settings: list[str]
    rescheduled: dict[str, int]

    @classmethod
    def of_all(cls, ranks: list[Report]) -> Report:
        return cls(
            {key: value for own in ranks for key, value in own.renamed.items()},
            {key: value for own in ranks for key, value in own.resized.items()},
            {key: value for own in reversed(ranks) for key, value in own.regrouped.items()},
            list(dict.fromkeys(key for own in ranks for key in own.kept_settings)),
            {key: value for own in reversed(ranks) for key, value in own.rescheduled.items()},
        )


class FormerName(NamedTuple):
    """A parameter's key in a module, which is at the dotted path `module` in the state."""

    module: str
    live: str
    saved: str | None


class Regrouping(NamedTuple):
    sources: list[list[int]]
    """For each live group, the saved groups that its parameters were in."""
    saved_count: int
    lacks_rates: bool
    """The checkpoint has no one learning rate for some live group."""


@dataclass
class Adaptation:
    """What the parts of one load's plan tell each other: modules their optimizers, and those schedulers."""

    changes: Changes = field(default_factory=Changes)
    renaming: Renaming | None = None
    report: Report = field(default_factory=lambda: Report({}, {}, {}, [], {}))
    former_names: dict[int, list[FormerName]] = field(default_factory=dict)
    """By `id()` of a parameter. A tied one has several."""
    saved_shapes: dict[Hashable, Shape] = field(default_factory=dict)
    """By identity, of the live tensors that are resized."""
    regroupings: dict[int, Regrouping] = field(default_factory=dict)
    """By `id()` of an optimizer's `param_groups`, which its wrappers share."""
    has_settings: bool = False
    """Whether the load has met an optimizer or a scheduler."""

    def live_name(self, saved: str) -> str:
        """Of a tensor in the checkpoint."""
        owner, _, key = saved.rpartition("/")
        renamed = self.report.renamed
        return f"{renamed[owner]}/{key}" if owner in renamed else renamed.get(saved, saved)
