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
from engines.storage.location import FileWriter
from engines.storage.remote.requests import Address
from engines.storage.remote.s3_client import S3Client

log = logging.getLogger("engines")

# S3 takes at most 10,000 parts, of 5 MiB to 5 GiB but for the last. These are the powers of two within that.
MAX_PARTS, MIN_PART, MAX_PART = 10_000, 8 << 20, 4 << 30


def part_size_for(size: int) -> int:
    """Leaves room for a file that turns out a quarter larger than was expected."""
    least = -(-size * 5 // (4 * MAX_PARTS))
    return min(max(1 << max(least - 1, 0).bit_length(), MIN_PART), MAX_PART)


class Multipart:
    def __init__(self, client: S3Client, file: Address) -> None:
        self._client, self._file = client, file
        self._write_id = uuid.uuid4().hex
        self._tags: dict[int, str] = {}
        self._id = client.call("create_multipart_upload", file, **client.signed_as(self._write_id))[
            "UploadId"
        ]

    def send_part(self, number: int, data: memoryview) -> None:
        self._tags[number] = self._part("upload_part", number, **self._client.payload(data))["ETag"]

    def copy_part(self, number: int, source: dict[str, str], start: int, stop: int) -> None:
        span = f"bytes={start}-{stop - 1}"
        answer = self._part("upload_part_copy", number, CopySource=source, CopySourceRange=span)
        self._tags[number] = answer["CopyPartResult"]["ETag"]

    def _part(self, method: str, number: int, **parameters: Any) -> Any:
        return self._client.call(method, self._file, UploadId=self._id, PartNumber=number, **parameters)

    def complete(self) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        request = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        self._client.publish("complete_multipart_upload", self._file, self._write_id, **request)

    def abort(self) -> None:
        try:
            self._client.abort(self._file, self._id)
        except OSError as error:
            log.warning("An unfinished upload could not be aborted: %s", error)


class Upload(FileWriter):
    """`write` returns once it has a copy, so even an engine with one thread sends parts in parallel."""

    def __init__(self, client: S3Client, file: Address, size: int) -> None:
        self._client, self._file = client, file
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
                upload = self._multipart = self._multipart or Multipart(self._client, self._file)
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
        with self._lock:
            self._error = self._error or OSError(errno.EBADF, "The upload has ended", self._file.url)
            upload, self._multipart, self._whole = self._multipart, None, None
        # A part that arrives after the abort would be kept, and billed.
        wait(self._sending)
        if upload is not None:
            with contextlib.suppress(Exception):
                upload.abort()
