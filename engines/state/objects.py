"""Instances of the user's own classes, such as dataclasses and enums, as data.

A checkpoint records the class's name only to compare it. The class itself always comes from the live program.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import sys
from typing import Any

import pydantic

from engines.state.codecs import codec_named
from engines.state.sharded import PerRank
from engines.trees import is_container

SCALARS = frozenset({int, float, str, bool, type(None)})
CODEC = "codec"
"""The kind of a codec's value that is not decoded yet: the codec is missing, or it holds other objects."""
SUBCLASS, SHARDS, REFERENCE = OTHER_KINDS = ("tensor", "shards", "reference")
"""A tensor subclass; a DTensor of those; a function, say, in such a tensor's context, which is only named."""


@dataclasses.dataclass(frozen=True, slots=True)
class Described:
    """An object without its class. `data` is what a reader gets that does not have the class."""

    kind: str
    name: str
    data: Any
    details: Any = None
    """What else is needed to make the object again."""

    def __hash__(self) -> int:
        return hash(repr(self.data))

    @property
    def class_name(self) -> str:
        return self.name.rpartition(":")[2]


def name_of(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class Kind:
    """How a family of classes is taken apart and made again. This one keeps the attributes."""

    name = "dataclass"
    has_parts = True
    """The data holds the object's own tensors and containers, so that those can be filled in place."""

    def covers(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")

    def fields(self, cls: Any) -> list[str]:
        """Those that the class declares."""
        declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else cls.__attrs_attrs__
        return [field.name for field in declared]

    def split(self, value: Any) -> tuple[Any, Any]:
        """The data and the details."""
        data = {name: getattr(value, name) for name in self.fields(type(value)) if hasattr(value, name)}
        if "__orig_class__" in (own := data | getattr(value, "__dict__", {})):
            del own["__orig_class__"]  # Left by a call such as Box[int]().
        # A class that keeps a handle or a cache from pickle keeps it from us.
        kept = value.__getstate__()
        left_out = getattr(value, "__dict__", {}).keys() - kept.keys() if isinstance(kept, dict) else ()
        return {name: item for name, item in own.items() if name not in left_out}, None

    def fits(self, live: Any, data: Any) -> bool:
        """Whether plain data, as `engines.load` gives it, stands for an object like `live`."""
        return isinstance(data, dict) and data.keys() >= set(self.fields(type(live)))

    def is_mutable(self, value: Any) -> bool:
        # Whatever is hashed by value may be a key somewhere.
        frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
        hashing: object = type(value).__hash__
        return not frozen and hashing in (None, object.__hash__)

    def make(self, cls: Any, like: Any, data: Any, details: Any) -> Any:
        """A new object. `like` is the live one, if there is one of that class."""
        value = cls.__new__(cls) if like is None else copy.copy(like)
        self.put(value, data, details)
        return value

    def put(self, value: Any, data: Any, details: Any) -> None:
        for name in getattr(value, "__dict__", {}).keys() - data.keys():
            if isinstance(getattr(type(value), name, None), functools.cached_property):
                del vars(value)[name]  # It was worked out from the old values.
        for name, item in data.items():
            if name in self.fields(type(value)):
                object.__setattr__(value, name, item)
            elif hasattr(value, "__dict__"):
                vars(value)[name] = item


class _Enum(Kind):
    name, has_parts = "enum", False

    def covers(self, cls: type) -> bool:
        return issubclass(cls, enum.Enum)

    def fields(self, cls: Any) -> list[str]:
        return []

    def split(self, value: Any) -> tuple[Any, Any]:
        items = value.value if type(value.value) is tuple else [value.value]
        return value.value if all(type(item) in SCALARS for item in items) else value.name, value.name

    def fits(self, live: Any, data: Any) -> bool:
        if isinstance(live, enum.Flag):
            return type(data) is int
        return any(type(own := self.split(member)[0]) is type(data) and own == data for member in type(live))

    def is_mutable(self, value: Any) -> bool:
        return False

    def make(self, cls: Any, like: Any, data: Any, details: Any) -> Any:
        # By name first: `auto()` numbers move when a member is added.
        if details in cls.__members__:
            return cls[details]
        return next((member for member in cls if self.split(member)[0] == data), None) or cls(data)


class _NamedTuple(Kind):
    name = "namedtuple"

    def covers(self, cls: type) -> bool:
        return issubclass(cls, tuple) and hasattr(cls, "_fields")

    def fields(self, cls: Any) -> list[str]:
        return list(cls._fields)

    def split(self, value: Any) -> tuple[Any, Any]:
        return value._asdict(), None

    def is_mutable(self, value: Any) -> bool:
        return False

    def make(self, cls: Any, like: Any, data: Any, details: Any) -> Any:
        items = (cls._field_defaults if like is None else like._asdict()) | data
        return cls._make(items[name] for name in cls._fields)


class _Pydantic(Kind):
    name = "pydantic"

    def covers(self, cls: type) -> bool:
        return issubclass(cls, pydantic.BaseModel)

    def fields(self, cls: Any) -> list[str]:
        return list(cls.model_fields)

    def split(self, value: Any) -> tuple[Any, Any]:
        data = {name: item for name, item in vars(value).items() if name in type(value).model_fields}
        details = {"set": sorted(value.model_fields_set), "private": value.__pydantic_private__}
        return data | (value.model_extra or {}), details

    def is_mutable(self, value: Any) -> bool:
        return not value.model_config.get("frozen")

    def make(self, cls: Any, like: Any, data: Any, details: Any) -> Any:
        return super().make(cls, cls.model_construct(**data) if like is None else like, data, details)

    def put(self, value: Any, data: Any, details: Any) -> None:
        # Not by validation, which would run the validators on their own results.
        fields, live = type(value).model_fields, vars(value) | data
        extra = {name: item for name, item in data.items() if name not in fields}
        details = details or {"set": data, "private": None}
        private = value.__pydantic_private__
        value.__setstate__(
            {
                "__dict__": {name: live[name] for name in fields if name in live},
                "__pydantic_extra__": None if value.model_extra is None else extra,
                "__pydantic_fields_set__": set(details["set"]),
                "__pydantic_private__": (private and private | (details["private"] or {}))
                or details["private"],
            }
        )


class _HuggingFaceConfig(Kind):
    name = "transformers"

    def covers(self, cls: type) -> bool:
        from_transformers = any(base.__module__.startswith("transformers.") for base in cls.__mro__)
        return from_transformers and hasattr(cls, "to_diff_dict") and hasattr(cls, "from_dict")

    def fields(self, cls: Any) -> list[str]:
        return []  # They come and go with the releases of transformers.

    def split(self, value: Any) -> tuple[Any, Any]:
        model_type = {"model_type": value.model_type} if hasattr(value, "model_type") else {}
        return model_type | vars(value), None

    def fits(self, live: Any, data: Any) -> bool:
        return isinstance(data, dict) and data.get("model_type") == getattr(live, "model_type", None)

    def is_mutable(self, value: Any) -> bool:
        return True

    def put(self, value: Any, data: Any, details: Any) -> None:
        vars(value).update(data)
        if data.get("model_type") == getattr(type(value), "model_type", None):
            vars(value).pop("model_type", None)


class _OmegaConf(Kind):
    name, has_parts = "omegaconf", False

    def covers(self, cls: type) -> bool:
        module = sys.modules.get("omegaconf")
        return module is not None and issubclass(cls, module.Container)

    def fields(self, cls: Any) -> list[str]:
        return []

    def split(self, value: Any) -> tuple[Any, Any]:
        return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False), None

    def fits(self, live: Any, data: Any) -> bool:
        return type(data) is (list if sys.modules["omegaconf"].OmegaConf.is_list(live) else dict)

    def is_mutable(self, value: Any) -> bool:
        return True

    def make(self, cls: Any, like: Any, data: Any, details: Any) -> Any:
        if like is None:
            return cls(data)
        self.put(value := copy.deepcopy(like), data, details)
        return value

    def put(self, value: Any, data: Any, details: Any) -> None:
        omegaconf = sys.modules["omegaconf"]
        with omegaconf.flag_override(value, ["readonly", "struct"], [False, False]):
            if isinstance(data, list):
                value[:] = data
                return
            live = self.split(value)[0]
            for key in live.keys() - data.keys():
                del value[key]
            for key, item in data.items():
                if type(item) in (dict, list) and type(live.get(key)) is type(item):
                    self.put(value[key], item, None)  # The user may hold that node.
                else:
                    value[key] = item


class _DictSubclass(Kind):
    """Such as a dict whose keys can be read as attributes."""

    name = "dict"

    def covers(self, cls: type) -> bool:
        return issubclass(cls, dict) and not cls.__module__.startswith(
            ("builtins", "collections", "engines.")
        )

    def fields(self, cls: Any) -> list[str]:
        return []

    def split(self, value: Any) -> tuple[Any, Any]:
        if isinstance(value, collections.defaultdict):
            raise TypeError("a subclass of defaultdict has a factory that only pickle could store")
        attributes = getattr(value, "__dict__", {})
        return dict(value), {name: item for name, item in attributes.items() if name not in value}

    def is_mutable(self, value: Any) -> bool:
        return type(value).__hash__ is None

    def make(self, cls: Any, like: Any, data: Any, details: Any) -> Any:
        return super().make(cls, None, data, details)

    def put(self, value: Any, data: Any, details: Any) -> None:
        base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict

        def change(method: str, *args: Any) -> None:
            """By the class's own method, which may keep attributes in step, unless that is read-only."""
            try:
                getattr(value, method)(*args)
            except Exception:
                getattr(base, method)(value, *args)

        attributes = getattr(value, "__dict__", {})
        attributes.update(details or {})  # Its methods may need these, as a cache needs its size.
        # Keys that are out of order go too, since a cache evicts by that order.
        in_order = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(value, data, strict=False))
        for key in list(value)[len(list(in_order)) :]:
            change("__delitem__", key)
        for key, item in data.items():
            change("__setitem__", key, item)
        attributes.update(details or {})


