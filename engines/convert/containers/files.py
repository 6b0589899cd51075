"""Turns whatever goes wrong in a foreign file into an error that names the file."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from engines.errors import CheckpointError, ConfigError, CorruptCheckpoint, StorageError, printable


def local_path(path: str | os.PathLike[str], role: str) -> Path:
    if scheme := re.match(r"([a-zA-Z][\w+.-]+):(//|:)", os.fspath(path)):
        raise ConfigError(f"{role} must be a local path, not a {scheme[1]} URL. Go through a local copy.")
    return Path(path).expanduser()


def missing(path: Path) -> CorruptCheckpoint:
    return CorruptCheckpoint(
        f"{printable(path, 1000)} is missing, and the checkpoint is not whole without it. "
        "Copy it from the machine that wrote it.",
        str(path),
    )


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Damaged input fails in any number of ways, none of which tells a user much."""
    try:
        yield
    except (CheckpointError, Warning):
        raise
    except FileNotFoundError as error:
        raise missing(Path(error.filename or path)) from None
    except Exception as error:
        # A seek to a nonsensical offset is an OSError too, but names no file.
        if isinstance(error, OSError) and error.filename:
            raise StorageError(f"Cannot read {error.filename}: {error.strerror}.") from error
        raise CorruptCheckpoint(
            f"{path} is damaged, or is not {kind} ({type(error).__name__}: {printable(error)}).", str(path)
        ) from error


def named_by(listing: Path, name: str) -> Path:
    """The file that an index names, which has to lie in the index's own folder or below it."""
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise CorruptCheckpoint(f"{listing} names {printable(name)}, outside its folder.", str(listing))
    return listing.parent / name


def read_json(path: Path) -> dict[str, Any]:
    with parsing(path, "a JSON object"):
        return {**json.loads(path.read_bytes())}


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
