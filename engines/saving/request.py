"""The arguments of one save, and their checks."""

from __future__ import annotations

import math
import operator
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from engines.errors import CheckpointError, SaveFailed
from engines.format.documents import MAX_DEPTH, MAX_VALUES, dump, too_deep
from engines.saving.handle import SaveHandle
from engines.storage.location import Location
from engines.trees import items_of, unfold

_MOST_METRIC_BYTES = 1 << 18


@dataclass
class SaveRequest:
    """Either a `step` of the saver's directory, or a `folder` of its own."""

    state: Any
    _: KW_ONLY
    step: int | None = None
    folder: Location | None = None
    metrics: Mapping[str, Any] | None = None
    notes: Mapping[str, Mapping[str, Any]] | None = None
    partial: bool = False
    on_commit: Callable[[SaveHandle], object] | None = None
    follows: int = 0
    """A sequence number that the save must exceed. Only rank 0's counts."""
    stopping: bool = False
    """This rank was told to stop. Once the ranks have agreed, whether any was."""
    nan_tensors: int = 0
    inf_tensors: int | None = None
    """As in the summary. Both are known once the ranks have agreed."""
    started: float = field(default_factory=time.perf_counter)

    def check(self) -> None:
        """Called within the ranks' exchange, so that one rank's mistake is raised on all."""
        if self.folder is None:
            check_state(self.state, Mapping)
            self.state = dict(self.state)
        elif not self.folder.remote and os.path.isfile(path := self.folder.path()):
            problem = "is a file, and a checkpoint is a folder. Remove it, or choose another name."
            raise SaveFailed(f"{path} {problem}", 0, path)
        self.partial = bool(self.partial)
        if unfold((self.state, self.notes), items_of, MAX_VALUES)[0] > MAX_VALUES:
            raise SaveFailed(
                f"The state could never be loaded: it has more than the limit of {MAX_VALUES:,} values, "
                "counting a list or dict each time that it appears. Keep large values in tensors or arrays."
            )
        if too_deep(self.notes):
            raise SaveFailed(f"notes are nested deeper than the limit of {MAX_DEPTH}.")
        try:
            dump({key: dict(note) for key, note in (self.notes or {}).items()})
        except (TypeError, ValueError, AttributeError) as error:
            raise SaveFailed(f"notes must be a dict of JSON objects: {error}.") from None
        try:
            self.metrics = {str(name): _number(value) for name, value in (self.metrics or {}).items()}
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise SaveFailed(f"metrics must map names to numbers: {error}.") from None
        if len(dump(self.metrics)) > _MOST_METRIC_BYTES:
            raise SaveFailed(f"There are too many metrics ({len(self.metrics)}). Put them in the state.")


def _number(value: Any) -> float | None:
    number = float(value.detach() if isinstance(value, torch.Tensor) else value)
    return number if math.isfinite(number) else None


def check_step(step: Any) -> int:
    try:
        number = -1 if isinstance(step, bool) else operator.index(step)
    except TypeError:
        number = -1
    if not 0 <= number < 1 << 63:
        shown = repr(step) if isinstance(step, int | float | str | None) else f"a {type(step).__name__}"
        raise CheckpointError(f"The step must be a whole number from 0 up, not {shown}.")
    return number


def check_state(state: object, kind: type) -> None:
    if not isinstance(state, kind):
        found = type(state).__name__
        raise CheckpointError(f'The state must be a dict, such as {{"model": model}}, not a {found}.')
