"""One quick walk over a module's parts, for all that a save must know of them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch import Tensor, nn

from engines.torch_private import any_has_save_code, buffers_in, child_tables, listed_tensors

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class ModuleParts:
    """As they are now. Each of torch's own iterators takes about as long as `state_dict()`."""

    def __init__(self, module: nn.Module) -> None:
        parts, level, links = {id(module): module}, [module], list[object]()
        while level:
            tables = child_tables(level)
            links.append(list(map(len, tables)))  # Which parent each child has.
            tables = list(filter(None, tables))
            children = [child for table in tables for child in table.values()]
            links += [[name for table in tables for name in table.keys()], list(map(id, children))]  # noqa: SIM118
            new = {id(child): child for child in children if child is not None and id(child) not in parts}
            parts |= new
            level = list(new.values())
        self._parts = list(parts.values())
        types = list(map(type, self._parts))
        self._types = set(types)
        self.signature: object = types, links
        """Equal for as long as the same parts are in the same places."""

    def has(self, kind: type) -> bool:
        return any(issubclass(own, kind) for own in self._types)

    @cached_property
    def saves_itself(self) -> bool:
        return any_has_save_code(self._parts, self._types)

    def listed(self) -> tuple[object, list[Any]] | None:
        """A signature of the state dict's keys and metadata, and its tensors, if those need no call."""
        return None if self.saves_itself else listed_tensors(self._parts, self._types)

    @cached_property
    def buffers(self) -> set[int]:
        """By `id()`."""
        return set(map(id, buffers_in(self._parts)))

    @cached_property
    def renormalised(self) -> list[Tensor]:
        """The weights that a forward pass changes."""
        kinds = {kind for kind in self._types if issubclass(kind, _EMBEDDINGS)}
        layers = [part for part in self._parts if type(part) in kinds] if kinds else []
        return [
            layer.weight for layer in layers if isinstance(layer, _EMBEDDINGS) and layer.max_norm is not None
        ]
