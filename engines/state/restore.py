"""Planning a load: what to read into where, what does not fit, and what to do once it is all read."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from engines.errors import CheckpointError, printable
from engines.state import subclasses, values
from engines.state.changes import Adaptation
from engines.state.codecs import codec_for
from engines.state.live_classes import LiveClasses
from engines.state.objects import OTHER_KINDS, SCALARS, Described
from engines.state.paths import child_name
from engines.state.sharded import ELSEWHERE as ELSEWHERE
from engines.state.sharded import PerRank, Piece, Sharded, is_distributed, memory_identity
from engines.state.stored import Stored
from engines.state.tensors import NO_MEMORY, lacks_memory
from engines.trees import is_container, map_leaves, walk

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


@dataclass
class LoadPlan:
    notes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    reads: list[tuple[Stored, Sequence[Piece]]] = field(default_factory=list)
    callbacks: list[tuple[str, Callable[[], object]]] = field(default_factory=list)
    unchanged: list[tuple[Stored, Sharded]] = field(default_factory=list)
    """Tensors that the checkpoint left out, and whose live values must match its fingerprints."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    filled: dict[Hashable, Stored] = field(default_factory=dict)
    misshapen: set[Hashable] = field(default_factory=set)
    """Live tensors, by identity, that are left alone since the saved ones have other shapes."""
    fetched: dict[tuple[str, int | None, str], torch.Tensor] = field(default_factory=dict)
    classes: LiveClasses = field(default_factory=LiveClasses)
    taken: dict[int, tuple[object, Any]] = field(default_factory=dict)
    """By `id()`, the live values that are changed in place, each with what it is changed to."""
    strict: bool = True
    renamable: set[int] = field(default_factory=set)
    """By `id()`, the parameters that their module's own code may load from other keys."""
    reshaped: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """By `id()`, the saved shape of each parameter that its module's own code has yet to give it."""
    adaptation: Adaptation = field(default_factory=Adaptation)


