"""Errors that both `except CheckpointException` and `except engines.CheckpointError` catch."""

from __future__ import annotations

import contextlib
import copy
import functools
import traceback
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from engines.errors import CheckpointError, ConfigError


class _Both(CheckpointException):
    def __init__(self, error: CheckpointError, failures: dict[int, Any]) -> None:
        vars(self).update(vars(error))
        CheckpointException.__init__(self, str(error), failures)
        self.args, self._error = error.args, error

    def __str__(self) -> str:
        return str(self._error)

    def __reduce__(self) -> tuple[Any, ...]:
        return for_dcp, (self._error,)


@functools.cache
def _both(kind: type) -> type[_Both]:
    return type(kind.__name__, (_Both, kind), {"__module__": kind.__module__})


def for_dcp(error: CheckpointError) -> CheckpointException:
    if isinstance(error, CheckpointException):
        return error
    rank = getattr(error, "rank", None)
    if rank is None:
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    # A copy, which holds no frames, and so no tensors.
    plain = copy.copy(error)
    kind: type = type(error)
    both = _both(kind)(plain, {rank: (plain, traceback.extract_tb(error.__traceback__))})
    both.__cause__, both.__suppress_context__ = error.__cause__, True
    return both.with_traceback(error.__traceback__)


@contextlib.contextmanager
def as_dcp_does() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise for_dcp(error)  # noqa: B904  (it has the cause of the error that it stands for)
    except CheckpointException as error:
        first = next((cause for cause, _ in error.failures.values()), None)
        if isinstance(first, CheckpointError):
            raise for_dcp(first) from None
        raise


def refusal(what: str, given: object, reason: str) -> ConfigError:
    return ConfigError(
        f"engines.hosts.dcp cannot honour the {what} {type(given).__qualname__}: {reason}. Leave it out, or "
        "make this one call through torch.distributed.checkpoint."
    )
