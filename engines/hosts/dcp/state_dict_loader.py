"""`load`, with DCP's signature."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, cast

import torch
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import state_dict_loader as torch_loader
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader

from engines import torch_private
from engines.errors import StateMismatch
from engines.hosts.dcp import folders, keys
from engines.hosts.dcp.failures import as_dcp_does
from engines.hosts.dcp.folders import CheckpointId, Folder
from engines.hosts.dcp.readers import DcpItems, ItemReader, OurItems, Outline, SavedMetadata
from engines.hosts.dcp.writers import writers
from engines.ranks.team import team_finder
from engines.state.codecs import is_stateful
from engines.state.restore import LoadContext
from engines.state.sharded import PerRank, Sharded
from engines.state.stored import Stored
from engines.trees import walk

_LISTED = 20


def load(
    state_dict: MutableMapping[str, Any],
    storage_reader: StorageReader | None = None,
    *,
    checkpoint_id: CheckpointId = None,
    planner: LoadPlanner | None = None,
    process_group: ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Load in place, from a checkpoint of zero-ckpt's or of DCP's. No code from either is run."""
    _load(state_dict, storage_reader, checkpoint_id, planner, process_group, no_dist=no_dist)


def load_state_dict(
    state_dict: MutableMapping[str, Any],
    storage_reader: StorageReader,
    process_group: ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: LoadPlanner | None = None,
) -> None:
    """The older spelling of `load`. A planner or reader of the user's plans on `coordinator_rank`."""
    storage_reader.reset()
    _load(state_dict, storage_reader, None, planner, process_group, coordinator_rank, no_dist=no_dist)


def _load(
    state_dict: MutableMapping[str, Any],
    storage_reader: StorageReader | None,
    checkpoint_id: CheckpointId,
    planner: LoadPlanner | None,
    process_group: ProcessGroup | None,
    coordinator: int = 0,
    *,
    no_dist: bool,
) -> None:
    how: dict[str, Any] = {"planner": planner, "process_group": process_group, "no_dist": no_dist}
    by_torch: Callable[..., None] = functools.partial(torch_loader.load, **how)
    if coordinator != 0:  # Only torch's older spelling takes one.
        by_torch = functools.partial(torch_loader.load_state_dict, coordinator_rank=coordinator, **how)
    own, group = writers(), None if no_dist else process_group
    with as_dcp_does(), own.turn:
        own.wait()
        reader = folders.pointed(storage_reader, checkpoint_id, own.config.storage_options, reader=True)
        if type(reader) is not FileSystemReader and type(reader) is not torch_private.dcp_fsspec_reader():
            # It is for another format or storage, which it knows best.
            by_torch(state_dict, storage_reader=reader)
            return
        folder, timeout = Folder.of(reader, own.config.storage_options), own.config.timeout
        team = team_finder(timeout, collective=not no_dist, group=group)()
        theirs = team.on_rank_zero("load()", lambda: folders.written_by_dcp(folder.location, timeout), bool)
        by_planner = theirs or (planner is not None and type(planner) is not DefaultLoadPlanner)
        gives_state = is_stateful if by_planner else keys.gives_state_dict
        # In one order on every rank, since the objects' methods may run collectives.
        order = sorted(state_dict, key=str)
        objects = {key: state_dict[key] for key in order if gives_state(state_dict[key])}
        live = dict(state_dict) | {key: value.state_dict() for key, value in objects.items()}
        if by_planner:
            # Taken now, since a planner first puts `None` in the place of objects that it does not know.
            values = [leaf for _, leaf in walk(live) if not isinstance(leaf, torch.Tensor)]
            with team.exchange("load()"):
                items = DcpItems(folder, team, reader, values) if theirs else OurItems(folder, team, values)
            by_torch(live, storage_reader=ItemReader(items, reader))
        else:
            writer = own.writer(group, no_dist=no_dist, engine="fast", options=folder.options)
            wanted = _Wanted(live, cast(DefaultLoadPlanner, planner or DefaultLoadPlanner()))
            writer.load(wanted, folder.path)
            if planner is not None:
                wanted.tell_planner(folder, reader.load_id, is_coordinator=team.rank == coordinator)
    for key in order:
        if key in objects:
            objects[key].load_state_dict(live[key])
        else:
            state_dict[key] = live[key]


def __getattr__(name: str) -> Any:
    return getattr(torch_loader, name)


