"""The bytes of one rank's data files, read straight from the live tensors.

The snapshot counts what has been read, and lets the trainer go on by that alone. So an engine cannot
release the trainer too early: `save()` returns once every file that is not deferred has been read, and the
fences open once every file has. A byte counts as read when its copy has ended, and can be read once.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from engines.commit.read_guard import ReadGuard, unread_error
from engines.errors import SaveFailed
from engines.runtime.control import Control
from engines.runtime.memory import address_of, copy_bytes
from engines.staging.devices import Copies, HostBuffer, SideStreams
from engines.staging.layout import FileEntry, FileLayout
from engines.state.capture import Check
from engines.state.sharded import Computed
from engines.state.tensors import byte_view, host_bytes, is_packed, packed_range
from engines.torch_private import version_of

# A tensor that is not packed is gathered on its device. One such copy at a time bounds that memory.
_GATHER_BYTES = 8 << 20
_gathering = threading.Lock()
_is_cpu = operator.attrgetter("is_cpu")


class Sources(NamedTuple):
    """The live tensors behind one file."""

    pieces: list[Any]
    """For each entry, a tensor or a `Computed`."""
    watched: list[torch.Tensor]
    """The save fails if the version counter of one of these moves before its entry is copied."""
    watching: Sequence[int]
    """Those entries, in rising order."""
    computed: Sequence[int]
    """The entries that have a `Computed`."""


class Snapshot:
    """One rank's data files of a save, as views of the live tensors, for an engine to read once."""

    def __init__(
        self,
        layouts: Sequence[FileLayout],
        sources: Sequence[Sources],
        control: Control,
        before_copy: Sequence[Callable[[], None]] = (),
        *,
        checks: Sequence[Check] = (),
    ) -> None:
        """`checks` run within the last read, so after `save()` has returned and before any commit."""
        self._control, self._before_copy, self._checks = control, list(before_copy), list(checks)
        self._sources = [_FileSources(*pair) for pair in zip(layouts, sources, strict=True)]
        self._streams = SideStreams(device for sources in self._sources for device in sources.devices)
        self.files = [
            SnapshotFile(sources, streams=self._streams, admit=self._admit, count=self._count)
            for sources in self._sources
        ]
        """Those that the trainer waits for come first."""
        self.size = sum(file.size for file in self.files)
        self.deferred = any(file.deferred for file in self.files)
        self.released, self.staged = threading.Event(), threading.Event()
        self._unread = {flag: sum(f.size for f in self.files if f.deferred == flag) for flag in (False, True)}
        self._holds = 0
        self._lock, self._hook_lock = threading.Lock(), threading.Lock()
        self._releases_early = self.deferred or bool(checks)
        if self._releases_early and not self._unread[False]:
            self.released.set()

    def pin(self, buffer: HostBuffer) -> None:
        """Pin a buffer that files will be read into, if they come from a GPU. It stays pinned."""
        self._streams.pin(buffer)

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Do not count as staged until this block ends, for an engine that has yet to hand its copy over."""
        with self._lock:
            self._holds += 1
        yield
        with self._lock:
            self._holds -= 1
        if self._control.failure is None:  # Otherwise `end` follows, and no check need run again.
            self._settle()

    def end(self) -> None:
        """The save is over, for better or worse. Let the trainer go on, and let go of its tensors."""
        for sources in self._sources:
            sources.forget()
        self._before_copy, self._checks = [], []
        self.released.set()
        self.staged.set()

    def _settle(self) -> None:
        """Let the trainer go on if nothing is left to read. A rank without files has no read to do that."""
        self._count(False, 0)

    def _admit(self, file: SnapshotFile, count: int) -> None:
        self._control.advance()
        if count > self._unread[file.deferred] or self.staged.is_set():
            raise SaveFailed("the engine read the same bytes twice, when the tensors may have changed")
        # Hooks bring fenced tensors up to date. If none is deferred, they are among the others.
        if self._before_copy and (file.deferred or not self.deferred):
            with self._hook_lock, self._streams.use(), torch.inference_mode(False), torch.no_grad():
                for hook in self._before_copy:
                    hook()
                self._before_copy = []

    def _count(self, deferred: bool, count: int) -> None:
        with self._lock:
            self._unread[deferred] -= count
            if self._releases_early and not self._unread[False]:
                self.released.set()
            if any(self._unread.values()):
                return
        self._run_checks()
        if not self._holds:
            self.released.set()
            self.staged.set()

    def _run_checks(self) -> None:
        with self._hook_lock:
            for check in self._checks:
                check(self._control.advance)
            self._checks = []


class CheckedSnapshot(Snapshot):
    """A snapshot as the core holds it, with the calls that engines have no use for."""

    def __init__(
        self,
        layouts: Sequence[FileLayout],
        sources: Sequence[Sources],
        control: Control,
        before_copy: Sequence[Callable[[], None]],
        checks: Sequence[Check],
    ) -> None:
        super().__init__(layouts, sources, control, before_copy, checks=checks)
        self._header_bytes = sum(len(layout.header) for layout in layouts)
        self.guard, self.streams = ReadGuard(), self._streams

    def begin(self) -> None:
        """On the save's thread. A rank without files has no last read for the checks to run in."""
        if not self.files:
            self._run_checks()

    def check_read(self) -> None:
        """Before a commit."""
        if not self._is_read():
            raise unread_error()
        self._run_checks()
        self._settle()

    def _is_read(self) -> bool:
        """An engine with a format of its own has no need of our headers."""
        return sum(self._unread.values()) <= self._header_bytes

    def _count(self, deferred: bool, count: int) -> None:
        super()._count(deferred, count)
        if self._is_read() and not self._checks:
            self.guard.note_read()

    def _run_checks(self) -> None:
        super()._run_checks()
        self.guard.note_read()


