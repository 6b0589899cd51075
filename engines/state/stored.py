"""A saved tree as Python containers, with a `Stored` in the place of each tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from engines.errors import CheckpointError, printable
from engines.format.documents import MAX_DEPTH, checked_keys, damaged
from engines.format.tree import TENSOR_TAGS
from engines.state.codecs import codec_named, is_built_in
from engines.state.objects import CODEC, Described, checked
from engines.trees import map_leaves

_AS_IS = (str, int, float, bool, type(None))


@dataclass(slots=True, eq=False)
class Stored:
    """A tensor in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    span: int = -1
    owner: int | None = None
    """For `PerRank` state, the rank whose it is."""
    omitted: tuple[str, str] | None = None
    """If `trainable_only` left it out, its fingerprints."""
    kind: str = "tensor"
    working_copy: Stored | None = None
    """The loading rank's, if the ranks' differed. See `Sharded`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def dress(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give a plain tensor the class and `requires_grad` that it was saved with."""
        if self.kind == "tensor":
            return tensor
        if self.kind == "variable":
            return tensor.detach().requires_grad_()
        return nn.Parameter(tensor, requires_grad=self.kind == "parameter")


class Unread:
    """Stands in for a value whose codec needs tensors that have not been read yet."""


@dataclass
class Met:
    """What decoding has had to leave as `Described`."""

    objects: int = 0
    missing_codecs: set[str] = field(default_factory=set)


@dataclass
class Decoder:
    """Turns a tree's JSON back into values."""

    path: str
    tensors: Mapping[str, Stored]
    per_rank: Callable[[str], Any]
    values: Mapping[tuple[str, int | None], torch.Tensor]
    wanted: list[Stored]
    """Tensors that codecs need and `values` lacks. If there are any, read them and decode again."""
    met: Met = field(default_factory=Met)

    def decode(self, node: Any, depth: int = 0) -> Any:
        try:
            return self._decode(node, depth)
        except CheckpointError:
            raise
        except Exception as error:
            raise damaged(self.path, f"a value in it is malformed ({printable(repr(error))})") from error

    def _decode(self, node: Any, depth: int) -> Any:
        if type(node) in _AS_IS:
            return node
        if depth > MAX_DEPTH + 2:
            raise damaged(self.path, f"it is nested deeper than the limit of {MAX_DEPTH}")
        depth += 1
        if type(node) is list:
            return [self._decode(item, depth) for item in node]
        ((tag, content),) = node.items()
        if tag in TENSOR_TAGS:
            stored = self.tensors[content]
            if tag in ("parameter", "variable") and not (
                stored.dtype.is_floating_point or stored.dtype.is_complex
            ):
                raise ValueError(f"a {stored.dtype} tensor cannot require a gradient")
            return stored if tag == "tensor" else replace(stored, kind=tag)
        if tag == "dict":
            tensors = self.tensors
            return {
                # Plain tensors, which may be very many, are not worth a call each.
                key: tensors[item["tensor"]]
                if type(item) is dict and "tensor" in item and len(item) == 1
                else self._decode(item, depth)
                for key, item in content.items()
            }
        if tag == "pairs":
            keys = checked_keys([self._decode(key, depth) for key, _ in content])
            return {key: self._decode(item, depth) for key, (_, item) in zip(keys, content, strict=True)}
        if tag == "tuple":
            return tuple(self._decode(item, depth) for item in content)
        if tag == "int":
            return int(content, 16)
        if tag == "float":
            return float(content)
        if tag == "per_rank":
            return self.per_rank(content)
        if tag == "codec":
            name, payload = content
            return self._coded(name, payload, depth)
        if tag == "object":
            kind, name, data, details = content
            self.met.objects += 1
            return checked(Described(kind, name, self._decode(data, depth), self._decode(details, depth)))
        raise ValueError(f"unknown tag {tag}")

    def _coded(self, name: str, payload: Any, depth: int) -> Any:
        codec = codec_named(name)
        already, objects = len(self.wanted), self.met.objects
        encoded = self._decode(payload, depth)
        if codec is None:
            self.met.objects += 1
            self.met.missing_codecs.add(name := str(name))
            return Described(CODEC, name, encoded)
        if codec.container:
            return codec.decode(encoded)
        encoded = map_leaves(encoded, self._value)
        if len(self.wanted) > already:
            return Unread()
        if self.met.objects > objects:
            return Described(CODEC, name, encoded)
        try:
            return codec.decode(encoded)
        except Exception as error:
            if is_built_in(codec):
                raise
            raise CheckpointError(
                f'The codec "{name}" failed on a value in {self.path}: {error!r}'
            ) from error

    def _value(self, leaf: Any) -> Any:
        if isinstance(leaf, Described):
            return Described(leaf.kind, leaf.name, *map_leaves((leaf.data, leaf.details), self._value))
        if not isinstance(leaf, Stored):
            return leaf
        if (leaf.name, leaf.owner) in self.values:
            return leaf.dress(self.values[leaf.name, leaf.owner])
        self.wanted.append(leaf)
        return None


def top_level(tree: Any) -> list[tuple[Any, Any]] | None:
    """The encoded keys and values of a tree that is a mapping, so that each can be decoded by itself."""
    match tree:
        case {"dict": dict(entries)}:
            return list(entries.items())
        case {"pairs": list(pairs)} if all(type(pair) is list and len(pair) == 2 for pair in pairs):
            return [(key, value) for key, value in pairs]
        case {"codec": ["OrderedDict", {"dict": _} | {"pairs": _} as inner]}:
            return top_level(inner)
    return None
