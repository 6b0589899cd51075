"""The `checkpoint` section."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    field_serializer,
    field_validator,
    model_validator,
)

from engines.config.fields import Seconds, Section, Size, check_length
from engines.format.names import COMPRESSOR
from engines.storage.remote.credentials import HIDDEN, public_url
from engines.storage.retry import DEFAULT_TIMEOUT

_MODE_OF_WORD = {
    word: mode
    for mode, words in (
        ("min", "loss error err perplexity ppl nll mse mae rmse wer cer"),
        ("max", "accuracy acc f1 auc auroc bleu rouge reward precision recall iou"),
    )
    for word in words.split()
}


def _engine_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]*\w", value.strip(), re.ASCII):
        raise ValueError("must be an engine's name: torch, fast, pinned, decoupled or an add-on's")
    return value.strip().lower()


def _compression(value: object) -> str:
    if value is None:
        return "none"
    if not isinstance(value, str) or not re.fullmatch(COMPRESSOR, value.strip().lower()):
        raise ValueError("must be none, zstd, auto or the name of an add-on's compressor")
    return value.strip().lower()


_EngineName = Annotated[str, BeforeValidator(_engine_name)]


class WriterConfig(Section):
    """An engine's name, and beside it the options that the engine itself validates."""

    model_config = ConfigDict(extra="allow")

    type: _EngineName = "fast"
    """The engine: `torch`, `fast`, `pinned`, `decoupled` or an add-on's name."""

    _origin: str | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if not isinstance(value, Mapping | WriterConfig):
            return {"type": _engine_name(value)}
        if isinstance(value, Mapping) and value.keys() <= {"type", "options"}:
            options = value.get("options")
            if isinstance(options, Mapping):
                return {"type": value.get("type", "fast"), **options}
        return value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def origin(self) -> str | None:
        """The file that this was read from, for messages."""
        return self._origin

    def read_from(self, origin: str) -> None:
        self._origin = origin

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WriterConfig) and (self.type, self.options) == (other.type, other.options)


class KeepBest(Section):
    """Keep the checkpoints with the best value of a metric that is passed to `save`."""

    metric: str = Field(min_length=1)
    """A key of the `metrics` passed to `save`."""
    mode: Literal["min", "max"]
    """Whether the lowest or the highest value is best. It may be left out where the name tells."""
    count: int = Field(default=1, ge=1)
    """How many to keep."""
    pending: int = Field(default=0, ge=0)
    """Also keep this many of the newest checkpoints that lack the metric, until `record` gives them one."""

    @model_validator(mode="before")
    @classmethod
    def _with_mode(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"metric": value}
        if not isinstance(value, Mapping) or value.keys() - {"count", "pending"} != {"metric"}:
            return value
        # A fixed default would keep the worst checkpoints of half of all metrics, and delete the best.
        words = re.split(r"[^a-z0-9]+", str(value["metric"]).lower())
        modes = {_MODE_OF_WORD[word] for word in words if word in _MODE_OF_WORD}
        if len(modes) != 1 or {"neg", "negative"} & set(words):
            raise ValueError(
                "must say whether the lowest or the highest value is best: "
                f"write {{metric: {value['metric']}, mode: min}} or mode: max"
            )
        return {**value, "mode": modes.pop()}


class CheckpointConfig(Section):
    """Where, how and when checkpoints are written, and which are kept."""

    directory: str | None = None
    """The folder that holds the checkpoints: a path or an fsspec URL."""
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Passed to the fsspec filesystem of a URL. Never printed."""
    writer: WriterConfig = Field(default_factory=WriterConfig)
    """The engine's name, or a mapping with `type` and that engine's options."""
    fallback: _EngineName | None = None
    """The engine to use, with a warning, when `writer` is not installed or cannot start."""
    keep_last: int | None = Field(default=None, ge=1)
    """Keep this many of the most recently saved checkpoints. With no `keep_` key, all are kept."""
    keep_every: int | None = Field(default=None, ge=1)
    """Keep the checkpoints whose step is a multiple of this."""
    keep_best: KeepBest | None = None
    """Keep the checkpoints with the best value of a metric: its name, or a mapping."""
    snapshot: Literal["auto", "eager", "lazy"] = "auto"
    """How much an asynchronous engine copies before `save` returns."""
    auto_prepare: bool = True
    """Get an asynchronous engine ready for the first save once training has begun, as `prepare` does."""
    incremental: bool = False
    """Link data that has not changed since the last save, in place of writing it again."""
    compression: Annotated[str, BeforeValidator(_compression)] = "none"
    """Lossless compression of the data files: `none`, `zstd`, `auto` or an add-on's name."""
    trainable_only: bool = False
    """Leave out weights that were never trained."""
    timeout: Seconds = DEFAULT_TIMEOUT
    """Seconds to wait for a rank that does not join a call, or for a writer that makes no progress."""
    on_failure: Literal["raise", "warn"] = "raise"
    """Whether a failed save is raised at the next call, or is only logged so that training goes on."""
    every_steps: int | None = Field(default=None, ge=1)
    """`maybe_save` saves every so many steps."""
    every_seconds: Seconds | None = None
    """`maybe_save` saves once this long has passed since the last save."""
    max_overhead: float | None = Field(default=None, gt=0, lt=1)
    """`maybe_save` saves as often as it can within this share of wall time, such as 0.03."""
    save_on_signal: bool = False
    """`maybe_save` saves when any rank has received SIGTERM or SIGUSR1."""
    data_parallel: Literal["replica", "socket", "machine"] = "replica"
    """Who shares the writing of replicated data: every rank, one for each CPU socket, or one a machine."""
    share_reads: Literal["auto", "always", "never"] = "auto"
    """Whether one rank reads replicated data and sends it to the others."""
    follow_links: bool = False
    """Load checkpoints whose files are symbolic links, as DVC and the Hugging Face cache make them."""
    read_threads: int | None = Field(default=None, ge=1, le=256)
    """How many blocks a load reads and verifies at once. By default it follows the cores and the storage."""
    read_block_size: Size | None = Field(default=None, ge=1, le=1 << 30)
    """The size of a load's blocks, rounded up to whole MiB. By default it follows the storage."""

    @field_validator("directory", mode="before")
    @classmethod
    def _path_or_url(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if value is None:
            return None
        check_length(value)
        if not isinstance(value, str):
            raise ValueError("must be a path or a URL; in a file, put it in quotes")
        if not value.strip():
            raise ValueError('must not be empty; write "." for the current folder')
        if re.search(r"[\x00-\x1f]", value):
            raise ValueError("must hold no control character; within double quotes a backslash makes one")
        if re.search(r"\$\{.*\}|(^|/)\$[A-Z_]+\b", public_url(value)):
            raise ValueError("must hold no $VARIABLE, since none is expanded; pass `directory` as a keyword")
        if scheme := re.match(r"(s3a?|gs|gcs|az|abfss?|hdfs|sftp|memory):/(?!/)", value):
            raise ValueError(f"must start with {scheme[1]}:// to be a URL (pathlib.Path drops one slash)")
        return value.strip() if "://" in value else value

    @field_validator("storage_options", mode="before")
    @classmethod
    def _empty_if_none(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_serializer("storage_options", when_used="json")
    def _hide_options(self, options: dict[str, Any]) -> dict[str, str]:
        return dict.fromkeys(options, HIDDEN)

    @field_serializer("directory", when_used="json-unless-none")
    def _hide_password(self, directory: str) -> str:
        return public_url(directory)

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        for key, value in super().__repr_args__():
            yield key, public_url(value) if key == "directory" and value else value
