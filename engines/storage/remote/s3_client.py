"""One process's connection to S3: single requests, and what their errors mean.

s3fs supplies the client, so credentials and `storage_options` mean what they do everywhere in fsspec.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import errno
import functools
import hashlib
import io
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any

from engines.storage.remote.parts import PartPool
from engines.storage.remote.requests import (
    Address,
    Cause,
    Requests,
    cause_of,
    cause_of_status,
    missing_bucket,
)
from engines.storage.remote.server import Server
from engines.storage.retry import TRANSIENT

_WRITE_ID = "zero-ckpt-write"
_SEND_STEP = 1 << 20
_CHECKSUMS: dict[str, Callable[[memoryview], bytes]] = {
    "CRC32": lambda data: zlib.crc32(data).to_bytes(4),
    "SHA1": lambda data: hashlib.sha1(data, usedforsecurity=False).digest(),
    "SHA256": lambda data: hashlib.sha256(data).digest(),
}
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


class S3Client:
    def __init__(self, server: Server[S3Client], loop: asyncio.AbstractEventLoop) -> None:
        import s3fs
        from fsspec.asyn import sync
        from fsspec.config import apply_config

        self.requests = Requests(server, self._explain)
        options: dict[str, Any] = apply_config(s3fs.S3FileSystem, dict(server.options))
        options.setdefault("max_concurrency", 8)
        config = options["config_kwargs"] = {
            "read_timeout": 30,
            # Small requests must never queue behind parts.
            "max_pool_connections": options["max_concurrency"] + 64,
            # `Patience` does the retrying, also of a body that breaks off.
            "retries": {"mode": "standard", "total_max_attempts": 1},
            # Data is checked against the checkpoint's own sums as it is read.
            "response_checksum_validation": "when_required",
            **(options.get("config_kwargs") or {}),
        }
        # A signed CRC-32 guards each part, at a fraction of the cost of SHA-256 on the loop's one thread.
        config["s3"] = {"payload_signing_enabled": False, **(config.get("s3") or {})}
        # Unless it is asynchronous, s3fs closes its client at exit, perhaps under a save in flight.
        self._fs = s3fs.S3FileSystem(**{**options, "asynchronous": True, "skip_instance_cache": True})
        self._fs.retries = 1
        # In fsspec the underscore marks the asynchronous form of a public method.
        self._request = self._fs._call_s3  # noqa: SLF001
        self._run = functools.partial(sync, loop)
        self._run(self._fs.set_session)
        self.algorithm: str = self._fs.s3_additional_kwargs.get("ChecksumAlgorithm", "").upper()
        """The user's. S3 then wants this checksum with each part, and again when the upload is completed."""
        by_default = self._fs.s3.meta.config.request_checksum_calculation != "when_required"
        self._checksum = self.algorithm or ("CRC32" if by_default else "")
        self._read_timeout: float | None = self._fs.s3.meta.config.read_timeout
        self.pool = PartPool(self._fs.max_concurrency)
        self.found_buckets: set[str] = set()
        self.may_list_uploads = True
        self.lists_uploads_by_folder: bool | None = None
        """MinIO lists only those of one exact key. The first upload finds out."""

    def call(
        self, method: str, at: Address, provided: Callable[[], None] = lambda: None, /, **parameters: Any
    ) -> Any:
        """One request about the object `at`, with retries."""
        bucket, key = self.split(at)

        async def once() -> Any:
            # s3fs drops the parameters that a request does not take.
            request = self._request(method, Bucket=bucket, Key=key, **parameters)
            if "Body" in parameters and self._read_timeout:
                return await _unless_stalled(request, parameters["Body"], self._read_timeout)
            return await request

        answer = self.requests.with_retries(at, lambda: self._run(once), provided)
        self.found_buckets.add(bucket)
        return answer

    def publish(
        self,
        method: str,
        at: Address,
        write_id: str,
        provided: Callable[[], None] = lambda: None,
        /,
        **parameters: Any,
    ) -> None:
        """A request that cannot be repeated. If its answer got lost, the object itself tells."""
        try:
            self.call(method, at, provided, **parameters)
        except OSError as error:
            with contextlib.suppress(OSError):
                found = self.call("head_object", at.briefly() if error.errno in TRANSIENT else at)["Metadata"]
                if write_id in (value for key, value in found.items() if key.lower() == _WRITE_ID):
                    return
            raise

    def signed_as(self, write_id: str) -> dict[str, Any]:
        return {"Metadata": {**self._fs.s3_additional_kwargs.get("Metadata", {}), _WRITE_ID: write_id}}

    def payload(self, data: memoryview) -> dict[str, Any]:
        if self._checksum not in _CHECKSUMS or not data:
            return {"Body": _Body(data) if data else b""}
        # botocore would do this on the event loop, for one part at a time.
        checksum = base64.b64encode(_CHECKSUMS[self._checksum](data)).decode()
        return {"Body": _Body(data), f"Checksum{self._checksum}": checksum}

    def uploads(self, folder: Address, name: str = "") -> list[tuple[str, str]]:
        """The name and id of each unfinished upload directly in a folder, or of each of one file.

        S3 Express takes only a prefix that ends in a slash, so `name` is for a store that needs it.
        """
        inside = self.prefix(folder)
        tokens = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        pages = self.pages("list_multipart_uploads", folder, tokens, Prefix=inside + name)
        found = [(upload["Key"], upload["UploadId"]) for page in pages for upload in page.get("Uploads", ())]
        found = [(key.removeprefix(inside), id_) for key, id_ in found if key.startswith(inside)]
        return [upload for upload in found if "/" not in upload[0]]

    def abort_all(self, folder: Address, name: str) -> None:
        for found, upload_id in self.uploads(folder, "" if self.lists_uploads_by_folder else name):
            if found == name:
                self.abort(folder.join(name), upload_id)

    def abort(self, file: Address, upload_id: str) -> None:
        try:
            self.call("abort_multipart_upload", file, UploadId=upload_id)
        except OSError as error:
            if error.errno not in (errno.ECANCELED, errno.ENOENT):
                raise

    def split(self, at: Address) -> tuple[str, str]:
        bucket, key, _ = self._fs.split_path(at.path)
        return bucket, key

    def prefix(self, folder: Address) -> str:
        _, key = self.split(folder)
        return key and f"{key}/"

    def pages(self, method: str, at: Address, tokens: Mapping[str, str], **parameters: Any) -> Iterator[Any]:
        place: dict[str, str] = {}
        while True:
            page = self.call(method, at, **parameters, **place)
            yield page
            if not page.get("IsTruncated"):
                return
            before, place = place, {name: page[given] for name, given in tokens.items() if page.get(given)}
            if not place or place == before:
                raise OSError(errno.EPROTO, "The server cut a listing short with no way to go on", at.url)

    def get(self, file: Address, offset: int, count: int, take: Callable[[bytes], None]) -> None:
        """One attempt at a range, with the driver's own errors."""
        bucket, key = self.split(file)

        async def stream() -> None:
            span = f"bytes={offset}-{offset + count - 1}"
            answer = await self._request("get_object", Bucket=bucket, Key=key, Range=span)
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

    def _explain(self, error: Exception, at: Address) -> Cause:
        from botocore import exceptions

        cause = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
        if isinstance(cause, exceptions.ClientError):
            return self._explain_answer(cause.response, cause.operation_name, at)
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            advice = "Set up AWS credentials, or give key and secret in storage_options"
            return Cause(errno.EACCES, f"{error}. {advice}")
        mistakes = exceptions.ParamValidationError, exceptions.SSLError, exceptions.MissingDependencyException
        if isinstance(error, mistakes):
            return Cause(errno.EINVAL, " ".join(str(error).split()))
        if isinstance(error, exceptions.ConnectionError):
            return Cause(errno.ECONNREFUSED, str(error))
        if isinstance(error, exceptions.HTTPClientError | exceptions.IncompleteReadError):
            return Cause(errno.ECONNRESET, f"{type(error).__name__}: {error}")
        number, message = cause_of(error, at)
        # Such as a missing file of certificates, which must not pass for a missing object.
        return Cause(errno.EINVAL if number in (errno.ENOENT, errno.EEXIST) else number, message)

    def _explain_answer(self, answer: Mapping[str, Any], request: str, at: Address) -> Cause:
        code, text = (str(answer.get("Error", {}).get(field, "")) for field in ("Code", "Message"))
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        message = f"{text} ({code})"
        if code == "NoSuchBucket":
            return missing_bucket(self.split(at)[0])
        if code == "NoSuchUpload":
            return Cause(errno.ECANCELED, message)
        # A bare 404 to anything but HEAD comes from a server that is not S3.
        if code == "NoSuchKey" or (status == 404 and request == "HeadObject"):
            return Cause(errno.ENOENT, "No such file")
        if "QuotaExceeded" in code:
            return Cause(errno.ENOSPC, message)
        if code in _MAY_PASS or status == 200:  # A copy or a completion may fail after its status is sent.
            return Cause(errno.EAGAIN, message)
        return cause_of_status(status, message)


class _Body:
    """A file to botocore, which may measure and hash it, and a stream to aiohttp, which sends it uncopied."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0
        self.taken_at = 0.0

    def __len__(self) -> int:
        return len(self._data)

    def read(self, count: int | None = -1) -> bytes:
        chunk = self._data[self._at :][: None if count is None or count < 0 else count]
        self._at, self.taken_at = self._at + len(chunk), time.monotonic()
        return bytes(chunk)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self._data))[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for start in range(0, len(self._data), _SEND_STEP):
            self.taken_at = time.monotonic()
            yield self._data[start : start + _SEND_STEP]


async def _unless_stalled(request: Awaitable[Any], body: object, patience: float) -> Any:
    """aiohttp's read timeout starts once the body is sent, so it misses a server that takes none."""
    task, started = asyncio.ensure_future(request), time.monotonic()
    while not task.done():
        moved = max(started, body.taken_at) if isinstance(body, _Body) else started
        if (left := moved + patience - time.monotonic()) <= 0:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise OSError(
                errno.ECONNABORTED, f"The server took no data and gave no answer for {patience:g} s"
            )
        await asyncio.wait([task], timeout=left)
    return task.result()
