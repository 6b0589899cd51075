"""Storing values of other types without pickle."""

from __future__ import annotations

import argparse
import base64
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import random
import types
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.torch_version import TorchVersion

from engines.errors import CheckpointError, ConfigError, printable
from engines.format.documents import MAX_FRACTION_BITS, checked_keys
from engines.format.features import OBJECTS
from engines.torch_private import uncoalesced_parts
from engines.trees import map_leaves

T = TypeVar("T")


@dataclass(frozen=True)
class Codec:
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    container: bool = False
    """Its items need no values to be decoded, so tensors in it can be filled in place."""
    update: Callable[[Any, Any], Callable[[], object] | None] | None = None
    """Given a live and a loaded value, the call that makes the first equal to the second, if there is one."""
    feature: str | None = None
    """What a reader must know, if format version 1 lacks this codec."""


_by_type: dict[type, Codec] = {}
_by_name: dict[str, Codec] = {}
_built_in: set[str] = set()


def register_codec(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], *, name: str | None = None
) -> None:
    """Let states hold instances of exactly `cls`.

    `encode` turns one into values that can be stored, and `decode` turns those back. The checkpoint records
    `name`, by default the class's own, and a program that loads it must have registered the same name.
    """
    name = name or cls.__qualname__
    owner = next((known for known, codec in _by_type.items() if codec.name == name), cls)
    if name in _built_in or (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ConfigError(f'The codec name "{name}" is taken. Pass register_codec another `name`.')
    _by_type[cls] = _by_name[name] = Codec(name, encode, decode)


def is_stateful(value: object) -> bool:
    # A dict that gives its keys as attributes may answer any name, or raise KeyError.
    owner = type(value) if isinstance(value, dict) else value
    methods = (getattr(owner, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def codec_for(value: object) -> Codec | None:
    codec = _by_type.get(type(value))
    if codec is None and isinstance(value, np.generic):
        return _by_name["numpy.scalar"]
    if codec is None and isinstance(value, torch.Tensor) and value.layout in _SPARSE_LAYOUTS.values():
        return _by_name["torch.sparse"]
    return codec


def codec_named(name: str) -> Codec | None:
    return _by_name.get(name)


def is_built_in(codec: Codec) -> bool:
    return codec.name in _built_in


def _add(
    cls: type | None, name: str, encode: Callable[[Any], Any], decode: Callable[[Any], Any], **options: Any
) -> None:
    _built_in.add(name)
    _by_name[name] = Codec(name, encode, decode, **options)
    if cls is not None:
        _by_type[cls] = _by_name[name]


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise TypeError("a numpy array of objects needs pickle")
    return np.lib.format.dtype_to_descr(dtype)


def _encode_array(array: np.ndarray[Any, Any]) -> Any:
    described = _describe_dtype(array.dtype)
    return described, array.shape, torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())


def _decode_array(parts: Any) -> Any:
    described, shape, data = parts
    dtype = np.lib.format.descr_to_dtype(described)
    _describe_dtype(dtype)
    return np.ndarray(shape, dtype, buffer=data.numpy() if isinstance(data, torch.Tensor) else bytes(data))


def _encode_sparse(tensor: torch.Tensor) -> Any:
    if tensor.layout == torch.sparse_coo:
        parts = uncoalesced_parts(tensor)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
    return str(tensor.layout), tuple(tensor.shape), coalesced, [part.detach() for part in parts]


def _decode_sparse(encoded: Any) -> torch.Tensor:
    name, shape, coalesced, parts = encoded
    if _SPARSE_LAYOUTS[name] == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            parts[0], parts[1], shape, is_coalesced=coalesced, check_invariants=True
        )
    compressed, plain, values = parts
    layout = _SPARSE_LAYOUTS[name]
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, check_invariants=True
    )


def _encode_defaults(value: collections.defaultdict[Any, Any]) -> Any:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return name, dict(value)
    raise TypeError("a defaultdict's factory must be a built-in type such as list or int")


