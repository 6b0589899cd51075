"""Requests to Azure's Blob Storage. adlfs supplies the client, with its credentials."""

from __future__ import annotations

import errno
import functools
import time
import uuid
from collections.abc import Callable
from typing import Any

from engines.storage.location import FileWriter
from engines.storage.remote.blobs import BlobClient, prefix_of, split
from engines.storage.remote.parts import PartPool, Upload
from engines.storage.remote.requests import Address, Cause, cause_of, cause_of_status, missing_bucket
from engines.storage.remote.server import Server
from engines.storage.retry import Patience

_CODES = {
    "BlobNotFound": errno.ENOENT,
    "CannotVerifyCopySource": errno.ENOENT,
    "BlobAlreadyExists": errno.EEXIST,
}


class AzureClient(BlobClient):
    def _connect(self, server: Server[BlobClient]) -> Any:
        import fsspec

        options = {"max_concurrency": 8, **server.options, "loop": self._loop, "skip_instance_cache": True}
        fs, _ = fsspec.core.url_to_fs(server.url, **options)
        timeouts = options.keys() & {"timeout", "connection_timeout", "read_timeout"}
        self._once = {"retry_total": 0, **{name: options[name] for name in timeouts}}
        self._pool = PartPool(fs.max_concurrency)
        return fs

    def call(self, method: str, file: Address, *arguments: Any, **options: Any) -> Any:
        return self._run(getattr(self._blob(file), method)(*arguments, **options, **self._once))

    def _blob(self, file: Address) -> Any:
        return self._fs.service_client.get_blob_client(*split(file))

    def _explain(self, error: Exception, at: Address) -> Cause:
        from aiohttp import ClientSSLError
        from azure.core import exceptions

        if not isinstance(error, exceptions.AzureError):
            return cause_of(error, at)
        status, code = getattr(error, "status_code", None), getattr(error, "error_code", None) or ""
        code = getattr(code, "value", code)
        text = f"{str(error).partition(chr(10))[0]} ({code or type(error).__name__})"
        if code == "ContainerNotFound":
            return missing_bucket(split(at)[0])
        if code in _CODES:
            return Cause(_CODES[code], text)
        if status is not None and status >= 300:
            return cause_of_status(status, text)
        if isinstance(error, exceptions.ClientAuthenticationError):
            return cause_of_status(401, text)
        if isinstance(error.inner_exception, ClientSSLError):
            return Cause(errno.EINVAL, text)
        unsent = isinstance(error, exceptions.ServiceRequestError)
        return Cause(errno.ECONNREFUSED if unsent else errno.ECONNRESET, text)

    def page(self, folder: Address, token: str | None, count: int | None) -> tuple[list[str], str | None]:
        container = self._fs.service_client.get_container_client(split(folder)[0])

        async def fetch() -> tuple[list[str], str | None]:
            found = container.walk_blobs(prefix_of(folder), results_per_page=count, **self._once)
            pages = found.by_page(token)
            return [item.name async for item in await anext(pages)], pages.continuation_token

        return self._run(fetch())

    def size(self, file: Address) -> int:
        return int(self.call("get_blob_properties", file).size)

    def get(self, file: Address, offset: int, count: int) -> bytes:
        return bytes(self._run(self.call("download_blob", file, offset, count).readall()))

    def put(self, file: Address, data: bytes, *, exclusive: bool = False) -> None:
        self.call("upload_blob", file, data, overwrite=not exclusive)

    def delete(self, file: Address) -> None:
        self.call("delete_blob", file, delete_snapshots="include")

    def copy(self, source: Address, target: Address) -> None:
        status = self.call("start_copy_from_url", target, self._blob(source).url)["copy_status"]
        while status == "pending":
            time.sleep(1)
            status = self.call("get_blob_properties", target).copy.status
        if status != "success":
            raise OSError(errno.ECANCELED, f"The copy on the server has ended as {status}")

    def remove_folder(self, folder: Address) -> None:
        # An account with a hierarchical namespace has real folders, and refuses to delete one that is in use.
        if split(folder)[1] and self.call("get_blob_properties", folder).metadata.get("hdi_isfolder"):
            self.call("delete_blob", folder)

    def upload(self, file: Address, size: int, put: Callable[[bytes], None]) -> FileWriter:
        return Upload(file, size, self._pool, begin=functools.partial(_Blocks, self, file), put=put)


class _Blocks:
    """Both kinds of request may be repeated."""

    def __init__(self, client: AzureClient, file: Address, patience: Patience) -> None:
        self._client, self._file = client, file._replace(patience=patience)
        self._upload = uuid.uuid4().hex
        self._ids: set[str] = set()

    def _call(self, method: str, *arguments: Any) -> None:
        client, file = self._client, self._file
        client.requests.with_retries(file, lambda: client.call(method, file, *arguments))

    def send_part(self, number: int, data: memoryview) -> None:
        block = f"{self._upload}-{number:05d}"
        self._call("stage_block", block, bytes(data))
        self._ids.add(block)

    def complete(self) -> None:
        self._call("commit_block_list", sorted(self._ids))

    def abort(self) -> None:
        """There is no such request. Azure drops blocks that are not committed within a week."""
