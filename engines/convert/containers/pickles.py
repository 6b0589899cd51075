"""Reads pickles without running their code.

A pickle can call only what `find_class` gives it. Here that is constructors of plain data, and inert records
in the place of other libraries' classes. Nothing that a pickle names is ever imported. Each is wrapped or
subclassed afresh, because a pickle may also set attributes on what it is given.
"""

from __future__ import annotations

import collections
import datetime
import pickle
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from engines.convert.containers.lazy import Extent, Lazy, in_file
from engines.convert.containers.pickle_limits import check_pickle
from engines.convert.errors import ConversionError
from engines.errors import printable

STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


class RefusedClass(ConversionError):
    """A pickle names a class that is not on the allow-list."""


class Record:
    """Stands in for an object of a class that is not loaded: its arguments and its state, as data."""

    origin = ""
    args: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **keywords: Any) -> Record:
        record = super().__new__(cls)
        record.args, record.entries = args, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, items: Any) -> None:
        """A subclass of list is filled item by item. Its items are not kept."""

    @property
    def fields(self) -> dict[str, Any]:
        state = self.state[1] if isinstance(self.state, tuple) and self.state[0] is None else self.state
        return dict(state or {})


class Storage:
    """A storage in a torch archive, which makes each view of itself once so that ties can be seen."""

    def __init__(self, extent: Extent, dtype: torch.dtype) -> None:
        self.extent = extent
        self.dtype = dtype
        self._views: dict[tuple[Any, ...], Lazy] = {}

    def view(self, dtype: torch.dtype, first: int, shape: Any, stride: Any, flags: Any) -> Lazy:
        plain = in_file(self.extent, dtype, shape, stride, first)
        if flags:

            def read() -> torch.Tensor:
                value = plain.compute().conj_physical() if flags.get("conj") else plain.compute()
                return value.neg() if flags.get("neg") else value

            return Lazy(plain.shape, dtype, read)
        if not plain.numel:
            return plain
        return self._views.setdefault((dtype, first, tuple(shape), tuple(stride)), plain)

    def __setstate__(self, state: object) -> None:
        raise TypeError("a storage takes no pickled state")


def _tensor_v2(
    storage: Storage,
    first: int,
    shape: Any,
    stride: Any,
    grad: Any = None,
    hooks: Any = None,
    flags: Any = None,
) -> Lazy:
    return Storage.view(storage, storage.dtype, first, shape, stride, flags)


def _tensor_v3(
    storage: Storage,
    first: int,
    shape: Any,
    stride: Any,
    grad: Any,
    hooks: Any,
    dtype: Any,
    flags: Any = None,
) -> Lazy:
    return Storage.view(storage, dtype, first, shape, stride, flags)


def _is_numeric(dtype: Record) -> bool:
    return np.dtype(str(dtype.args[0])).kind in "biufc"


def _numpy_dtype(record: Record) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(str(record.args[0])).newbyteorder(record.state[1])
    return dtype


def _numpy_scalar(dtype: Record, data: bytes) -> Any:
    return np.frombuffer(data, _numpy_dtype(dtype))[0].item() if _is_numeric(dtype) else Record()


def numpy_array(record: Record) -> Any:
    """The array behind a record of `numpy.ndarray`, or `None` if it is not one of numbers."""
    _, shape, dtype, fortran, data = record.state
    if not _is_numeric(dtype):
        return None
    return np.frombuffer(data, _numpy_dtype(dtype)).reshape(shape, order="F" if fortran else "C").copy()


_ARRAY = type("Record", (Record,), {"origin": "numpy.ndarray"})
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "collections.deque": collections.deque,
    **{f"datetime.{name}": getattr(datetime, name) for name in ("date", "datetime", "timedelta", "timezone")},
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, state: rebuild(*args),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "numpy.core.multiarray._reconstruct": lambda *_: _ARRAY(),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    # Not from a number, which would allocate that many bytes.
    "builtins.bytes": lambda data=b"": bytes(memoryview(data)),
    "builtins.bytearray": lambda data=b"", *text: bytearray(
        str.encode(data, "latin1") if text else memoryview(data)
    ),
    **{f"builtins.{kind.__name__}": kind for kind in (complex, frozenset, set)},
    **{f"builtins.{kind.__name__}": kind for kind in (dict, float, int, list)},
}
_RECORDS = {"numpy.dtype", "numpy.ndarray", "torch.Tensor", "torch.nn.parameter.Parameter"}
_DTYPES = {
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{
        f"{module}.{name}": dtype
        for name, dtype in STORAGE_DTYPES.items()
        for module in ("torch", "torch.cuda")
    },
    "torch.storage.UntypedStorage": torch.uint8,
}
_OLD_MODULES = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray"}


class Unpickler(pickle.Unpickler):
    """Allows plain data, tensors as `Lazy`, and a `Record` for each class named in `records`."""

    def __init__(
        self,
        file: IO[bytes],
        path: Path,
        records: Collection[str] = (),
        locate: Callable[[str, int], Extent] | None = None,
    ) -> None:
        super().__init__(file, encoding="utf-8")
        self._file, self._path = file, path
        self._records = records
        self._locate = locate
        self.storages: dict[str, Storage] = {}

    def load(self) -> Any:
        check_pickle(self._file, self._path)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{_OLD_MODULES.get(module, module)}.{name}"
        if dotted in _DTYPES:
            return _DTYPES[dotted]
        if dotted in _FUNCTIONS:
            return lambda *args: _FUNCTIONS[dotted](*args)
        if dotted in _RECORDS or dotted in self._records:
            return type("Record", (Record,), {"origin": dotted})
        raise RefusedClass(
            f"{self._path} holds a pickled {printable(dotted)}, which is refused: an import runs no code "
            "from its source. If the values of that class are not needed, name it in ignore_classes "
            "(--ignore-class) and they are left out. Otherwise save them again as tensors and dicts."
        )

    def persistent_load(self, identity: Any) -> Storage:
        kind, dtype, key, _, count, *view = identity
        if kind != "storage" or self._locate is None or any(view) or not isinstance(dtype, torch.dtype):
            raise pickle.UnpicklingError(f"unexpected reference to a {kind}")
        if key not in self.storages:
            self.storages[key] = Storage(self._locate(key, count * dtype.itemsize), dtype)
        return self.storages[key]