class PendingRead:
    """A read whose copies may still be on their way from a device."""

    def __init__(self, copies: Copies, finish: Callable[[], None] | None) -> None:
        self._copies, self._finish = copies, finish

    @property
    def in_flight(self) -> bool:
        """False if no device is involved, so that `wait()` has no copy to wait for."""
        return self._copies.in_flight

    def wait(self) -> None:
        """Block until the buffer is filled. Only then do its bytes count as read."""
        self._copies.wait()
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


class SnapshotFile:
    """A safetensors file that exists only as a view of live tensors."""

    def __init__(
        self,
        sources: _FileSources,
        *,
        streams: SideStreams,
        admit: Callable[[SnapshotFile, int], None],
        count: Callable[[bool, int], None],
    ) -> None:
        layout = self._layout = sources.layout
        self.spec, self.size, self.deferred = layout.spec, layout.spec.size, layout.deferred
        self._sources, self._streams, self._admit, self._count = sources, streams, admit, count

    def read_into(self, offset: int, buffer: memoryview | bytearray) -> None:
        """Fill `buffer` with the file's bytes from `offset` on. Threads may read different parts at once."""
        self.start_read(offset, buffer).wait()

    def start_read(self, offset: int, buffer: memoryview | bytearray) -> PendingRead:
        """As `read_into`, without waiting for a device. Leave `buffer` alone until the result's `wait()`."""
        view = memoryview(buffer).cast("B")
        end, header, offsets = offset + len(view), self._layout.header, self.spec.offsets
        if not 0 <= offset <= end <= self.size:
            raise SaveFailed(f"the engine read bytes {offset} to {end} of a file of {self.size}")
        copies = Copies()
        if not view:
            return PendingRead(copies, None)
        sources, entries = self._sources.pieces, self._layout.entries
        self._admit(self, len(view))
        if offset < len(header):
            view[: min(end, len(header)) - offset] = header[offset:end]
        first, last = max(bisect.bisect_right(offsets, offset) - 1, 0), bisect.bisect_left(offsets, end)
        address, awkward = address_of(view) - offset, []
        for index in range(first, last):
            source, start = sources[index], offsets[index]
            low = max(offset, start)
            high = min(end, offsets[index + 1] if index + 1 < len(offsets) else self.size)
            if isinstance(source, torch.Tensor) and source.is_cpu and is_packed(source):
                skip = entries[index].skip * source.element_size()
                copy_bytes(address + low, source.data_ptr() + skip + low - start, high - low)
            elif low < high:
                awkward.append((index, low - start, view[low - offset : high - offset]))
        if awkward:
            with self._streams.queue() as copies:
                for index, skip, target in awkward:
                    _copy_out(sources[index], entries[index], skip, target)

        def finish() -> None:
            self._sources.check_unchanged(first, last)
            self._count(self.deferred, len(view))

        return PendingRead(copies, finish)

    @contextlib.contextmanager
    def tensors(self) -> Iterator[dict[str, torch.Tensor]]:
        """In place of `read_into`, for an engine with a file format of its own: the pieces, in order.

        They are packed CPU tensors, the live ones where possible, and are good until the block ends.
        """
        self._admit(self, self.size)
        pieces = {}
        with self._streams.use():
            for entry, source in zip(self._layout.entries, self._sources.pieces, strict=True):
                whole = source if isinstance(source, torch.Tensor) else source.take(entry.size)
                label, shape = entry.label()
                count = entry.region.stop - entry.region.start
                if whole.is_cpu:
                    vector = packed_range(whole, entry.skip, entry.skip + count)
                else:
                    vector = torch.empty(count, dtype=whole.dtype, device="cpu")
                    if count:
                        _copy_range(whole, entry.skip * whole.itemsize, host_bytes(vector), queued=False)
                pieces[label] = vector.view(shape)
        yield pieces
        self._sources.check_unchanged(0, len(pieces))
        self._count(self.deferred, self.size)


