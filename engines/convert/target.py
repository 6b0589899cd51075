"""What every writer of a foreign format is given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.convert.errors import ConversionError
from engines.convert.lazy import Meter
from engines.convert.source import is_state_dict
from engines.errors import printable


@dataclass(frozen=True)
class Export:
    state: dict[Any, Any]
    """The checkpoint's tree, with `Lazy` tensors."""
    notes: dict[str, Any]
    """The model's."""
    out: Path
    meter: Meter
    max_shard_size: int | None
    prefix: str | None
    safetensors: bool
    sharded: bool

    @property
    def model(self) -> dict[str, Any]:
        if not is_state_dict(self.state.get("model")):
            raise ConversionError(
                f"The checkpoint has no model's weights under 'model'. Its keys are {printable(list(self.state))}. "
                "Name the model's with model= (--model)."
            )
        return dict(self.state["model"])
