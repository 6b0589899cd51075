from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, BinaryIO, cast

import torch

from engines.errors import SaveFailed
from engines.sdk import Commit, Engine, SinkStream, Snapshot, Ticket

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_ZIP_ENTRY = b"PK\x03\x04"


class TorchEngine(Engine):
    """Blocks until the commit. Writes `torch.save` archives, which `weights_only=True` opens."""

    api_version = 1

    def write(self, snapshot: Snapshot, ticket: Ticket) -> Commit:
        with ticket.begin() as transaction:
            for file in snapshot.files:
                sink = transaction.create(file.spec, direct=False, extension="pt")
                with file.tensors() as pieces:
                    archive = _Archive(sink.stream())
                    try:
                        torch.save({name: _alone(t) for name, t in pieces.items()}, cast(BinaryIO, archive))
                    finally:
                        archive.raise_first_error()
                    archive.stream.close()
                    sink.finish(archive.offsets_of([tensor.nbytes for tensor in pieces.values()]))
            return transaction.commit()


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory with a storage of its own, since torch.save writes all of a view's storage."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


class _Archive:
    """Passes a zip archive on, and notes from its entries' headers where each storage's bytes start."""

    def __init__(self, stream: SinkStream) -> None:
        self.stream = stream
        self._error: BaseException | None = None
        self._header = bytearray()
        self._storages: dict[int, tuple[int, int]] = {}

    def write(self, data: ReadableBuffer) -> int:
        view = memoryview(data)
        # Reported afterwards: torch would turn it into a RuntimeError about positions, or abort.
        if self._error is None:
            try:
                self._follow(view)
                self.stream.write(view)
            except BaseException as error:
                self._error = error
        return view.nbytes

    def flush(self) -> None:
        """The sink decides when bytes reach storage."""

    def _follow(self, view: memoryview) -> None:
        """A header comes in up to three writes: 30 fixed bytes, a name, and padding. The data comes next."""
        header = self._header
        if not header:
            if view.nbytes == 30 and view[:4] == _ZIP_ENTRY:
                header += view
            return
        name_size, padding = (int.from_bytes(header[at : at + 2], "little") for at in (26, 28))
        if len(header) < 30 + name_size + padding:
            header += view
            return
        folder, _, number = header[30 : 30 + name_size].decode().rpartition("/")
        if folder.endswith("/data"):
            self._storages[int(number)] = self.stream.tell(), view.nbytes
        header.clear()

    def raise_first_error(self) -> None:
        if self._error is not None:
            raise self._error

    def offsets_of(self, sizes: list[int]) -> list[int]:
        found = [self._storages.get(number, (0, 0)) for number in range(len(sizes))]
        if any(size and size != length for size, (_, length) in zip(sizes, found, strict=True)):
            raise SaveFailed(f"torch {torch.__version__} lays its archives out in a way that is not known")
        return [offset for offset, _ in found]
