"""DCP pickles each value that is no tensor, and its planners unpickle freely. So each is vetted first."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import enum
import io
import pathlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from engines.convert.containers.pickles import RefusedClass
from engines.errors import CorruptCheckpoint, printable
from engines.trees import walk

_NUMPY_MAKERS: list[Any] = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
_DATA: list[Any] = [
    *(bytes, frozenset, range, slice, io.BytesIO, argparse.Namespace, type(pathlib.Path())),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLefdFDSU"}),
    *(
        (maker, f"numpy.{core}.multiarray.{maker.__name__}")
        for maker in _NUMPY_MAKERS
        for core in ("core", "_core")
    ),
    # torch's checker appends only to lists.
    (lambda *_: [], "collections.deque"),
]


def vet(archives: Mapping[str, bytes], live: object, folder: str) -> None:
    """Allows what `weights_only=True` does, plain data, and the kinds of record that `live` itself holds."""
    allowed = torch.serialization.get_safe_globals()
    # Leaving the block takes its classes off the list, also those that the user had put there.
    added = [kind for kind in (*_DATA, *set(_record_classes(live))) if kind not in allowed]
    with torch.serialization.safe_globals(added):
        for name, archive in archives.items():
            _vet(archive, f"{printable(name)} in {folder}")


def _vet(archive: bytes, what: str) -> None:
    try:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(archive))
        if not unknown:
            torch.load(io.BytesIO(archive), map_location="cpu", weights_only=True)
            return
    except pickle.UnpicklingError:
        unknown = ["object that torch.load(weights_only=True) does not build"]
    except Exception as error:
        raise CorruptCheckpoint(f"{what} is damaged ({type(error).__name__}: {printable(error)}).") from error
    raise RefusedClass(
        f"{what} is a pickled {printable(', '.join(unknown))}, which is refused: a load runs no code from a "
        "checkpoint. If you trust it, name the class in torch.serialization.add_safe_globals, or load it "
        "once with torch.distributed.checkpoint."
    )


def _record_classes(live: object) -> Iterator[type]:
    for _, leaf in walk(live):
        if isinstance(leaf, enum.Enum):
            yield type(leaf)
        elif isinstance(leaf, tuple):
            yield type(leaf)
            yield from _record_classes(list(leaf))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield type(leaf)
            yield from _record_classes(
                [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
            )