class _Asked(Mapping[str, "_Asked"]):
    """Dotted keys in every nesting that could stand for them, worked out as far as the loader looks."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    @functools.cached_property
    def _below(self) -> dict[str, list[str]]:
        below: dict[str, list[str]] = {}
        for name in self._names:
            for key in itertools.accumulate(name.split("."), "{}.{}".format):
                below.setdefault(key, []).extend([name[len(key) + 1 :]] if key != name else [])
        return below

    def __getitem__(self, key: str) -> _Asked:
        return _Asked(self._below[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._below)

    def __len__(self) -> int:
        return len(self._below)


class _Wanted(dict[Any, Any]):
    """Matches a live state by dotted keys.

    Its own items tell the loader which entries to decode, and which of the keys that only some ranks saved.
    """

    def __init__(self, live: dict[Any, Any], planner: DefaultLoadPlanner) -> None:
        self._live, self._planner = live, planner
        self._saved: list[keys.Entry] = []
        self._save_id: str | None = None
        self._entries = [_with_memory(entry) for entry in self._leaves(live)]
        self.update(_Asked([entry.name for entry in self._entries]))
        # The loader also looks here for the modules that name an optimizer's parameters.
        self.update({key: value for key, value in live.items() if hasattr(type(value), "restore_state")})

    def _leaves(self, branch: Any, above: keys.Entry | None = None) -> Iterator[keys.Entry]:
        for entry in keys.children(branch, above):
            if self._planner.flatten_state_dict and keys.is_branch(entry.value) and entry.value:
                yield from self._leaves(entry.value, entry)
            else:
                yield entry

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        self._saved = list(keys.saved_entries(saved))
        self._save_id = folders.note_of(context.plan.notes).get("save_id")
        found = {entry.name: entry.value for entry in self._saved}
        context.classes.add(self._live)
        missing = []
        for entry in self._entries:
            if self._planner.flatten_state_dict and keys.is_branch(entry.value):
                if keys.is_branch(found.get(entry.name)) and found[entry.name]:
                    context.warn(
                        f"{entry.name} is empty here, so what the checkpoint has under it is not loaded, as "
                        "in DCP. For an optimizer, get_state_dict gives the keys before the first step."
                    )
            elif entry.name not in found:
                missing.append(entry.name)
            elif isinstance(entry.value, torch.Tensor) and isinstance(found[entry.name], Stored):
                _fill_tensor(entry, found[entry.name], context)
            else:
                _replace(entry, found[entry.name], context)
        if missing and not self._planner.allow_partial_load:
            more = f" and {len(missing) - _LISTED} more" if missing[_LISTED:] else ""
            raise StateMismatch(
                f"Missing key in checkpoint state_dict: {', '.join(missing[:_LISTED])}{more}. Nothing was "
                "changed. Pass DefaultLoadPlanner(allow_partial_load=True) to load the rest.",
                missing,
            )

    def tell_planner(self, folder: Folder, load_id: str, *, is_coordinator: bool) -> None:
        """Leave in the planner what DCP's load does, since callers look there for the checkpoint's keys."""
        planner, flatten = self._planner, self._planner.flatten_state_dict
        leaves = [entry for entry in self._entries if not (flatten and keys.is_branch(entry.value))]
        outlines = {entry.name: Outline.of(entry) for entry in self._saved if not keys.is_branch(entry.value)}
        planner.metadata = SavedMetadata(outlines, folder, self._save_id, load_id, whole=False)
        planner.original_state_dict, planner.is_coordinator = self._live, is_coordinator
        planner.state_dict = {entry.name: entry.parent[entry.key] for entry in leaves}
        planner.mappings = {entry.name: entry.path for entry in leaves if flatten}


def _with_memory(entry: keys.Entry) -> keys.Entry:
    """DCP's planner puts an empty tensor in the place of one on the meta device."""
    value = entry.value
    if not isinstance(value, torch.Tensor) or torch_private.is_sharded_tensor(value) or not value.is_meta:
        return entry
    DefaultLoadPlanner().set_up_planner(holder := {"tensor": value}, Metadata({}))
    entry.parent[entry.key] = holder["tensor"]
    return entry._replace(value=holder["tensor"])


def _fill_tensor(entry: keys.Entry, saved: Stored, context: LoadContext) -> None:
    live: Any = entry.value
    if live.size() != saved.shape:
        raise StateMismatch(
            f"Size mismatch between saved {torch.Size(saved.shape)} and current: {live.size()} for "
            f"{entry.name}. Nothing was changed.",
            mismatched=[entry.name],
        )
    if type(live) is not torch.Tensor:
        live = keys.own_chunks(entry.name, live) or live
    if live.dtype == saved.dtype or (live.dtype.is_floating_point and saved.dtype.is_floating_point):
        context.fill_at(entry.name, live, saved)
        return
    # DCP converts between all dtypes, as `copy_` does.
    targets = (live if isinstance(live, Sharded) else Sharded.of(live)).pieces
    read = [piece._replace(data=torch.empty_like(piece.data, dtype=saved.dtype)) for piece in targets]
    context.fill_at(entry.name, Sharded(saved.shape, saved.dtype, read), saved)
    for target, source in zip(targets, read, strict=True):
        context.after(functools.partial(target.data.copy_, source.data))


def _replace(entry: keys.Entry, saved: Any, context: LoadContext) -> None:
    live = entry.value
    if type(live) is torch.Tensor and isinstance(saved, int | float | str | None):
        value = saved  # As in DCP, where a step or a learning rate was saved before it became a tensor.
    elif isinstance(live, PerRank | Sharded | torch.Tensor) or hasattr(type(live), "restore_state"):
        value = context.fill_at(entry.name, live, saved)
    elif isinstance(saved, Stored):
        raise StateMismatch(
            f"{entry.name} is a tensor in the checkpoint, but a {type(live).__name__} here. Give a tensor "
            f"of shape {saved.shape} to load it into.",
            mismatched=[entry.name],
        )
    else:
        value = context.at(*entry.path).adopt(live, saved)
    if value is not live:
        context.after(functools.partial(operator.setitem, entry.parent, entry.key, value))
