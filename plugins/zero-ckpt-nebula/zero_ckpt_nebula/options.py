from __future__ import annotations

import os
from typing import Annotated, Any

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator, field_validator

from engines.sdk import EngineOptions, Seconds


def _or_zero(value: Any, positive: ValidatorFunctionWrapHandler) -> Any:
    return 0.0 if value in (0, "0s") else positive(value)


class NebulaOptions(EngineOptions):
    local_path: str | None = None
    """A folder on each node's RAM disk or NVMe. By default a private one in /dev/shm."""
    persistent_time_interval: Annotated[Seconds, WrapValidator(_or_zero)] = 100.0
    """The least time between the starts of two copies to `checkpoint.directory`, in seconds."""
    num_of_version_in_retention: int = Field(default=2, ge=1)
    """How many checkpoints the local tier keeps, including one that is being persisted."""
    replicas: int = Field(default=0, ge=0)
    """To how many other nodes' tiers each node's part of a save is copied, in the background."""

    @field_validator("local_path", mode="before")
    @classmethod
    def _local(cls, value: Any) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, str) and (not value.strip() or "://" in value or "$" in value or "\0" in value):
            raise ValueError("must be a path on the node, with no URL scheme and no $VARIABLE")
        return value
