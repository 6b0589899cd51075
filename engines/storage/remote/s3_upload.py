"""Multipart uploads. Block number n of a file is part n + 1, so blocks may come in any order."""

from __future__ import annotations

import contextlib
import errno
import logging
import threading
import uuid
from concurrent.futures import Future, wait
from typing import Any

from engines.runtime.memory import address_of, allocate, copy_bytes
from engines.storage.location import FileWriter, temporary_for
from engines.storage.remote.requests import Address
from engines.storage.remote.s3_client import S3Client
from engines.storage.retry import TRANSIENT

log = logging.getLogger("engines")

# S3 takes at most 10,000 parts, of 5 MiB to 5 GiB but for the last. These are the powers of two within that.
MAX_PARTS, MIN_PART, MAX_PART = 10_000, 8 << 20, 4 << 30


def part_size_for(size: int) -> int:
    """Leaves room for a file that turns out a quarter larger than was expected."""
    least = -(-size * 5 // (4 * MAX_PARTS))
    return min(max(1 << max(least - 1, 0).bit_length(), MIN_PART), MAX_PART)


class Multipart:
    """Where a folder's uploads cannot be listed, an empty temporary object names this one while it lasts."""

    def __init__(self, client: S3Client, folder: Address, name: str) -> None:
        self._client, self._folder, self._name, self._file = client, folder, name, folder.join(name)
        self._write_id = uuid.uuid4().hex
        self._parts: dict[int, dict[str, Any]] = {}
        self._note: Address | None = None
        attempts: list[None] = []
        signed = client.signed_as(self._write_id)
        answer = client.call("create_multipart_upload", self._file, lambda: attempts.append(None), **signed)
        self._id, self._may_have_twins = answer["UploadId"], len(attempts) > 1
        try:
            if not self._is_listed():
                self._note = folder.join(temporary_for(name, ""))
                client.call("put_object", self._note, Body=b"")
        except BaseException:
            self.abort()
            raise

    def _is_listed(self) -> bool:
        client = self._client
        if client.lists_uploads_by_folder is None:
            try:
                client.lists_uploads_by_folder = self._name in dict(client.uploads(self._folder))
            except OSError as error:
                if error.errno in TRANSIENT:
                    raise
                client.lists_uploads_by_folder = True  # Where no listing is allowed, a note helps nobody.
        return client.lists_uploads_by_folder

    def send_part(self, number: int, data: memoryview) -> None:
        payload = self._client.payload(data)
        self._keep(number, self._part("upload_part", number, **payload) | payload)

    def copy_part(self, number: int, source: dict[str, str], start: int, stop: int) -> None:
        span = f"bytes={start}-{stop - 1}"
        answer = self._part("upload_part_copy", number, CopySource=source, CopySourceRange=span)
        self._keep(number, answer["CopyPartResult"])

    def _part(self, method: str, number: int, **parameters: Any) -> Any:
        return self._client.call(method, self._file, UploadId=self._id, PartNumber=number, **parameters)

    def _keep(self, number: int, facts: dict[str, Any]) -> None:
        wanted = facts.keys() & {"ETag", f"Checksum{self._client.algorithm}"}
        self._parts[number] = {"PartNumber": number, **{key: facts[key] for key in wanted}}

    def complete(self) -> None:
        parts = [part for _, part in sorted(self._parts.items())]
        request: dict[str, Any] = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        self._client.publish("complete_multipart_upload", self._file, self._write_id, **request)
        with contextlib.suppress(OSError):
            self._tidy()

    def abort(self) -> None:
        try:
            self._client.abort(self._file.briefly(), self._id)
            self._tidy()
        except OSError as error:
            log.warning("An unfinished upload could not be aborted: %s", error)

    def _tidy(self) -> None:
        if self._may_have_twins:  # Begun by an attempt whose answer was lost.
            self._client.abort_all(self._folder.briefly(), self._name)
        if self._note is not None:
            self._client.call("delete_object", self._note.briefly())


class Upload(FileWriter):
    """`write` returns once it has a copy, so even an engine with one thread sends parts in parallel."""

    def __init__(self, client: S3Client, folder: Address, name: str, size: int) -> None:
        # Once one part has failed or the file is discarded, the others stop retrying.
        self._folder = folder._replace(patience=folder.patience.unless(lambda: self._error is not None))
        self._client, self._name, self._file = client, name, folder.join(name)
        self.alignment = part_size_for(size)
        self._lock = threading.Lock()
        self._multipart: Multipart | None = None
        self._whole: bytes | None = None
        self._lengths: dict[int, int] = {}
        self._sending: list[Future[None]] = []
        self._error: BaseException | None = None

    def write(self, offset: int, data: memoryview) -> None:
        if offset % self.alignment:
            raise OSError(
                errno.EINVAL, f"A write must start at a multiple of {self.alignment}", self._file.url
            )
        if offset + len(data) > MAX_PARTS * self.alignment:
            raise OSError(errno.EFBIG, f"The file needs more than {MAX_PARTS} parts", self._file.url)
        for start in range(0, len(data), self.alignment):
            part = data[start : start + self.alignment]
            if offset + start == 0 and len(part) < self.alignment:
                self._whole = bytes(part)
            else:
                self._queue((offset + start) // self.alignment + 1, part)
            self._lengths[offset + start] = len(part)

    def _queue(self, number: int, part: memoryview) -> None:
        pool = self._client.pool
        buffer = pool.buffers.get()
        try:
            if len(buffer) < self.alignment:
                buffer = allocate(self.alignment)
            if part.readonly:
                buffer[: len(part)] = part
            else:
                copy_bytes(address_of(buffer), address_of(part), len(part))
            with self._lock:
                self._raise_error()
                upload = self._multipart = self._multipart or Multipart(
                    self._client, self._folder, self._name
                )
                self._sending.append(pool.workers.submit(self._send, upload, number, buffer, len(part)))
        except BaseException:
            pool.buffers.put(buffer)
            raise

    def _send(self, upload: Multipart, number: int, buffer: memoryview, length: int) -> None:
        try:
            if self._error is None:
                upload.send_part(number, buffer[:length])
        except BaseException as error:
            self._error = self._error or error
        finally:
            self._client.pool.buffers.put(buffer)

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def finish(self, size: int) -> None:
        try:
            wait(self._sending)
            self._raise_error()
            # S3 would join the parts around a gap without a word.
            if self._lengths != {at: min(self.alignment, size - at) for at in range(0, size, self.alignment)}:
                raise OSError(errno.EINVAL, f"The blocks written do not make up {size} bytes", self._file.url)
            if self._multipart is not None:
                self._multipart.complete()
            else:
                body = self._client.payload(memoryview(self._whole or b""))
                self._client.call("put_object", self._file, **body)
            self._multipart = None
        finally:
            self.discard()

    def discard(self) -> None:
        self._error = self._error or OSError(errno.EBADF, "The upload has ended", self._file.url)
        with self._lock:
            upload, self._multipart, self._whole = self._multipart, None, None
        # A part that arrives after the abort would be kept, and billed.
        wait(self._sending)
        if upload is not None:
            with contextlib.suppress(Exception):
                upload.abort()