# The first that covers a class is its kind. A model's output is both a dict and a dataclass.
KINDS = {
    kind.name: kind
    for kind in (
        _Enum(),
        _NamedTuple(),
        _Pydantic(),
        _OmegaConf(),
        _HuggingFaceConfig(),
        _DictSubclass(),
        Kind(),
    )
}


def kind_of(cls: type) -> Kind | None:
    """An object that saves itself is of no kind, whatever else it is."""
    if cls in SCALARS or cls is dict or cls is list or cls is tuple or cls is Described:
        return None
    if hasattr(cls, "checkpoint_state") or hasattr(cls, "restore_state"):
        return None
    if all(callable(getattr(cls, name, None)) for name in ("state_dict", "load_state_dict")):
        return None
    if cls.__module__.startswith("engines.state."):
        return None
    return next((kind for kind in KINDS.values() if kind.covers(cls)), None)


def describe(value: Any) -> Described | None:
    if (kind := kind_of(type(value))) is None:
        return None
    return Described(kind.name, name_of(type(value)), *kind.split(value))


def checked(saved: Described) -> Described:
    """Raises `ValueError` unless it has its kind's form."""
    match saved:
        case Described("enum", str(), _, str() | None) | Described("omegaconf", str(), dict() | list()):
            return saved
        case Described("dict", str(), dict(), dict()) | Described("reference", str(), None):
            return saved
        case Described("shards", str(), PerRank() | list(), dict()):
            return saved
        case (
            Described("dataclass" | "namedtuple" | "transformers", str(), dict(fields), None)
            | Described("pydantic", str(), dict(fields), {"set": list(), "private": dict() | None})
            | Described("tensor", str(), dict(fields), {"shape": tuple(), "stride": tuple(), "context": _})
        ) if all(type(name) is str for name in fields):
            return saved
    raise ValueError(f"an object of the kind {saved.kind} has another form")