def _decode_generator(parts: Any) -> torch.Generator:
    device = torch.device(_text(parts[0]))
    try:
        generator = torch.Generator(device)
    except RuntimeError as error:  # Not damage: the checkpoint is sound on a machine that has the device.
        raise CheckpointError(
            f"The checkpoint holds a torch.Generator for {device}, which cannot be made here "
            f"({printable(str(error))}). Leave its entry out of the load."
        ) from error
    return generator.set_state(parts[1])


def _update_array(live: np.ndarray[Any, Any], loaded: np.ndarray[Any, Any]) -> Callable[[], object] | None:
    fits = (live.shape, live.dtype) == (loaded.shape, loaded.dtype) and live.flags.writeable
    return (lambda: np.copyto(live, loaded)) if fits else None


def _update_set(live: set[Any], loaded: set[Any]) -> Callable[[], object]:
    def update() -> None:
        live.clear()
        live.update(loaded)

    return update


def _decode_stream(parts: Any) -> io.BytesIO:
    stream = io.BytesIO(memoryview(parts[0]))
    stream.seek(parts[1])
    return stream


def _update_stream(live: io.BytesIO, loaded: io.BytesIO) -> Callable[[], object] | None:
    def update() -> None:
        live.seek(0)
        live.truncate()
        live.write(loaded.getvalue())
        live.seek(loaded.tell())

    return None if live.closed else update


def _decode_random(state: Any) -> random.Random:
    generator = random.Random(0)
    generator.setstate(state)
    return generator


def _listed(state: Any) -> Any:
    """A numpy generator's state, with lists for its small arrays."""
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise TypeError(f"the bit generator {state['bit_generator']} is none of numpy's own")
    return map_leaves(
        state, lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf
    )


def _encode_bits(bits: Any) -> Any:
    """The seed is kept as well, since `spawn` goes on from it."""
    seed = bits.seed_seq.state if isinstance(bits.seed_seq, np.random.SeedSequence) else None
    return _listed(bits.state | {"seed": seed})


def _decode_bits(state: Any) -> Any:
    seed = state.get("seed")
    if seed is not None and not 0 < seed["pool_size"] <= _LARGEST_POOL:
        raise ValueError("the seed's pool is too large")
    kind = getattr(np.random, _BIT_GENERATORS[state["bit_generator"]])
    bits = kind(0 if seed is None else np.random.SeedSequence(**seed))
    bits.state = state
    return bits


def _update_bits(live: Any, loaded: Any) -> Callable[[], object] | None:
    return (lambda: live.__setstate__(loaded.__getstate__())) if type(live) is type(loaded) else None


def _decode_random_state(state: Any) -> Any:
    generator = np.random.RandomState(_decode_bits(state))
    generator.set_state(state)
    return generator


def _update_random_state(live: Any, loaded: Any) -> Callable[[], object] | None:
    state = loaded.get_state(legacy=False)
    fits = state["bit_generator"] == live.get_state(legacy=False)["bit_generator"]
    return (lambda: live.set_state(state)) if fits else None


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("expected text")
    return value


def _items(value: object) -> list[Any]:
    """Only a real list: a range from a stranger could stand for more items than memory holds."""
    if not isinstance(value, list):
        raise TypeError("expected a list")
    return value


def _members(value: Any) -> list[Any]:
    return checked_keys(list(value))


def _terms(parts: Any) -> list[int]:
    """Reducing a fraction takes quadratic time."""
    numerator, denominator = parts
    if max(int.bit_length(numerator), int.bit_length(denominator)) > MAX_FRACTION_BITS:
        raise ValueError(f"a fraction's terms exceed the limit of {MAX_FRACTION_BITS:,} bits")
    return [numerator, denominator]


