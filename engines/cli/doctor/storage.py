"""Probes of the storage, through the calls that saves and loads make."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from engines.cli.doctor.report import Finding
from engines.cli.doctor.scratch import Scratch
from engines.cli.output import rate, size
from engines.errors import StorageError
from engines.runtime.memory import allocate, touch
from engines.runtime.workers import Workers
from engines.storage.direct import LocalWriter
from engines.storage.location import Location
from engines.tuning import StorageKind, Tuning, filesystem_of, storage_kind

LEAST_BYTES = 256 << 10
_SAMPLE = b"zero-ckpt doctor"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A job that is saving here needs the room more than we do.
_SHARE_OF_FREE = 8
_LITTLE_ROOM = 1 << 30


@dataclass(frozen=True)
class Access:
    kind: StorageKind
    request_seconds: float
    """The time that one small request took."""
    filesystem: str = ""
    free: int | None = None

    def room(self, wanted: int) -> int:
        return wanted if self.free is None else min(wanted, self.free // _SHARE_OF_FREE)

    def finding(self) -> Finding:
        facts = [self.filesystem or f"{self.kind} storage", f"{self.request_seconds * 1000:.1f} ms a request"]
        facts += [] if self.free is None else [f"{size(self.free)} free"]
        doubts = []
        if self.filesystem in ("tmpfs", "ramfs"):
            doubts.append("It is in memory, so a reboot loses its checkpoints, and no read is cold.")
        if self.free is not None and self.free < _LITTLE_ROOM:
            doubts.append("That is little room for checkpoints.")
        detail = " ".join([f"{', '.join(facts)}.", *doubts])
        return Finding("storage", "access", "warning" if doubts else "ok", detail, asdict(self))


@dataclass(frozen=True)
class Rates:
    nbytes: int
    write: float
    read: float
    """Both are in bytes a second."""
    full: bool = False
    """A larger file did not fit, as under a quota."""

    @property
    def there_and_back(self) -> float:
        return 1 / (1 / self.write + 1 / self.read)

    def findings(self, remote: bool) -> list[Finding]:
        note = " A larger file did not fit." if self.full else ""
        cache = "" if remote else ", past the page cache"
        return [
            Finding(
                "storage",
                "write",
                "warning" if self.full else "ok",
                f"{rate(self.write)} for {size(self.nbytes)}, until durable.{note}",
                {"bytes_per_second": self.write, "bytes": self.nbytes},
            ),
            Finding(
                "storage",
                "cold read",
                "ok",
                f"{rate(self.read)} for {size(self.nbytes)}{cache}.",
                {"bytes_per_second": self.read, "bytes": self.nbytes},
            ),
        ]


def check_access(scratch: Scratch) -> Access:
    """Make the scratch folder, and write, list and read a file in it. This needs no rename."""
    folder = scratch.folder
    folder.make()
    _write(folder, "sample", memoryview(_SAMPLE), len(_SAMPLE), threads=1)
    started = time.perf_counter()
    if "sample" not in folder.names():
        raise StorageError(f"{folder.path('sample')} was written, but the folder's listing lacks it.")
    _expect(folder, "sample", _SAMPLE)
    access = Access(storage_kind(folder.path()), (time.perf_counter() - started) / 2)
    if folder.remote:
        return access
    mounts = Path("/proc/self/mounts")
    table = mounts.read_text(errors="surrogateescape") if mounts.exists() else ""
    usage = shutil.disk_usage(folder.path())
    return replace(
        access,
        filesystem=filesystem_of(os.path.realpath(folder.path()), table),
        free=usage.free if usage.total else None,  # Some mounts give no figures, which reads as all zeros.
    )


def check_rename(scratch: Scratch) -> Finding:
    folder = scratch.folder
    for data in (b"before", _SAMPLE):
        folder.write("renamed", data, durable=True)
    folder.sync()
    _expect(folder, "renamed", _SAMPLE)
    how = "A file can be replaced whole" if folder.remote else "A file can be renamed over another"
    return Finding("storage", "rename", "ok", f"{how}, which is how a save commits.")


def check_links(scratch: Scratch) -> Finding:
    folder = scratch.folder
    try:
        folder.link(folder, "sample", "linked")
    except OSError as error:
        detail = f"They are refused ({error.strerror}), so `incremental` would save nothing here."
        return Finding("storage", "hard links", "warning", detail)
    _expect(folder, "linked", _SAMPLE)
    detail = (
        "The server copies files in their place." if folder.remote else "They work, as `incremental` needs."
    )
    return Finding("storage", "hard links", "ok", detail)


def check_direct_io(scratch: Scratch) -> Finding:
    folder = scratch.folder
    writer = LocalWriter(folder.path("direct"), LEAST_BYTES, direct=True)
    try:
        writer.write(0, allocate(LEAST_BYTES))
        works = writer.direct
    finally:
        writer.discard()
        folder.delete("direct")
    if works:
        return Finding("storage", "direct I/O", "ok", "It works.")
    return Finding("storage", "direct I/O", "warning", "It is refused, so saves go through the page cache.")


def measure_rates(scratch: Scratch, *, most: int, seconds: float, tuning: Tuning) -> Rates:
    """Write and read ever larger files, up to `most` bytes, while the next would take under `seconds`."""
    folder, block = scratch.folder, allocate(tuning.io_buffer_size)
    block[:] = os.urandom(len(block))  # Or a filesystem that compresses would flatter itself.
    rates = _time_one_file(folder, block, min(LEAST_BYTES, most), tuning)
    while True:
        affordable = seconds * rates.there_and_back
        nbytes = int(min(most, 16 * rates.nbytes, affordable)) // LEAST_BYTES * LEAST_BYTES
        if nbytes < 2 * rates.nbytes:
            return rates
        try:
            rates = _time_one_file(folder, block, nbytes, tuning)
        except OSError as error:
            if error.errno not in _FULL:
                raise
            return replace(rates, full=True)


def _time_one_file(folder: Location, block: memoryview, nbytes: int, tuning: Tuning) -> Rates:
    try:
        write_seconds = _write(folder, "rate", block, nbytes, threads=tuning.io_threads)
        if not folder.remote and hasattr(os, "posix_fadvise"):
            with open(folder.path("rate"), "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return Rates(nbytes, nbytes / write_seconds, nbytes / _read(folder, "rate", nbytes, tuning))
    finally:
        folder.delete("rate")


def _write(folder: Location, name: str, block: memoryview, nbytes: int, *, threads: int) -> float:
    """The seconds that it takes to make a durable file of `block` over and over."""
    started, writer = time.perf_counter(), folder.create(name, nbytes)
    try:
        with Workers(threads, "write") as workers:
            workers.each(lambda at, _: writer.write(at, block[: nbytes - at]), range(0, nbytes, len(block)))
        writer.finish(nbytes)
    except BaseException:
        writer.discard()
        raise
    return time.perf_counter() - started


def _read(folder: Location, name: str, nbytes: int, tuning: Tuning) -> float:
    threads, block_size = tuning.read_threads, tuning.read_block_size
    buffers = [allocate(min(block_size, nbytes)) for _ in range(threads)]
    for buffer in buffers:
        touch(buffer)
    started = time.perf_counter()
    with contextlib.closing(folder.open(name)) as reader, Workers(threads, "read") as workers:

        def read(at: int, lane: int) -> None:
            wanted = buffers[lane][: nbytes - at]
            if reader.read_into(at, wanted) != len(wanted):
                raise StorageError(f"{folder.path(name)} is shorter than what was written to it.")

        workers.each(read, range(0, nbytes, block_size))
    return time.perf_counter() - started


def _expect(folder: Location, name: str, data: bytes) -> None:
    if folder.read(name, len(data) + 1) != data:
        raise StorageError(f"{folder.path(name)} does not hold what was just written to it.")