def plain_form(saved: Described, data: Any) -> Any:
    """What stands for an object without its class, given its `data` with no `Described` left in it."""
    if saved.kind == _NamedTuple.name and isinstance(data, dict):
        return tuple(data.values())
    if saved.kind != CODEC or (codec := codec_named(saved.name)) is None:
        return data
    return codec.decode(list(map(hashable, data)) if saved.name in ("set", "frozenset") else data)


def without_classes(tree: Any) -> Any:
    """`tree` with plain data in the place of each `Described`."""
    if isinstance(tree, Described):
        data = without_classes(tree.data)
        with contextlib.suppress(Exception):  # A user's codec may need the classes of what it holds.
            return plain_form(tree, data)
        return data
    if not is_container(tree):
        return tree
    if isinstance(tree, dict):
        items = [(hashable(without_classes(key)), without_classes(item)) for key, item in tree.items()]
        (tree := copy.copy(tree)).clear()
        for key, item in items:
            tree[key] = item
        return tree
    return like_sequence(tree, list(map(without_classes, tree)))


def like_sequence(sequence: Any, items: list[Any]) -> Any:
    maxlen = getattr(sequence, "maxlen", None)
    return type(sequence)(items) if maxlen is None else type(sequence)(items, maxlen)


def hashable(data: Any) -> Any:
    """The plain data of a key, or of a set's member, has tuples for dicts and lists."""
    if type(data) in (dict, list, tuple):
        return tuple(map(hashable, data.values() if type(data) is dict else data))
    return frozenset(data) if type(data) is set else data
