"""From a path or URL to a `Location`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from engines.errors import ConfigError
from engines.storage.local import LocalLocation
from engines.storage.location import Location
from engines.storage.retry import DEFAULT_TIMEOUT

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._-]+(://|::)")
# What pathlib makes of a URL.
_SQUASHED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|memory):/(?!/)")


def is_url(where: object) -> bool:
    return isinstance(where, str) and _URL.match(where.removeprefix("file://")) is not None


def resolve(
    where: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    *,
    follow_links: bool = False,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Location:
    """Transient errors are retried for `timeout`. `None` is for a person who waits: about two seconds."""
    location = _locate(where, storage_options, follow_links)
    return location if timeout is None else location.within(timeout)


def split(where: str | os.PathLike[str], folder: Location) -> tuple[str, str]:
    """The path or URL of the folder above, and this folder's name. `folder` was resolved from `where`."""
    # A URL as it was given, since the one for display has lost its credentials.
    parent, _, name = (os.fspath(where) if folder.remote else folder.path()).rstrip("/").rpartition("/")
    # Nothing lies above a bucket or the root, so each stands for its own parent.
    return (os.fspath(where) if parent.endswith(":/") else parent or "/"), name


def _locate(
    where: str | os.PathLike[str], storage_options: Mapping[str, Any] | None, follow_links: bool
) -> Location:
    text = os.fspath(where) if isinstance(where, str | os.PathLike) else where
    if not isinstance(text, str):
        raise ConfigError(f"A checkpoint is a folder: give its path or URL, not a {type(text).__name__}.")
    if squashed := _SQUASHED_URL.match(text):
        raise ConfigError(
            f"A path that starts with {squashed[0]} is a URL that has lost a slash, as happens in "
            "pathlib.Path. Pass the URL as a string."
        )
    text = text.removeprefix("file://")
    if _URL.match(text):
        from engines.storage.remote.urls import open_url

        return open_url(text, storage_options)
    if not text or "\0" in text:
        raise ConfigError(f"{text!r} is not a path. Give a folder or a URL.")
    if storage_options:
        raise ConfigError(f"storage_options are for URLs, but {text} is a local path. Leave them out.")
    # Absolute, so that a later chdir cannot move the checkpoints.
    return LocalLocation(os.path.abspath(os.path.expanduser(text)), follow_links=follow_links)
