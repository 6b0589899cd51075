"""A prefix in S3, or in a store that speaks its protocol.

The requests are made here and not by s3fs, since its files upload one part at a time and publish what a
failed writer left, and its listings are cached and take a missing bucket for a missing folder.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import uuid
from collections.abc import Callable, Sequence

from engines.storage.location import FileReader, FileWriter, Location, is_temporary
from engines.storage.remote.location import RemoteLocation
from engines.storage.remote.parts import MAX_PARTS, Upload
from engines.storage.remote.requests import Address, RangeReader
from engines.storage.remote.s3_client import S3Client
from engines.storage.remote.s3_upload import Multipart

log = logging.getLogger("engines")

_DELETE_BATCH = 1000
# Far below S3's 5 GiB for one copy, so that each request ends well within the read timeout.
_COPY_PART = 256 << 20


class S3Location(RemoteLocation[S3Client]):
    def names(self) -> list[str]:
        return [name for name in self._listing() if not is_temporary(name)]

    def _listing(self) -> list[str]:
        prefix = self._client.prefix(self.folder)
        found: set[str] = set()
        tokens = {"ContinuationToken": "NextContinuationToken"}
        for page in self._client.pages("list_objects_v2", self.folder, tokens, Prefix=prefix, Delimiter="/"):
            found.update(entry["Key"] for entry in page.get("Contents", ()))
            found.update(entry["Prefix"] for entry in page.get("CommonPrefixes", ()))
        return sorted({key.removeprefix(prefix).rstrip("/") for key in found} - {""})

    def size(self, name: str) -> int:
        try:
            return int(self._client.call("head_object", self.folder.join(name))["ContentLength"])
        except FileNotFoundError:
            # The answer to HEAD has no body to say whether it is the bucket that is missing.
            self.make()
            raise

    def read(self, name: str, limit: int) -> bytes:
        file, chunks = self.folder.join(name), list[bytes]()

        def whole() -> None:
            chunks.clear()
            self._client.get(file, 0, max(limit, 1), chunks.append)

        self._unless_past_end(file, whole)
        return b"".join(chunks)[:limit]

    def write(
        self,
        name: str,
        data: bytes,
        *,
        durable: bool = False,
        exclusive: bool = False,
        owner: str = "",
        provided: Callable[[], None] = lambda: None,
    ) -> None:
        client, file = self._client, self.folder.join(name)
        body = client.payload(memoryview(bytes(data)))
        if not exclusive:
            client.call("put_object", file, provided, **body)
            return
        # Some stores ignore the condition, and for them this look is all that there is.
        if self.exists(name):
            raise FileExistsError(errno.EEXIST, "File exists", file.url)
        write_id = uuid.uuid4().hex
        try:
            client.publish(
                "put_object", file, write_id, provided, IfNoneMatch="*", **body, **client.signed_as(write_id)
            )
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            client.call("put_object", file, provided, **body)

    def delete(self, *names: str) -> None:
        files = [self.folder.join(name) for name in names]
        for start in range(0, len(files), _DELETE_BATCH):
            for file in self._delete_together(files[start : start + _DELETE_BATCH]):
                with contextlib.suppress(FileNotFoundError):
                    self._client.call("delete_object", file)

    def make(self) -> None:
        """A prefix needs no making, but its bucket must be there. A listing needs no right beyond ours."""
        bucket, _ = self._client.split(self.folder)
        if bucket not in self._client.found_buckets:
            self._client.call(
                "list_objects_v2", self.folder, Prefix=self._client.prefix(self.folder), MaxKeys=1
            )

    def remove_if_empty(self) -> None:
        """A prefix goes with its last object."""

    def create(self, name: str, size: int, *, direct: bool = True) -> FileWriter:
        begin = functools.partial(Multipart, self._client, self.folder, name)
        put = functools.partial(self.write, name)
        return Upload(self.folder.join(name), size, self._client.pool, begin=begin, put=put)

    def open(self, name: str) -> FileReader:
        return RangeReader(self.size(name), functools.partial(self._read_into, self.folder.join(name)))

    def link(self, source: Location, source_name: str, name: str) -> None:
        if not isinstance(source, S3Location) or source.server.client is not self._client:
            raise OSError(errno.EXDEV, "The source is on another filesystem", self.path(name))
        original, target = source.folder.join(source_name), self.folder.join(name)
        size = source.size(source_name)
        origin = dict(zip(("Bucket", "Key"), self._client.split(original), strict=True))
        if size <= _COPY_PART:
            self._client.call("copy_object", target, CopySource=origin)
            return
        step, upload = (
            max(_COPY_PART, -(-size // MAX_PARTS)),
            Multipart(self._client, self.folder, name, self.patience),
        )

        def copy_part(start: int, lane: int) -> None:
            upload.copy_part(start // step + 1, origin, start, min(start + step, size))

        try:
            self._client.pool.workers.each(copy_part, range(0, size, step))
            upload.complete()
        except BaseException:
            upload.abort()
            raise

    def drop_unfinished(self, prefix: str) -> None:
        client, folder = self._client, self.folder
        if not client.may_list_uploads:
            return
        try:
            for name, upload_id in client.uploads(folder):
                if name.startswith(prefix):
                    client.abort(folder.join(name), upload_id)
            if not client.lists_uploads_by_folder:
                notes = [name for name in self._listing() if name.startswith(prefix) and is_temporary(name)]
                for name in {note.rsplit(".", 2)[0] for note in notes}:
                    client.abort_all(folder, name)
                self.delete(*notes)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENOTSUP):
                raise
            # Many roles lack this right, and saving works without it.
            client.may_list_uploads = False
            log.warning(
                "Uploads of killed jobs stay until a lifecycle rule of the bucket ends them: %s", error
            )

    def _read_into(self, file: Address, offset: int, buffer: memoryview) -> int:
        filled = 0

        def take(chunk: bytes) -> None:
            nonlocal filled
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)

        def rest() -> None:
            if filled < len(buffer):
                self._client.get(file, offset + filled, len(buffer) - filled, take)

        self._unless_past_end(file, rest)
        return filled

    def _unless_past_end(self, file: Address, read: Callable[[], None]) -> None:
        try:
            self._client.requests.with_retries(file, read)
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise

    def _delete_together(self, files: Sequence[Address]) -> Sequence[Address]:
        """Returns the files that are left, to be tried one by one."""
        if len(files) == 1:
            return files
        by_key = {self._client.split(file)[1]: file for file in files}
        request = {"Objects": [{"Key": key} for key in by_key], "Quiet": True}
        try:
            answer = self._client.call("delete_objects", files[0], Delete=request)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL):
                raise
            return files
        return [by_key[problem["Key"]] for problem in answer.get("Errors", ())]
