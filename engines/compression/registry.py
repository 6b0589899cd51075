"""Finds compressors by their entry points. Only the one that is asked for gets imported."""

from __future__ import annotations

import functools
import inspect
import re
from typing import NamedTuple

from engines.compression.compressor import Compressor
from engines.entry_points import COMPRESSORS_GROUP, Registry, registered
from engines.errors import CompressorError, printable
from engines.format.names import COMPRESSOR
from engines.format.table import Frames

NONE, AUTO = "none", "auto"
_FOR_AUTO = "zstd"


class Installed(NamedTuple):
    name: str
    package: str
    make: type[Compressor]


def check_setting(setting: str) -> Installed | None:
    """The compressor that a value of `checkpoint.compression` may use, or `CompressorError`."""
    if setting == NONE:
        return None
    try:
        return _load(_FOR_AUTO if setting == AUTO else setting)
    except KeyError:
        choices = ", ".join([NONE, AUTO, *registered(COMPRESSORS_GROUP)])
        raise CompressorError(
            f'checkpoint.compression is "{printable(setting)}", but no installed package provides that '
            f"compressor. Choose from: {choices}."
        ) from None


def needed_for(frames: Frames, path: str) -> Installed:
    """The compressor that wrote the file at `path`, or `CompressorError`."""
    try:
        return _load(frames.compressor)
    except KeyError:
        problem = f"No installed package provides it. Install {printable(frames.package)}, which wrote it."
    except CompressorError as error:
        problem = str(error)
    raise CompressorError(f'{path} needs the compressor "{frames.compressor}", and is not damaged. {problem}')


@functools.cache
def _load(name: str) -> Installed:
    """Looking through the installed packages takes longer than a small save."""
    registration = registered(COMPRESSORS_GROUP)[name]
    if not re.fullmatch(COMPRESSOR, name):
        raise CompressorError(f'"{printable(name)}" cannot name a compressor: it must match {COMPRESSOR}.')
    return Installed(name, registration.packages[0].name, _COMPRESSORS.load(registration))


def _fault(cls: object) -> str | None:
    if not (isinstance(cls, type) and issubclass(cls, Compressor)):
        return "is not a subclass of engines.sdk.Compressor"
    if inspect.isabstract(cls):
        return f"does not implement {', '.join(sorted(cls.__abstractmethods__))}"
    return None


_COMPRESSORS = Registry[type[Compressor]](
    group=COMPRESSORS_GROUP, noun="compressor", error=CompressorError, fault=_fault
)
