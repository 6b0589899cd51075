"""Both kinds of folder as DCP's planners see them: a `Metadata`, and items that are read on request."""

from __future__ import annotations

import contextlib
import functools
import io
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, FileSystemReader
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from engines.catalog.entries import look_at
from engines.convert.containers.dcp_folder import Chunked, DcpFolder, Item
from engines.convert.containers.lazy import fresh
from engines.errors import CheckpointError, CheckpointNotFound, StateMismatch
from engines.format.manifest import ByRank
from engines.format.names import MANIFEST
from engines.format.regions import Box
from engines.hosts.dcp import keys
from engines.hosts.dcp.folders import Folder, note_of
from engines.hosts.dcp.pickled import vet
from engines.hosts.dcp.writers import writers
from engines.loading.own_view import OwnView
from engines.ranks.team import Team, team_of
from engines.reader.checkpoint import why_none_at
from engines.reader.session import Session
from engines.reader.source import SavedFiles
from engines.reader.transfer import ReadOptions
from engines.state import restore
from engines.state.objects import without_classes
from engines.state.sharded import ELSEWHERE, PerRank, Piece
from engines.state.stored import Stored
from engines.state.tensors import box_view

_BATCH_BYTES = 256 << 20


class Outline(NamedTuple):
    """A leaf of a state, with no hold on its memory."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    boxes: list[Box] | None = None
    """Without them it is one chunk, since any part of it can be read."""

    @classmethod
    def of(cls, entry: keys.Entry) -> Outline:
        if isinstance(entry.value, torch.Tensor):
            return cls(entry.path, entry.value.size(), entry.value.dtype)
        if isinstance(entry.value, Stored):
            return cls(entry.path, entry.value.shape, entry.value.dtype)
        return cls(entry.path)

    def for_dcp(self) -> dcp.TensorStorageMetadata | dcp.BytesStorageMetadata:
        if self.dtype is None:
            return dcp.BytesStorageMetadata()
        boxes = [Box((0,) * len(self.shape), self.shape)] if self.boxes is None else self.boxes
        chunks = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(sizes)) for at, sizes in boxes]
        return dcp.TensorStorageMetadata(dcp.TensorProperties(self.dtype), torch.Size(self.shape), chunks)


def _metadata(outlines: Mapping[str, Outline], about: dcp.StorageMeta, items: object) -> dcp.Metadata:
    return dcp.Metadata(
        state_dict_metadata={name: leaf.for_dcp() for name, leaf in outlines.items()},
        planner_data={name: leaf.path for name, leaf in outlines.items()},
        storage_data=items,
        storage_meta=about,
        version=CURRENT_DCP_VERSION,
    )


class OurItems:
    """Of a checkpoint in our format. All that is read is verified.

    An object's class comes from the `live` values. Without those it is read as plain data.
    """

    def __init__(self, folder: Folder, team: Team, live: list[Any] | None = None) -> None:
        self._folder, self._live, location = folder, live, folder.location
        if (found := look_at(location)) is None:
            raise CheckpointNotFound(why_none_at(location))
        if found.problem is not None:
            raise found.problem
        self._id = found.id
        with self._session() as session:
            source = session.source
            table = source.table(team.rank) if source.summary.world_size == team.size else None

            def decoded(tree: Any, own: dict[str, Stored]) -> Any:
                return session.decode(
                    lambda decode: decode(tree),
                    lambda share: PerRank(ELSEWHERE if table is None else share(team.rank)),
                    own,
                )

            saved = decoded(source.manifest.tree, {})
            if table is not None and source.manifest.by_rank != ByRank():
                # This rank's own values, and still every rank's keys, since any may be asked for.
                view = OwnView(source, table, saved)
                saved = decoded(view.tree(), view.tensors)
        leaves = [entry for entry in keys.saved_entries(saved) if not keys.is_branch(entry.value)]
        self._values = {entry.name: entry.value for entry in leaves}
        self.outlines = {entry.name: Outline.of(entry) for entry in leaves}
        self.save_id = note_of(source.manifest.notes).get("save_id", self._id)

    def read(self, requests: list[ReadItem], planner: LoadPlanner) -> None:
        with self._session() as session:
            for batch in self._batches(requests):
                context = restore.LoadContext(restore.LoadPlan())
                context.classes.add(self._live)
                values = [self._fetch(request, context) for request in batch]
                if context.plan.mismatched:
                    raise StateMismatch("; ".join(context.plan.mismatched))
                session.read(session.plan(context.plan.reads))
                for _, callback in context.plan.callbacks:
                    callback()
                for request, value in zip(batch, values, strict=True):
                    if request.type is LoadItemType.BYTE_IO:
                        torch.save(value, pickled := io.BytesIO())
                        planner.load_bytes(request, io.BytesIO(pickled.getvalue()))
                    else:
                        _deliver(request, planner, value)

    def _session(self) -> contextlib.closing[Session]:
        return contextlib.closing(Session(SavedFiles([self._folder.location], self._id), ReadOptions()))

    def _batches(self, requests: list[ReadItem]) -> Iterator[list[ReadItem]]:
        batch, size = list[ReadItem](), 0
        for request in requests:
            batch.append(request)
            dtype = self.outlines[request.storage_index.fqn].dtype
            size += math.prod(request.lengths) * dtype.itemsize if dtype else 0
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        yield batch

    def _fetch(self, request: ReadItem, context: restore.LoadContext) -> Any:
        saved = self._values[request.storage_index.fqn]
        if not isinstance(saved, Stored):
            saved = without_classes(saved) if self._live is None else saved
            return context.at(request.storage_index.fqn).adopt(None, saved)
        part = fresh(math.prod(request.lengths), saved.dtype).view(request.lengths)
        box = Box(tuple(request.storage_offsets), tuple(request.lengths))
        context.plan.reads.append((saved, [Piece(part, box)]))
        return part


class DcpItems:
    """Of a checkpoint that DCP wrote."""

    def __init__(self, folder: Folder, team: Team, reader: FileSystemReader, live: list[Any]) -> None:
        self._path, self._live = folder.location.path(), live
        self._files = files = DcpFolder(folder.location, rank=team.rank, transforms=reader.transforms)
        self.save_id, self.outlines = None, dict[str, Outline]()
        for name, entry in files.entries.items():
            tensor = (entry.shape, entry.dtype, list(entry.chunks)) if isinstance(entry, Chunked) else ()
            self.outlines[name] = Outline(files.paths.get(name, (name,)), *tensor)

    def read(self, requests: list[ReadItem], planner: LoadPlanner) -> None:
        files = self._files
        # Before anything is changed. DCP itself leaves the elements of a missing piece as they were.
        for name in getattr(planner, "state_dict", {}).keys() & files.entries.keys():
            files.check_whole(name)
        pickles = {}
        for name in {request.storage_index.fqn for request in requests}:
            if isinstance(item := files.entries[name], Item):
                pickles[name] = files.archive(item)
        vet(pickles, self._live, self._path)
        for request in requests:
            name, origin = request.storage_index.fqn, tuple(request.storage_index.offset or ())
            if isinstance(entry := files.entries[name], Item):
                planner.load_bytes(request, io.BytesIO(pickles[name]))
                continue
            box = next(box for box in entry.chunks if box.offsets == origin)
            chunk = files.chunk(name, entry, box)
            at, lengths = tuple(request.storage_offsets), tuple(request.lengths)
            if not lengths:
                _deliver(request, planner, chunk.compute())
                continue
            row = math.prod(box.sizes[1:])
            rows = fresh(lengths[0] * row, entry.dtype)
            chunk.fill(at[0] * row, rows)
            rows = rows.view(lengths[0], *box.sizes[1:])
            _deliver(request, planner, box_view(rows, Box((0, *at[1:]), lengths)))


def _deliver(request: ReadItem, planner: LoadPlanner, value: torch.Tensor) -> None:
    target = planner.resolve_tensor(request).detach()
    if target.shape != value.shape:
        name = request.storage_index.fqn
        raise CheckpointError(f"The planner gave {target.shape} for a piece of {name} of {value.shape}.")
    planner.commit_tensor(request, target.copy_(value))


def _read_metadata(reader: FileSystemReader, items: OurItems | DcpItems) -> dcp.Metadata:
    about = dcp.StorageMeta(reader.checkpoint_id, items.save_id, reader.load_id)
    return _metadata(items.outlines, about, items)


def _read_data(items: OurItems | DcpItems, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
    items.read(plan.items, planner)
    done: Future[None] = Future()
    done.set_result(None)
    return done


class ItemReader(FileSystemReader):
    """For torch's `load`, in the place of the user's reader."""

    def __init__(self, items: OurItems | DcpItems, reader: FileSystemReader) -> None:
        vars(self).update(vars(reader))
        self._items = items

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return _read_metadata(self, self._items)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        return _read_data(self._items, plan, planner)


class SavedMetadata(dcp.Metadata):
    """What a save returns, and a planner is left with. Few callers look at it, so it is made when one does.

    Unless `outlines` is `whole`, the other keys are then read from the folder.
    """

    def __init__(
        self,
        outlines: dict[str, Outline],
        folder: Folder,
        save_id: str | None,
        load_id: str | None = None,
        *,
        whole: bool,
    ) -> None:
        self._outlines, self._folder, self._whole = outlines, folder, whole
        self._about = self.storage_meta = dcp.StorageMeta(folder.location.path(), save_id, load_id)
        self.version = CURRENT_DCP_VERSION

    @functools.cached_property
    def _plain(self) -> dcp.Metadata:
        outlines = self._outlines
        with contextlib.suppress(CheckpointNotFound):
            saved = {} if self._whole else OurItems(self._folder, Team(0)).outlines
            if saved.keys() >= outlines.keys():  # Otherwise another checkpoint has taken its place.
                outlines = saved | outlines
        return _metadata(outlines, self._about, None)

    @functools.cached_property
    def state_dict_metadata(self) -> Any:  # type: ignore[override]
        return self._plain.state_dict_metadata

    @functools.cached_property
    def planner_data(self) -> Any:
        return self._plain.planner_data

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.state_dict_metadata, self.planner_data, None, self.storage_meta, self.version
        return dcp.Metadata, fields


def teach_torch() -> None:
    """Let torch's `FileSystemReader` read our folders, on which it would otherwise find no metadata.

    torch's helpers, such as `dcp_to_torch_save`, make readers of their own, which no subclass could replace.
    """
    read_metadata: Callable[..., dcp.Metadata] = FileSystemReader.read_metadata
    read_data = FileSystemReader.read_data

    @functools.wraps(read_metadata)
    def metadata_of_either(reader: FileSystemReader, *args: Any, **kwargs: Any) -> dcp.Metadata:
        try:
            return read_metadata(reader, *args, **kwargs)
        except FileNotFoundError:
            if not reader.fs.exists(reader.fs.concat_path(reader.path, MANIFEST)):
                raise
        config = writers().config
        items = OurItems(Folder.of(reader, config.storage_options), team_of(config.timeout))
        return _read_metadata(reader, items)

    @functools.wraps(read_data)
    def data_of_either(reader: FileSystemReader, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        items: object = reader.storage_data
        if isinstance(items, OurItems):
            return _read_data(items, plan, planner)
        return read_data(reader, plan, planner)

    FileSystemReader.read_metadata = metadata_of_either  # type: ignore[assignment,method-assign]
    FileSystemReader.read_data = data_of_either  # type: ignore[assignment,method-assign]