class _FileSources:
    """A file's `Sources`, as they were at the call of `save()`."""

    def __init__(self, layout: FileLayout, sources: Sources) -> None:
        self.layout = layout
        self.pieces: list[torch.Tensor | _OnDemand] = sources.pieces
        tensors = sources.pieces
        if sources.computed:
            tensors = [piece for piece in tensors if not isinstance(piece, Computed)]
        self.devices = {tensor.device for tensor in itertools.filterfalse(_is_cpu, tensors)}
        for index in sources.computed:
            self.pieces[index] = _OnDemand(layout.entries[index], sources.pieces[index])
        self._watched, self._watching = sources.watched, sources.watching
        try:
            self._versions = list(map(version_of, self._watched))
        except RuntimeError:  # Tensors made in inference mode have no counter.
            counted = [not tensor.is_inference() for tensor in self._watched]
            self._watched = list(itertools.compress(self._watched, counted))
            self._watching = list(itertools.compress(self._watching, counted))
            self._versions = list(map(version_of, self._watched))

    def check_unchanged(self, first: int, last: int) -> None:
        span = slice(bisect.bisect_left(self._watching, first), bisect.bisect_left(self._watching, last))
        now = map(version_of, self._watched[span])
        for index, then, version in zip(self._watching[span], self._versions[span], now, strict=False):
            if version != then:
                raise SaveFailed(
                    f"{self.layout.entries[index].name} was changed before its deferred copy was made. Call "
                    "wait_staged() on its handle before editing it, or set checkpoint.snapshot to eager"
                )

    def forget(self) -> None:
        # Also ends the cycle between a snapshot and its files from holding any tensor.
        self.pieces, self._watched = [], []


class _OnDemand:
    """A `Computed` tensor, which lives from the first read of its bytes to the last."""

    def __init__(self, entry: FileEntry, leaf: Computed) -> None:
        self._name, self._leaf, self._unread = entry.name, leaf, entry.size
        self._tensor: torch.Tensor | None = None
        self._lock = threading.Lock()

    def take(self, count: int) -> torch.Tensor:
        with self._lock:
            tensor = self._leaf.compute().detach() if self._tensor is None else self._tensor
            if (tuple(tensor.shape), tensor.dtype) != (tuple(self._leaf.shape), self._leaf.dtype):
                raise SaveFailed(
                    f"{self._name} was computed as {tensor.dtype} {tuple(tensor.shape)}, not as declared"
                )
            self._unread -= count
            self._tensor = tensor if self._unread else None
            return tensor


def _copy_out(source: torch.Tensor | _OnDemand, entry: FileEntry, skip: int, target: memoryview) -> None:
    """Copy a piece's bytes from `skip` on, where a plain memory copy will not do."""
    tensor = source if isinstance(source, torch.Tensor) else source.take(len(target))
    # A computed tensor's device was not known beforehand, so it may have no side stream to wait for.
    queued = tensor.is_cuda and tensor is source
    _copy_range(tensor, entry.skip * tensor.itemsize + skip, target, queued=queued)


def _copy_range(tensor: torch.Tensor, skip: int, target: memoryview, *, queued: bool) -> None:
    """Fill `target` with the bytes from `skip` on that the tensor would have if it were packed."""

    def copy(at: int, part: memoryview) -> None:
        first, last = at // tensor.itemsize, -(-(at + len(part)) // tensor.itemsize)
        data = byte_view(packed_range(tensor, first, last))[at - first * tensor.itemsize :][: len(part)]
        if data.is_cpu:
            copy_bytes(address_of(part), data.data_ptr(), len(part))
        else:
            torch.frombuffer(part, dtype=torch.uint8).copy_(data, non_blocking=queued)

    gathers = not tensor.is_cpu and not is_packed(tensor)
    step = _GATHER_BYTES if gathers else len(target)
    for done in range(0, len(target), step):
        with _gathering if gathers else contextlib.nullcontext():
            copy(skip + done, target[done : done + step])
