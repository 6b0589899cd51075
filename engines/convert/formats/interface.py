"""What every writer of a foreign format is given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.convert.containers.lazy import Meter
from engines.convert.errors import ConversionError
from engines.convert.formats.saved_dicts import is_state_dict
from engines.errors import printable
from engines.state.stored import Stored


@dataclass(frozen=True)
class Export:
    state: dict[Any, Any]
    """The checkpoint's tree, with `Lazy` tensors."""
    notes: dict[str, Any]
    """The model's."""
    omitted: dict[str, Stored]
    """The model's weights that `trainable_only` left out."""
    out: Path
    meter: Meter
    max_shard_size: int | None
    prefix: str | None
    safetensors: bool
    sharded: bool

    def model(self, *, whole: bool = True) -> dict[str, Any]:
        if whole and self.omitted:
            raise ConversionError(
                f"This trainable_only checkpoint lacks {printable(', '.join(self.omitted))}. "
                "Load it onto its base model and save that whole, or export what there is to torch."
            )
        if not is_state_dict(self.state.get("model")):
            raise ConversionError(
                f"The checkpoint has no weights under 'model'. Its keys are {printable(list(self.state))}. "
                "Name the model's with model= (--model)."
            )
        return dict(self.state["model"])
