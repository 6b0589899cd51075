"""S3 and the stores that speak its protocol.

s3fs supplies the client, so credentials and `storage_options` mean what they do everywhere in fsspec. The
requests are made here, since its files upload one part at a time and publish what a failed writer left,
and its listings are cached and take a missing bucket for a missing folder.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from engines.storage.location import FileWriter
from engines.storage.remote.s3_upload import MAX_PARTS, Multipart, PartPool, Upload, payload, unless_stalled
from engines.storage.remote.store import Address, Store, missing_bucket

log = logging.getLogger("engines")

_WRITE_ID = "zero-ckpt-write"
_DELETE_BATCH = 1000
# Far below S3's 5 GiB for one copy, so that each request ends well within the read timeout.
_COPY_PART = 256 << 20
_STATUS = {401: errno.EACCES, 403: errno.EACCES, 412: errno.EEXIST, 416: errno.ERANGE, 501: errno.ENOTSUP}
_MAY_PASS = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
}


class S3Store(Store):
    def __init__(self, given: Mapping[str, Any], secrets: list[str], loop: Any) -> None:
        import s3fs
        from fsspec.asyn import sync
        from fsspec.config import apply_config

        super().__init__(secrets)
        options: dict[str, Any] = apply_config(s3fs.S3FileSystem, dict(given))
        options.setdefault("max_concurrency", 8)
        config = options["config_kwargs"] = {
            "read_timeout": 30,
            # The heartbeat must never queue behind parts.
            "max_pool_connections": options["max_concurrency"] + 64,
            # Multiplies with the attempts of `retry`, which also covers a body that breaks off.
            "retries": {"mode": "standard", "total_max_attempts": 2},
            # Data is checked against the checkpoint's own sums as it is read.
            "response_checksum_validation": "when_required",
            **(options.get("config_kwargs") or {}),
        }
        # A signed CRC-32 guards each part, at a fraction of the cost of SHA-256 on the loop's one thread.
        config["s3"] = {"payload_signing_enabled": False, **(config.get("s3") or {})}
        # Unless it is asynchronous, s3fs closes its client at exit, perhaps under a save in flight.
        self._fs = s3fs.S3FileSystem(**{**options, "asynchronous": True, "skip_instance_cache": True})
        self._fs.retries = 1
        self._run = functools.partial(sync, loop)
        self._run(self._fs.set_session)
        self.sends_checksums = self._fs.s3.meta.config.request_checksum_calculation != "when_required"
        self._patience: float | None = self._fs.s3.meta.config.read_timeout
        self.pool = PartPool(self._fs.max_concurrency)
        self._buckets: set[str] = set()
        self._may_list_uploads = True

    def call(self, method: str, at: Address, **parameters: Any) -> Any:
        """One request about the object `at`, with retries."""
        bucket, key = self._split(at)

        async def once() -> Any:
            # s3fs drops the parameters that a request does not take.
            request = self._fs._call_s3(method, Bucket=bucket, Key=key, **parameters)
            if "Body" in parameters and self._patience:
                return await unless_stalled(request, parameters["Body"], self._patience)
            return await request

        return self.attempt(at, lambda: self._run(once))

    def publish(self, method: str, at: Address, write_id: str, **parameters: Any) -> None:
        """A request that cannot be repeated. If its answer got lost, the object itself tells."""
        try:
            self.call(method, at, **parameters)
        except OSError:
            with contextlib.suppress(OSError):
                found = self.call("head_object", at)["Metadata"]
                if write_id in (value for key, value in found.items() if key.lower() == _WRITE_ID):
                    return
            raise

    def signed_as(self, write_id: str) -> dict[str, Any]:
        return {"Metadata": {**self._fs.s3_additional_kwargs.get("Metadata", {}), _WRITE_ID: write_id}}

    def names(self, folder: Address) -> list[str]:
        prefix = self._prefix(folder)
        found: set[str] = set()
        tokens = {"ContinuationToken": "NextContinuationToken"}
        for page in self._pages("list_objects_v2", folder, tokens, Prefix=prefix, Delimiter="/"):
            found.update(entry["Key"] for entry in page.get("Contents", ()))
            found.update(entry["Prefix"] for entry in page.get("CommonPrefixes", ()))
        return sorted({key.removeprefix(prefix).rstrip("/") for key in found} - {""})

    def size(self, file: Address) -> int:
        try:
            return int(self.call("head_object", file)["ContentLength"])
        except FileNotFoundError:
            # The answer to HEAD has no body to say whether it is the bucket that is missing.
            self.make(file)
            raise

    def read(self, file: Address, limit: int) -> bytes:
        chunks: list[bytes] = []

        def whole() -> None:
            chunks.clear()
            self._get(file, 0, limit, chunks.append)

        self._unless_past_end(file, whole)
        return b"".join(chunks)

    def read_into(self, file: Address, offset: int, buffer: memoryview) -> int:
        filled = 0

        def take(chunk: bytes) -> None:
            nonlocal filled
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)

        def rest() -> None:
            if filled < len(buffer):
                self._get(file, offset + filled, len(buffer) - filled, take)

        self._unless_past_end(file, rest)
        return filled

    def write(self, file: Address, data: bytes, exclusive: bool) -> None:
        body = payload(self, memoryview(data))
        if not exclusive:
            self.call("put_object", file, **body)
            return
        # Some stores ignore the condition, and for them this look is all that there is.
        with contextlib.suppress(FileNotFoundError):
            self.size(file)
            raise FileExistsError(errno.EEXIST, "File exists", file.url)
        write_id = uuid.uuid4().hex
        try:
            self.publish("put_object", file, write_id, IfNoneMatch="*", **body, **self.signed_as(write_id))
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            self.call("put_object", file, **body)

    def delete(self, files: Sequence[Address]) -> None:
        for start in range(0, len(files), _DELETE_BATCH):
            for file in self._delete_together(files[start : start + _DELETE_BATCH]):
                with contextlib.suppress(FileNotFoundError):
                    self.call("delete_object", file)

    def make(self, folder: Address) -> None:
        """A prefix needs no making, but its bucket must be there. A listing needs no right beyond ours."""
        bucket, key = self._split(folder)
        if bucket not in self._buckets:
            self.call("list_objects_v2", folder, Prefix=key and f"{key}/", MaxKeys=1)
            self._buckets.add(bucket)

    def remove_if_empty(self, folder: Address) -> None:
        """A prefix goes with its last object."""

    def create(self, file: Address, size: int) -> FileWriter:
        return Upload(self, file, size)

    def copy(self, source: Address, target: Address) -> None:
        size, origin = self.size(source), dict(zip(("Bucket", "Key"), self._split(source), strict=True))
        if size <= _COPY_PART:
            self.call("copy_object", target, CopySource=origin)
            return
        step, upload = max(_COPY_PART, -(-size // MAX_PARTS)), Multipart(self, target)

        def copy_part(start: int, lane: int) -> None:
            upload.copy_part(start // step + 1, origin, start, min(start + step, size))

        try:
            self.pool.workers.each(copy_part, range(0, size, step))
            upload.complete()
        except BaseException:
            upload.abort()
            raise

    def drop_unfinished(self, folder: Address, prefix: str) -> None:
        if not self._may_list_uploads:
            return
        inside = self._prefix(folder)
        tokens = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        try:
            pages = list(self._pages("list_multipart_uploads", folder, tokens, Prefix=inside + prefix))
            for upload in (upload for page in pages for upload in page.get("Uploads", ())):
                name = upload["Key"].removeprefix(inside)
                if upload["Key"].startswith(inside + prefix) and "/" not in name:
                    self.abort(folder.join(name), upload["UploadId"])
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ENOTSUP):
                raise
            # Many roles lack this right, and saving works without it.
            self._may_list_uploads = False
            log.warning(
                "Uploads of killed jobs stay until a lifecycle rule of the bucket ends them: %s", error
            )

    def abort(self, file: Address, upload_id: str) -> None:
        try:
            self.call("abort_multipart_upload", file, UploadId=upload_id)
        except OSError as error:
            if error.errno not in (errno.ECANCELED, errno.ENOENT):
                raise

    def _split(self, at: Address) -> tuple[str, str]:
        bucket, key, _ = self._fs.split_path(at.path)
        return bucket, key

    def _prefix(self, folder: Address) -> str:
        key = self._split(folder)[1]
        return key and f"{key}/"

    def _pages(self, method: str, at: Address, tokens: Mapping[str, str], **parameters: Any) -> Iterator[Any]:
        place: dict[str, str] = {}
        while True:
            page = self.call(method, at, **parameters, **place)
            yield page
            if not page.get("IsTruncated"):
                return
            before, place = place, {name: page[given] for name, given in tokens.items() if page.get(given)}
            if not place or place == before:
                raise OSError(errno.EPROTO, "The server cut a listing short with no way to go on", at.url)

    def _get(self, file: Address, offset: int, count: int, take: Callable[[bytes], None]) -> None:
        bucket, key = self._split(file)

        async def stream() -> None:
            span = f"bytes={offset}-{offset + count - 1}"
            answer = await self._fs._call_s3("get_object", Bucket=bucket, Key=key, Range=span)
            async with contextlib.aclosing(answer["Body"]) as body:
                if offset and "ContentRange" not in answer:
                    raise OSError(errno.EPROTO, "The server does not support ranged reads")
                left = min(count, answer["ContentLength"])
                while left:
                    if not (chunk := await body.read(min(left, 1 << 20))):
                        raise ConnectionResetError(errno.ECONNRESET, "The answer broke off")
                    take(chunk)
                    left -= len(chunk)

        self._run(stream)

    def _unless_past_end(self, file: Address, read: Callable[[], None]) -> None:
        try:
            self.attempt(file, read)
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise

    def _delete_together(self, files: Sequence[Address]) -> Sequence[Address]:
        """Returns the files that are left, to be tried one by one."""
        if len(files) == 1:
            return files
        by_key = {self._split(file)[1]: file for file in files}
        request = {"Objects": [{"Key": key} for key in by_key], "Quiet": True}
        try:
            answer = self.call("delete_objects", files[0], Delete=request)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL):
                raise
            return files
        return [by_key[problem["Key"]] for problem in answer.get("Errors", ())]

    def _explain(self, error: Exception, at: Address) -> tuple[int, str]:
        from botocore import exceptions

        cause = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
        if isinstance(cause, exceptions.ClientError):
            return self._explain_answer(cause.response, cause.operation_name, at)
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return errno.EACCES, f"{error}. Set up AWS credentials, or give key and secret in storage_options"
        if isinstance(error, exceptions.ParamValidationError | exceptions.SSLError):
            return errno.EINVAL, " ".join(str(error).split())
        number, message = super()._explain(error, at)
        # Such as a missing file of certificates, which must not pass for a missing object.
        return errno.EINVAL if number in (errno.ENOENT, errno.EEXIST) else number, message

    def _explain_answer(self, answer: Mapping[str, Any], request: str, at: Address) -> tuple[int, str]:
        code, text = (str(answer.get("Error", {}).get(field, "")) for field in ("Code", "Message"))
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        message = f"{text} ({code})"
        if code == "NoSuchBucket":
            return missing_bucket(self._split(at)[0])
        if code == "NoSuchUpload":
            return errno.ECANCELED, message
        # A bare 404 to anything but HEAD comes from a server that is not S3.
        if code == "NoSuchKey" or (status == 404 and request == "HeadObject"):
            return errno.ENOENT, "No such file"
        if status in _STATUS:
            advice = ". Check the credentials, and their rights on the bucket" if status in (401, 403) else ""
            return _STATUS[status], message + advice
        if status == 507 or "QuotaExceeded" in code:
            return errno.ENOSPC, message
        passing = code in _MAY_PASS or status >= 500 or status in (200, 408, 429)
        return errno.EIO if passing else errno.EINVAL, message