_SPARSE_LAYOUTS = {
    str(layout): layout
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
_BIT_GENERATORS = {name: name for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
_LARGEST_POOL = 1 << 10
_FACTORIES = {"none": None} | {cls.__name__: cls for cls in (bool, dict, float, int, list, set, str, tuple)}
_ALL_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}

_add(
    collections.OrderedDict, "OrderedDict", dict, lambda d: collections.OrderedDict(d.items()), container=True
)
_add(collections.Counter, "Counter", dict, lambda d: collections.Counter(dict(d.items())), container=True)
_add(
    collections.defaultdict,
    "defaultdict",
    _encode_defaults,
    lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1].items()),
    container=True,
)
_add(
    collections.deque,
    "deque",
    lambda value: (list(value), value.maxlen),
    lambda parts: collections.deque(_items(parts[0]), parts[1]),
    container=True,
)
_add(set, "set", _members, lambda items: set(_members(_items(items))), update=_update_set)
_add(frozenset, "frozenset", _members, lambda items: frozenset(_members(_items(items))))
_add(
    bytes, "bytes", lambda value: base64.b64encode(value).decode(), lambda text: base64.b64decode(_text(text))
)
_add(
    bytearray,
    "bytearray",
    bytes,
    lambda data: bytearray(memoryview(data)),
    update=lambda live, loaded: lambda: live.__setitem__(slice(None), loaded),
)
_add(complex, "complex", lambda value: [value.real, value.imag], lambda parts: complex(*_items(parts)))
_add(range, "range", lambda value: [value.start, value.stop, value.step], lambda parts: range(*_items(parts)))
_add(slice, "slice", lambda value: [value.start, value.stop, value.step], lambda parts: slice(*_items(parts)))
_add(type(pathlib.Path()), "Path", str, pathlib.Path)
_add(pathlib.PurePosixPath, "PurePosixPath", str, pathlib.PurePosixPath)
_add(argparse.Namespace, "Namespace", vars, lambda fields: argparse.Namespace(**fields))
_add(types.SimpleNamespace, "SimpleNamespace", vars, lambda fields: types.SimpleNamespace(**fields))
_add(datetime.datetime, "datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat)
_add(datetime.date, "date", datetime.date.isoformat, datetime.date.fromisoformat)
_add(
    datetime.timedelta,
    "timedelta",
    lambda value: [value.days, value.seconds, value.microseconds],
    lambda parts: datetime.timedelta(*_items(parts)),
)
_add(decimal.Decimal, "Decimal", str, lambda text: decimal.Decimal(_text(text)))
_add(
    fractions.Fraction,
    "Fraction",
    lambda value: _terms([value.numerator, value.denominator]),
    lambda parts: fractions.Fraction(*_terms(parts)),
)
_add(torch.dtype, "torch.dtype", str, _ALL_DTYPES.__getitem__)
_add(torch.device, "torch.device", str, lambda text: torch.device(_text(text)))
_add(torch.Size, "torch.Size", list, lambda items: torch.Size(_items(items)))
_add(TorchVersion, "torch.version", lambda value: "".join(value), lambda text: TorchVersion(_text(text)))
_add(torch.Generator, "torch.Generator", lambda g: (g.device.type, g.get_state()), _decode_generator)
_add(None, "torch.sparse", _encode_sparse, _decode_sparse)
_add(np.ndarray, "numpy.array", _encode_array, _decode_array, update=_update_array)
_add(
    None,
    "numpy.scalar",
    lambda value: (_describe_dtype(value.dtype), (), value.tobytes()),
    lambda parts: _decode_array((parts[0], (), memoryview(parts[2])))[()],
)
# The prefix leaves the plain names to the codecs that users have registered for these classes.
_add(uuid.UUID, "builtin.UUID", str, lambda text: uuid.UUID(_text(text)), feature=OBJECTS)
_add(
    io.BytesIO,
    "builtin.BytesIO",
    lambda stream: (stream.getvalue(), stream.tell()),
    _decode_stream,
    update=_update_stream,
    feature=OBJECTS,
)
_add(
    random.Random,
    "builtin.Random",
    random.Random.getstate,
    _decode_random,
    update=lambda live, loaded: lambda: live.setstate(loaded.getstate()),
    feature=OBJECTS,
)
_add(
    np.random.Generator,
    "builtin.numpy.Generator",
    lambda generator: _encode_bits(generator.bit_generator),
    lambda state: np.random.Generator(_decode_bits(state)),
    update=lambda live, loaded: _update_bits(live.bit_generator, loaded.bit_generator),
    feature=OBJECTS,
)
_add(
    np.random.RandomState,
    "builtin.numpy.RandomState",
    lambda generator: _listed(generator.get_state(legacy=False)),
    _decode_random_state,
    update=_update_random_state,
    feature=OBJECTS,
)
