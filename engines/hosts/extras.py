"""Importing a host, which is an optional extra, and errors that are also of the class that a host raises."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from engines.errors import CheckpointNotFound, ConfigError


class MissingExtra(ConfigError, ImportError):
    """Also an `ImportError`, since that is what a failed import statement is expected to raise."""


class NothingToResume(CheckpointNotFound, ValueError):
    """Scripts catch the `ValueError` of the Trainer, and of accelerate, to start afresh."""


@contextlib.contextmanager
def needs(package: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtra(f"This needs {package}. Run: pip install 'zero-ckpt[{extra}]'") from None