@dataclass
class LoadContext:
    """What `restore_state` plans its load with. Nothing live changes until every rank's plan is accepted."""

    plan: LoadPlan
    parameter_names: Mapping[int, str] = field(default_factory=dict)
    """By `id()`, the name of each parameter that a module in the state owns."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What was put in `SaveContext.notes` for this top-level entry."""
    rank: int = 0
    world_size: int = 1
    saved_world_size: int = 1
    partial: bool = False
    """The checkpoint was imported from a source that lacks some state."""
    name: str = ""

    @property
    def classes(self) -> LiveClasses:
        return self.plan.classes

    def take(self, live: object, saved: Any) -> bool | None:
        """Claim `live` for `saved`. If it stands in another place too: whether that has the same to load."""
        if id(live) not in self.plan.taken:
            self.plan.taken[id(live)] = live, saved
            return None
        with contextlib.suppress(ValueError, RuntimeError):  # Arrays have no plain equality.
            return bool(self.plan.taken[id(live)][1] == saved)
        return False

    def at(self, *keys: object) -> LoadContext:
        """The context for what lies under `keys`, so that messages name it."""
        name = self.name
        for key in keys:
            name = child_name(name, key)
        child = object.__new__(type(self))
        vars(child).update(vars(self), name=name)
        return child

    def missing(self, key: object) -> None:
        """The live state has `key`, and the checkpoint does not."""
        self.plan.missing.append(child_name(self.name, key))

    def unexpected(self, key: object) -> None:
        """The checkpoint has `key`, and this rank does not. That counts if no rank does."""
        self.plan.unexpected.append(printable(child_name(self.name, key)))

    def mismatch(self, message: str) -> None:
        self.plan.mismatched.append(f"{printable(self.name)}: {message}")

    def warn(self, message: str) -> None:
        self.plan.warnings.append(message)

    def after(self, callback: Callable[[], object]) -> None:
        """Run `callback` once all ranks have read and verified everything. It may run collectives."""
        self.plan.callbacks.append((self.name, callback))

    def fetch(self, saved: Any) -> Any:
        """`saved` with new CPU tensors, which hold their values by the time that callbacks run."""
        return map_leaves(saved, self._fetch_leaf, _is_plain_container)

    def fill(self, live: Any, saved: Any) -> Any:
        """Plan to load tensors and objects in place. Returns what should take the place of `live`."""
        if isinstance(saved, PerRank) or isinstance(live, PerRank):
            if not hasattr(type(live), "restore_state"):
                return self._fill_own(live, saved)
        elif isinstance(live, torch.Tensor | Sharded):
            self._fill_tensor(live, saved)
            return live
        # A subclass of dict, such as a module's state dict, was saved as a plain one or as an object.
        is_object = values.live_kind(live) and not (isinstance(live, dict) and isinstance(saved, dict))
        if is_object or not values.has_targets(live):
            return values.refill(self, live, saved)
        if isinstance(live, dict | list | tuple | deque) and not values.loads_itself(live):
            return self._fill_container(live, saved)
        if type(live) in values.NAMESPACES:
            self._fill_container(vars(live), values.namespace_fields(live, saved))
        else:
            self._fill_object(live, saved)
        return live

    def fill_at(self, key: object, live: Any, saved: Any) -> Any:
        """`at(key).fill(live, saved)`, with a short cut for plain tensors, which may be very many."""
        if (
            type(live) in _PLAIN_TENSORS
            and type(saved) is Stored
            and live.dtype is saved.dtype
            and live.layout is torch.strided
            and live.shape == saved.shape
            and saved.omitted is None
            and live.is_contiguous()
            and not (live.storage_offset() and lacks_memory(live))
            and (identity := memory_identity(live))
            and identity not in (filled := self.plan.filled)
        ):
            filled[identity] = saved
            self.plan.reads.append((saved, (Piece(live.detach() if live.requires_grad else live),)))
            return live
        context = self.at(key)
        if not self.name:
            context.notes = self.plan.notes.get(context.name, {})
        return context.fill(live, saved)

    def fill_keys(self, live: Mapping[Any, Any], saved: Any) -> dict[Any, Any]:
        """`fill` by key. Keys that only one side has are reported, and left out of the result."""
        if not isinstance(saved, dict):
            self.mismatch(f"a mapping here, but {_kind(saved)} in the checkpoint")
            return {}
        if live.keys() == saved.keys():
            return {key: self.fill_at(key, value, saved[key]) for key, value in live.items()}
        saved = values.with_live_keys(self, live, saved)
        filled = {key: self.fill_at(key, value, saved[key]) for key, value in live.items() if key in saved}
        for key, value in live.items():
            # Formats that store a tie once have it under one of its names only.
            if key not in saved and _identity(value) not in self.plan.filled:
                self.missing(key)
        for key in saved:
            if key not in live:
                self.unexpected(key)
        return filled

    def adopt(self, live: Any, saved: Any) -> Any:
        """`fetch` for a `load_state_dict`: `live` only tells where tensors belong, and may differ in form."""
        if isinstance(saved, PerRank):
            if saved.value is ELSEWHERE:
                self._warn_elsewhere()
                return live
            return PerRank(self.adopt(live.value if isinstance(live, PerRank) else live, saved.value))
        if type(saved) in SCALARS and type(live) in SCALARS:
            return saved
        if saved is not None and values.loads_itself(live) and not codec_for(live):
            return self.fill(live, saved)
        if isinstance(saved, Described) and saved.kind in OTHER_KINDS:
            return subclasses.adopt_subclass(self, live, saved)
        if isinstance(saved := values.as_described(live, saved), Described):
            return values.rebuild(self, live, saved)
        if isinstance(saved, Stored) and (is_distributed(live) or isinstance(live, Sharded)):
            return self.fill(live, saved)
        if (
            isinstance(saved, Stored)
            and isinstance(live, torch.Tensor)
            and live.device.type not in ("cpu", "meta")
        ):
            return saved.dress(
                self.fill(torch.empty(saved.shape, dtype=saved.dtype, device=live.device), saved)
            )
        if isinstance(saved, dict):
            if not isinstance(live, dict):
                self._note_absent_object()
            self.classes.add(live)
            saved = values.with_live_keys(self, live, saved)
            adopted, known = copy.copy(saved), live if isinstance(live, dict) else {}
            for key, value in saved.items():
                adopted[key] = self.at(key).adopt(known.get(key), value)
            return adopted
        if type(live) in values.NAMESPACES and type(saved) is type(live):
            return type(live)(**self.adopt(vars(live), vars(saved)))
        if is_container(saved):
            self.classes.add(live)
            return values.adopt_sequence(self, live, saved)
        return self.fetch(saved)

    def _note_absent_object(self) -> None:
        inner = self.notes.get("inner_objects")
        if isinstance(inner, dict) and self.name in inner:
            self.warn(
                f"{printable(self.name)} was a {printable(inner[self.name])}, and there is none here to load "
                "into, so its state dict stands in its place. Make that object before the load."
            )

    def _fetch_leaf(self, saved: Any) -> Any:
        if isinstance(saved, PerRank):
            if saved.value is ELSEWHERE:
                self._warn_elsewhere()
                return PerRank(None)
            return PerRank(self.fetch(saved.value))
        if not isinstance(saved, Stored):
            return self.adopt(None, saved) if isinstance(saved, Described | dict) else saved
        if saved.omitted is not None:
            self.mismatch(
                f"trainable_only left {printable(saved.name)} out, and there is no live one to keep"
            )
            return None
        fetched, plain = self.plan.fetched, (saved.name, saved.owner, "tensor")
        if plain not in fetched:
            try:
                fetched[plain] = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
            except (RuntimeError, MemoryError) as error:
                raise CheckpointError(
                    f"There is no memory for {printable(saved.name)}, which has {saved.nbytes:,} bytes."
                ) from error
            self.plan.reads.append((saved, (Piece(fetched[plain]),)))
        key = (saved.name, saved.owner, saved.kind)
        if key not in fetched:
            fetched[key] = saved.dress(fetched[plain])
        return fetched[key]

    def _warn_elsewhere(self) -> None:
        self.warn(
            f"{printable(self.name)} is PerRank state of {self.saved_world_size} ranks, and this job has "
            f"{self.world_size}, so it is left as it is. engines.load gives every rank's value."
        )

    def _fill_own(self, live: Any, saved: Any) -> Any:
        if isinstance(saved, PerRank):
            saved = saved.value
        if saved is ELSEWHERE:
            self._warn_elsewhere()
            return live
        if not isinstance(live, PerRank):
            return self.fill(live, saved)
        value = self.fill(live.value, saved)
        self.after(lambda: setattr(live, "value", value))
        return live

    def _fill_tensor(self, live: torch.Tensor | Sharded, saved: Any) -> None:
        if subclasses.wraps_tensors(live) or (isinstance(saved, Described) and saved.kind in OTHER_KINDS):
            subclasses.fill_subclass(self, live, saved)
        elif not isinstance(saved, Stored | torch.Tensor):
            self.mismatch(f"a tensor here, but {_kind(saved)} in the checkpoint")
        elif live.shape != saved.shape:
            self.mismatch(f"shape {tuple(live.shape)} here, but {tuple(saved.shape)} in the checkpoint")
            if identity := _identity(live):
                self.plan.misshapen.add(identity)
        elif live.dtype != saved.dtype and not (
            live.dtype.is_floating_point and saved.dtype.is_floating_point
        ):
            self.mismatch(f"{live.dtype} here, but {saved.dtype} in the checkpoint")
        elif isinstance(live, torch.Tensor) and (
            live.layout != torch.strided or isinstance(saved, torch.Tensor)
        ):
            if isinstance(saved, torch.Tensor) and saved.layout == live.layout:
                self.after(lambda: _copy(live, saved))
            else:
                self.mismatch("sparse on one side and dense on the other")
        elif isinstance(saved, Stored):
            self._read(live if isinstance(live, Sharded) else Sharded.of(live), saved)
        else:
            self.mismatch("a sharded tensor here, but a sparse one in the checkpoint")

    def _read(self, live: Sharded, saved: Stored) -> None:
        for data, _, _ in live.pieces:
            if data.is_meta:
                self.mismatch("it is on the meta device; give it memory first, with to_empty()")
                return
            if lacks_memory(data):
                self.mismatch(NO_MEMORY)
                return
            if not data.is_contiguous() and any(
                n > 1 and not s for n, s in zip(data.shape, data.stride(), strict=True)
            ):
                self.mismatch("it is an expanded tensor, whose elements share memory; clone() it first")
                return
        identity = live.identity or live
        first = self.plan.filled.get(identity)
        if first is None:
            self.plan.filled[identity] = saved
            if saved.omitted is None:
                self.plan.reads.append((saved, live.pieces))
                self._read_working_copy(live.working_copy, saved.working_copy)
            else:
                self.plan.unchanged.append((saved, live))
        elif first.name != saved.name and saved.omitted is None:
            self._compare_tie(live, saved, first)

    def _read_working_copy(self, live: torch.Tensor | None, saved: Stored | None) -> None:
        """It is put in place last, once the owner has made its copy anew from the ranks' pieces."""
        if live is not None and saved is not None and live.shape == saved.shape:
            values = self.fetch(saved)
            self.after(lambda: _copy(live, values))

    def _compare_tie(self, live: Sharded, saved: Stored, first: Stored) -> None:
        """Tied here but not in the checkpoint, which is harmless only if the two are equal."""
        copies = [piece._replace(data=torch.empty_like(piece.data)) for piece in live.pieces]
        self.plan.reads.append((saved, copies))

        def compare() -> None:
            if not all(torch.equal(a.data, b.data) for a, b in zip(live.pieces, copies, strict=True)):
                self.warn(
                    f"{printable(first.name)} and {printable(saved.name)} are tied here but differ in the "
                    "checkpoint. Both now have the first one's values."
                )

        self.after(compare)

    def _fill_container(self, live: Any, saved: Any) -> Any:
        if isinstance(live, dict):
            grown = {}
            if isinstance(saved, dict) and live.keys() != saved.keys():
                saved = values.with_live_keys(self, live, saved)
                grown = {
                    key: item for key, item in saved.items() if key not in live and not _has_stored(item)
                }
                saved = {key: item for key, item in saved.items() if key not in grown}
            filled = self.fill_keys(live, saved) | self.adopt(None, grown)
            self.after(lambda: _assign(live, filled.items()))
            return live
        if not isinstance(saved, list | tuple | deque) or len(saved) != len(live):
            self.mismatch(f"{_kind(live)} here, but {_kind(saved)} in the checkpoint")
            return live
        child = (replace(self, name=f"{self.name}/{index}") for index in range(len(live)))
        items = [context.fill(*pair) for context, *pair in zip(child, live, saved, strict=True)]
        if isinstance(live, tuple):
            return tuple(items)
        self.after(lambda: _assign(live, enumerate(items)))
        return live

    def _fill_object(self, live: Any, saved: Any) -> None:
        if hasattr(type(live), "restore_state"):
            live.restore_state(saved, self)
        elif isinstance(live, torch.Generator):
            if isinstance(saved, torch.Generator):
                self.after(lambda: live.set_state(saved.get_state()))
            else:
                self.mismatch(f"a generator here, but {_kind(saved)} in the checkpoint")
        else:
            self.classes.add_owner(type(live))
            state = self.adopt(live.state_dict(), saved)
            self.after(lambda: live.load_state_dict(state))


def _assign(container: Any, items: Iterable[tuple[Any, Any]]) -> None:
    for key, item in items:
        container[key] = item


def _copy(live: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.no_grad():
        live.copy_(saved)


def _is_plain_container(saved: Any) -> bool:
    return is_container(saved) and not values.has_described_keys(saved)


def _has_stored(saved: Any) -> bool:
    return any(
        _has_stored(leaf.data) if isinstance(leaf, Described) else isinstance(leaf, Stored | PerRank)
        for _, leaf in walk(saved)
    )


def _identity(live: Any) -> Hashable | None:
    if isinstance(live, torch.Tensor) and live.layout == torch.strided and not subclasses.wraps_tensors(live):
        return Sharded.of(live).identity
    return (live.identity or live) if isinstance(live, Sharded) else None


def _kind(value: Any) -> str:
    if isinstance(value, list | tuple | deque):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, Described):
        return f"a {printable(value.class_name)}"
    return "a tensor" if isinstance(value, Stored) else f"a {type(value).__name__}"
