"""`save` and `async_save`, with DCP's signatures."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import state_dict_saver as torch_saver
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager, BlockingAsyncStager, DefaultStager
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse
from torch.distributed.checkpoint.storage import StorageWriter

from engines import torch_private
from engines.catalog.entries import look_at
from engines.errors import CheckpointError, SaveFailed
from engines.format.documents import MAX_DEPTH
from engines.hosts.dcp import folders, keys
from engines.hosts.dcp.failures import as_dcp_does, refusal
from engines.hosts.dcp.folders import CheckpointId, Folder
from engines.hosts.dcp.readers import Outline, SavedMetadata
from engines.hosts.dcp.writers import Result, writers
from engines.ranks.team import team_of
from engines.saving.handle import SaveHandle
from engines.state.fence import Fence
from engines.state.protocol import SaveContext
from engines.state.sharded import Sharded, is_dtensor

log = logging.getLogger("engines")
# Smaller tensors are always copied at once: among them are the buffers that a forward pass changes.
_SMALL_BYTES = 1 << 20
_ZSTANDARD = "stream.zstd/1"


def save(
    state_dict: Mapping[str, Any],
    storage_writer: StorageWriter | None = None,
    *,
    checkpoint_id: CheckpointId = None,
    planner: SavePlanner | None = None,
    process_group: ProcessGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Metadata:
    """Write a checkpoint in zero-ckpt's format, and return once it is committed and durable.

    Whatever `use_collectives` says, no collective is run, and what differs by rank comes back to each.
    """
    with as_dcp_does(), writers().turn:
        call = _Save.of(storage_writer, checkpoint_id, planner)
        call.state = keys.state_dicts(state_dict)
        return call.finish(call.start("fast", process_group, no_dist=no_dist))


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: CheckpointId = None,
    storage_writer: StorageWriter | None = None,
    planner: SavePlanner | None = None,
    process_group: ProcessGroup | None = None,
    async_checkpointer_type: AsyncCheckpointerType = AsyncCheckpointerType.THREAD,
    async_stager: AsyncStager | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future[Any] | AsyncSaveResponse:
    """Return once the state is copied. The future ends with the commit, or with the save's failure.

    With a stager that copies in the background it returns sooner, and gives a future for the copy too.
    """
    own, committed, staged = writers(), Result(), None
    engine = "decoupled" if async_checkpointer_type is AsyncCheckpointerType.PROCESS else "pinned"
    with as_dcp_does(), own.turn:
        call = _Save.of(storage_writer, checkpoint_id, planner)
        call.state = keys.state_dicts(state_dict)
        if type(async_stager) is DefaultStager and torch_private.dcp_stages_later(async_stager):
            staged, call.fence = Result(), Fence()
            torch_private.set_dcp_staging(async_stager, staged)
        elif async_stager is not None and type(async_stager) not in (DefaultStager, BlockingAsyncStager):
            # Unlike torch's own, whose work the engine does, it may do more than copy.
            copied = async_stager.stage(call.state)
            if isinstance(copied, Future):
                staged, copied = Result(), copied.result()
            elif async_stager.should_synchronize_after_execute:
                async_stager.synchronize_staging()
            call.state = copied
        try:
            handle = call.start(engine, process_group, no_dist=no_dist)
        except CheckpointError as error:
            log.error("%s", error)
            if staged is not None:
                staged.set_result(None)
            own.fail(committed, error)
        else:
            own.follow(committed, functools.partial(call.finish, handle, staged))
    return committed if staged is None else AsyncSaveResponse(staged, committed)


def save_state_dict(
    state_dict: Mapping[str, Any],
    storage_writer: StorageWriter,
    process_group: ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: SavePlanner | None = None,
) -> Metadata:
    """The older spelling of `save`. The checkpoint is the same whichever rank coordinates, so rank 0 does."""
    storage_writer.reset()
    return save(state_dict, storage_writer, planner=planner, process_group=process_group, no_dist=no_dist)


def __getattr__(name: str) -> Any:
    return getattr(torch_saver, name)


@dataclass
class _Save:
    """One call. It is also the object that the engine captures, so that one rank's refusal reaches all."""

    folder: Folder
    save_id: str
    overwrite: bool
    planner: DefaultSavePlanner | None
    zstd: bool
    state: Mapping[Any, Any] = field(default_factory=dict)
    fence: Fence | None = None
    _outlines: dict[str, Outline] = field(default_factory=dict)
    _replaces: str | None = None
    _rank: int = 0
    _alone: bool = True

    @classmethod
    def of(cls, writer: Any, checkpoint_id: CheckpointId, planner: Any) -> _Save:
        if planner is not None and type(planner) is not DefaultSavePlanner:
            raise refusal("planner", planner, "the engine decides which rank writes what")
        if writer is not None:
            if type(writer) is not FileSystemWriter and type(writer) is not torch_private.dcp_fsspec_writer():
                raise refusal("writer", writer, "the engine writes the files, in its own format")
            for extension in writer.transforms.extensions:
                if extension.get_descriptor() != _ZSTANDARD:
                    raise refusal("extension", extension, "the only one that the engine has is ZStandard")
        options = writers().config.storage_options
        writer = folders.pointed(writer, checkpoint_id, options, reader=False)
        return cls(
            folder=Folder.of(writer, options),
            save_id=writer.save_id,
            overwrite=writer.overwrite,
            planner=planner,
            zstd=bool(writer.transforms.extensions),
        )

    def start(self, engine: str, group: ProcessGroup | None, *, no_dist: bool) -> SaveHandle:
        options = self.folder.options
        writer = writers().writer(group, no_dist=no_dist, engine=engine, options=options, zstd=self.zstd)
        if not no_dist:
            team = team_of(writer.config.timeout, group)
            self._rank, self._alone = team.rank, team.size == 1
        try:
            return writer.save(self, self.folder.path, on_commit=self._committed)
        finally:
            self.state = {}

    def finish(self, handle: SaveHandle, staged: Result | None = None) -> Metadata:
        try:
            handle.wait_staged()
        finally:
            if staged is not None:
                staged.set_result(None)
        handle.wait()
        metadata = SavedMetadata(self._outlines, self.folder, self.save_id, whole=self._alone)
        if (planner := self.planner) is not None:  # Its owner looks there for these, as DCP leaves them.
            planner.metadata, planner.is_coordinator = metadata, self._rank == 0
            if planner.flatten_state_dict:
                planner.mappings = {name: leaf.path for name, leaf in self._outlines.items()}
        return metadata

    def checkpoint_state(self, context: SaveContext) -> Any:
        if self._rank == 0:
            location = self.folder.location
            self._replaces = folders.dcp_listing(location)
            if not self.overwrite and (self._replaces or look_at(location)):
                raise SaveFailed(f"Checkpoint already exists at {location.path()}, and overwrite=False.")
        context.notes[folders.NOTE] = {"save_id": self.save_id, "replaces": self._replaces}
        return {str(entry.key): self._stored(entry) for entry in keys.children(self.state)}

    def _committed(self, handle: SaveHandle) -> None:
        if self._replaces is not None:
            folders.remove_dcp_files(self.folder.location)

    def _stored(self, entry: keys.Entry) -> Any:
        name, value = entry.name, entry.value
        if len(entry.path) < MAX_DEPTH and keys.is_branch(value):
            items = {child.key: self._stored(child) for child in keys.children(value, entry)}
            return list(items.values()) if isinstance(value, list) else items
        if name in self._outlines:
            raise SaveFailed(f"Two keys of the state are the same once joined by dots: {name}.")
        self._outlines[name] = Outline.of(entry)
        if not isinstance(value, torch.Tensor):
            return value
        if type(value) is not torch.Tensor and (chunks := keys.own_chunks(name, value)) is not None:
            return chunks
        if torch_private.is_sharded_tensor(value):
            return Sharded.of(value)
        lowest_rank = self.planner is not None and self.planner.dedup_save_to_lowest_rank
        if (self.fence is None and not lowest_rank) or not _is_dense(value):
            return value
        if self.fence is None or value.numel() * value.itemsize < _SMALL_BYTES:
            return Sharded.of(value, first_holder=lowest_rank)
        return Sharded.of(value, first_holder=lowest_rank, fence=self.fence, watch=value)


def _is_dense(tensor: torch.Tensor) -> bool:
    local = torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor
    return type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
