"""From the paths, URLs and storage options on the command line to checkpoints. Imports no torch."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from engines.catalog.entries import Entry, look_at, unreadable
from engines.catalog.retention import annotated
from engines.cli.output import Output
from engines.errors import CheckpointNotFound, ConfigError, CorruptCheckpoint, StorageError
from engines.format import names
from engines.storage.location import Location
from engines.storage.resolve import is_url, resolve, split

T = TypeVar("T")
R = TypeVar("R")
_REQUESTS = 16
_BOOLEANS = {"true": True, "false": False}


def storage_options(args: argparse.Namespace, base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Messages here never repeat a value, which may be a secret."""
    options = dict(base or {})
    if args.storage_from is not None:
        from engines.config import load_config

        if not (given := load_config(args.storage_from, training=False).checkpoint.storage_options):
            raise ConfigError(f"{args.storage_from} has no checkpoint.storage_options.")
        options |= given
    for option in args.storage_option:
        key, equals, text = option.partition("=")
        if not equals or not key.rstrip(":"):
            raise ConfigError("--storage-option takes KEY=VALUE, or KEY:=JSON.")
        try:
            value = json.loads(text) if key.endswith(":") else _BOOLEANS.get(text.lower(), text)
        except ValueError:
            raise ConfigError(f"--storage-option {key}= is not followed by JSON.") from None
        options = _with(options, key.removesuffix(":").split("."), value)
    return options


def _with(options: object, keys: list[str], value: Any) -> dict[str, Any]:
    own = dict(options) if isinstance(options, Mapping) else {}
    return own | {keys[0]: _with(own.get(keys[0]), keys[1:], value) if keys[1:] else value}


def locate(args: argparse.Namespace, *paths: str) -> list[Location]:
    """The options go to the URLs. With no URL at all, `resolve` refuses them."""
    options, any_url = storage_options(args), any(map(is_url, paths))
    return [
        resolve(
            path,
            options if is_url(path) or not any_url else None,
            follow_links=args.follow_links,
            timeout=None,
        )
        for path in paths
    ]


def require_folder(place: Location) -> None:
    path = place.path()
    if place.remote or os.path.isdir(path):
        return
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointNotFound(f"{path} does not exist.") from None
    raise CheckpointNotFound(
        f"{path} is a file, and a checkpoint is a folder. `zero-ckpt import` reads other formats."
    )


def find_all(place: Location, out: Output) -> list[Entry]:
    """The checkpoint at `place`, or those in it: folders of any name, then the steps, each oldest first."""
    own = _own(place)
    try:
        listing = sorted(place.names())
    except OSError as error:
        raise unreadable(place.path(), error) from error
    if own:  # A final model may have been saved into the directory of its run's steps.
        listing = [name for name in listing if names.folder_step(name) is not None]

    def look(name: str) -> Entry | None:
        try:
            return _look(place.child(name), name)
        except StorageError as error:
            if names.folder_step(name) is not None:
                raise
            out.warn(f"Passing over {name}: {error.__cause__ or error}")
            return None

    return [*filter(None, [own]), *sorted(filter(None, each(place, look, listing)), key=_age)]


def find_some(place: Location, out: Output) -> list[Entry]:
    if entries := find_all(place, out):
        return entries
    raise CheckpointNotFound(f"There is no checkpoint at {place.path()}, or in a folder directly in it.")


def find_one(place: Location, out: Output) -> Entry:
    """The checkpoint at `place`, or its newest. Damage is an error, since an older one would pass for it."""
    entry = _own(place) or find_some(place, out)[-1]
    if entry.problem is not None:
        raise entry.problem
    return entry


def with_annotations(entries: list[Entry], path: str, args: argparse.Namespace, out: Output) -> list[Entry]:
    """With their pins and recorded metrics, which for the checkpoint at `path` lie in the folder above."""
    (place,) = locate(args, path)

    def at(directory: Location, some: list[Entry]) -> list[Entry]:
        try:
            return annotated(some, directory) if some else []
        except CorruptCheckpoint as error:
            out.warn(str(error))
            return annotated(some, directory, metrics=False)

    own = [entry for entry in entries[:1] if entry.folder.path() == place.path()]
    # Whoever may read one checkpoint need not be allowed to list its neighbours.
    with contextlib.suppress(StorageError):
        above = split(path, place)[0] if place.remote else os.path.dirname(os.path.realpath(place.path()))
        own = at(locate(args, above)[0], own)
    return [*own, *at(place, entries[len(own) :])]


def each(place: Location, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """At a URL every call is a round trip, so many are made at once."""
    if not place.remote:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(function, items))


def _own(place: Location) -> Entry | None:
    require_folder(place)
    return _look(place, place.path().rstrip("/").rpartition("/")[2])


def _look(folder: Location, name: str) -> Entry | None:
    step = names.folder_step(name)
    entry = look_at(folder, name, step)
    # Many programs have a manifest.json. Without a file of ours beside it, it is not a damaged one of ours.
    return None if entry is None or (entry.id is None and step is None) else entry


def _age(entry: Entry) -> tuple[bool, float, int]:
    if names.folder_step(entry.name) is not None:
        return True, entry.sequence, entry.step or 0
    # Separate folders count their saves separately, so only the clock orders them.
    return False, entry.summary.created if entry.summary else float("inf"), 0
