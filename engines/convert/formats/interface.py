"""What a format registers under `zero_ckpt.formats`, and what its functions are given.

An exporter's tensors are `Computed`, and are read when it calls `compute()`. An importer may give either
those or plain tensors.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeGuard

import torch

from engines.convert.containers.lazy import Lazy, Meter
from engines.convert.containers.own_checkpoint import InnerTensors
from engines.convert.errors import ConversionError
from engines.errors import printable
from engines.state import tokenizers
from engines.state.stored import Stored
from engines.torch_private import EXTRA_STATE_KEY

GivenConfig = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Source:
    """The path to import from, with the options of `import_checkpoint`."""

    path: Path
    model: str | None = None
    optimizer: str | None = None
    prefix: str | None = None
    weights_only: bool = False
    ignore_classes: Collection[str] = ()
    resources: ExitStack = field(default_factory=ExitStack)
    """For what must stay open until the tensors have been read."""

    @property
    def names_parts(self) -> bool:
        return self.model is not None or self.optimizer is not None


@dataclass
class Imported:
    """What an importer has read, for the core to save as a checkpoint."""

    state: dict[Any, Any]
    """Under this library's top-level keys: `model`, and perhaps `optimizer`, `scheduler` and others."""
    step: int | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    """The model's."""
    lacks: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    unused: dict[str, Any] = field(default_factory=dict)
    """Weights that the model has no place for. They are stored beside it."""
    tokenizer_key: str | None = None
    """Where the core has put the tokenizer that it found in the source's folder."""

    def all_notes(self) -> dict[str, dict[str, Any]]:
        marks = {self.tokenizer_key: {tokenizers.KEY: True}} if self.tokenizer_key else {}
        return {"model": self.notes, **marks}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The options of `export_checkpoint`, checked."""

    to: str
    dtype: torch.dtype | None
    max_shard_size: int | None
    prefix: str | None
    notes: dict[str, Any]
    """What `config` gave."""
    safetensors: bool
    sharded: bool
    keys: Literal["live", "original"] | None = None
    tokenizer: tokenizers.Files = field(default_factory=dict)
    merge_lora: bool = False
    base: str | None = None


@dataclass(frozen=True, kw_only=True)
class Export:
    """What an exporter is given: the checkpoint's contents, the options, and where to write."""

    state: dict[Any, Any]
    """The checkpoint's tree, with the model's tensors already cast."""
    notes: dict[str, Any]
    """The model's."""
    omitted: dict[str, Stored]
    """The model's weights that `trainable_only` left out."""
    out: Path
    """An empty folder, or the name of the one file. It takes the user's path once it is whole."""
    options: ExportOptions
    meter: Meter
    step: int | None = None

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
        if whole:
            refuse_subclasses(self.state["model"])
        return dict(self.state["model"])

    def optimizer(self) -> dict[str, Any] | None:
        """The one under the usual key, or else the only one."""
        found = {key: value for key, value in self.state.items() if is_optimizer(value)}
        return next(iter(found.values())) if len(found) == 1 else found.get("optimizer")


@dataclass(frozen=True, kw_only=True)
class Importer:
    """The half of a format that recognises and reads another library's files."""

    what: str
    """For messages, such as "a DeepSpeed checkpoint"."""
    detect: Callable[[Source], bool]
    read: Callable[[Source], Imported]
    options: Collection[str] = ()
    """Which of `model`, `optimizer` and `prefix` it heeds. The others are refused."""
    order: int = 0
    """The lowest is asked first. Ours have 10 and up, and the last takes almost any folder."""
    exportable: bool = False
    """Whether `export_checkpoint` takes such a folder, with no import first."""


@dataclass(frozen=True, kw_only=True)
class Exporter:
    """The half of a format that writes another library's files."""

    write: Callable[[Export], None]
    holds: Literal["weights", "adapters", "weights and optimizer", "whole state"] = "weights"
    options: Collection[str] = ()
    """Those it heeds, of `prefix`, `max_shard_size`, `safetensors`, `safetensors=False`, `sharded=False` and
    `keys`. With `tokenizer` the core adds a tokenizer's files to `out`, and with `merge_lora` it merges."""
    read_config: Callable[[GivenConfig], dict[str, Any]] | None = None
    """Turns the option `config` into notes. Without it, that option is refused."""
    one_file: bool = False
    owned: Callable[[ExportOptions], str] | None = None
    """Gives a pattern for the relative paths of an earlier export that must not stay beside the new one."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """A foreign format, as the entry-point group `zero_ckpt.formats` names it."""

    importer: Importer | None = None
    exporter: Exporter | None = None


def refuse_subclasses(model: Mapping[str, Any]) -> None:
    if keys := [key for key, value in model.items() if isinstance(value, InnerTensors)]:
        raise ConversionError(
            f"{printable(', '.join(keys))}: stored as tensor subclasses, which this export cannot hold. "
            "Export to torch for their inner tensors, or to peft for an adapter alone."
        )


def is_optimizer(value: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(value, dict) and "param_groups" in value


def is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and any(isinstance(entry, Lazy) for entry in value.values())
        and all(isinstance(key, str) for key in value)
        and not any(
            isinstance(entry, dict) and type(entry) is not InnerTensors and EXTRA_STATE_KEY not in key
            for key, entry in value.items()
        )
    )
