"""Requests to the JSON API of Google Cloud Storage. gcsfs supplies the credentials and the session."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from engines.storage.location import FileWriter
from engines.storage.remote.any_fsspec import InOrder
from engines.storage.remote.blobs import BlobClient, prefix_of, split
from engines.storage.remote.requests import Address, Cause, cause_of, cause_of_status
from engines.storage.remote.server import Server

CHUNK = 16 << 20
"""Of a resumable upload. It must be a multiple of 256 KiB."""
_INCOMPLETE = 308
_BINARY = {"Content-Type": "application/octet-stream"}


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class GcsClient(BlobClient):
    def _connect(self, server: Server[BlobClient]) -> Any:
        # Otherwise gcsfs asks the metadata server what kind of machine this is, whatever the credentials.
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        from fsspec.config import apply_config

        # The class that gcsfs exports also asks about the bucket's layout.
        from gcsfs.core import GCSFileSystem

        options = apply_config(GCSFileSystem, dict(server.options))
        emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").removeprefix("default")
        endpoint = options.get("endpoint_url") or emulator
        if endpoint and not endpoint.startswith("https://"):  # No token is looked for, to be sent in clear.
            options["token"] = options.get("token") or "anon"
        fs = GCSFileSystem(**{**options, "loop": self._loop, "skip_instance_cache": True})
        # In fsspec the underscore marks the asynchronous form of a public method.
        self._session = self._run(fs._set_session())  # noqa: SLF001
        self._root = fs.base.removesuffix("/storage/v1/")
        return fs

    def send(
        self, method: str, url: str, headers: Mapping[str, str] = {}, body: bytes | None = None, **query: Any
    ) -> Answer:
        fs, headers = self._fs, dict(headers)
        fs.credentials.apply(headers)
        if fs.requester_pays:
            query["userProject"] = fs.requester_pays if isinstance(fs.requester_pays, str) else fs.project
        query = {name: value for name, value in query.items() if value is not None}

        async def exchange() -> Answer:
            options = {"timeout": fs.requests_timeout, "allow_redirects": False, "params": query}
            data = None if body is None else io.BytesIO(body)
            async with self._session.request(method, url, headers=headers, data=data, **options) as answer:
                return Answer(answer.status, answer.headers, await answer.read())

        answer = self._run(exchange())
        if answer.status == 404:
            raise FileNotFoundError(errno.ENOENT, "No such file")
        if answer.status >= 300 and answer.status != _INCOMPLETE:
            text = answer.body.decode(errors="replace")
            with contextlib.suppress(ValueError, LookupError, TypeError):
                text = json.loads(text)["error"]["message"]
            raise OSError(*cause_of_status(answer.status, f"{text} ({answer.status})"))
        return answer

    def _explain(self, error: Exception, at: Address) -> Cause:
        import aiohttp
        from gcsfs.retry import HttpError
        from google.auth.exceptions import TransportError

        text = f"{type(error).__name__}: {error}"
        if isinstance(error, aiohttp.ClientSSLError):
            return Cause(errno.EINVAL, text)
        if isinstance(error, aiohttp.ClientConnectorError | TransportError):
            return Cause(errno.ECONNREFUSED, text)
        if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
            return Cause(errno.ECONNRESET, text)
        if isinstance(error, HttpError):  # From renewing the token.
            passing = getattr(error.__cause__, "retryable", False)
            return cause_of_status(503 if passing else 401, f"{text}: {error.__cause__}")
        return cause_of(error, at)

    def url(self, at: Address, service: str = "", *, whole_bucket: bool = False) -> str:
        bucket, key = (quote(part, safe="") for part in split(at))
        return f"{self._root}{service}/storage/v1/b/{bucket}/o" + ("" if whole_bucket else f"/{key}")

    def page(self, folder: Address, token: str | None, count: int | None) -> tuple[list[str], str | None]:
        query: dict[str, Any] = {"prefix": prefix_of(folder), "pageToken": token, "maxResults": count}
        query |= {"delimiter": "/", "fields": "items(name),prefixes,nextPageToken"}
        page = json.loads(self.send("GET", self.url(folder, whole_bucket=True), **query).body)
        keys = [item["name"] for item in page.get("items", ())]
        return keys + page.get("prefixes", []), page.get("nextPageToken")

    def size(self, file: Address) -> int:
        return int(json.loads(self.send("GET", self.url(file)).body)["size"])

    def get(self, file: Address, offset: int, count: int) -> bytes:
        span = {"Range": f"bytes={offset}-{offset + count - 1}"}
        answer = self.send("GET", self.url(file, "/download"), span, alt="media")
        return answer.body if answer.status == 206 else answer.body[offset : offset + count]

    def put(self, file: Address, data: bytes, *, exclusive: bool = False) -> None:
        name, absent = split(file)[1], 0 if exclusive else None
        url = self.url(file, "/upload", whole_bucket=True)
        if data:
            self.send("POST", url, _BINARY, data, uploadType="media", name=name, ifGenerationMatch=absent)
            return
        # Emulators fail on a request with no body.
        parts = (("application/json", json.dumps({"name": name})), (_BINARY["Content-Type"], ""))
        body = (
            "".join(f"--part\r\nContent-Type: {kind}\r\n\r\n{text}\r\n" for kind, text in parts) + "--part--"
        )
        kind = {"Content-Type": "multipart/related; boundary=part"}
        self.send("POST", url, kind, body.encode(), uploadType="multipart", ifGenerationMatch=absent)

    def delete(self, file: Address) -> None:
        self.send("DELETE", self.url(file))

    def copy(self, source: Address, target: Address) -> None:
        url = f"{self.url(source)}/rewriteTo{self.url(target).partition('/storage/v1')[2]}"
        state: dict[str, Any] = {}
        while not state.get("done"):
            kind = {"Content-Type": "application/json"}
            state = json.loads(
                self.send("POST", url, kind, b"{}", rewriteToken=state.get("rewriteToken")).body
            )

    def remove_folder(self, folder: Address) -> None:
        """A listing shows no folder that is empty."""

    def upload(self, file: Address, size: int, put: Callable[[bytes], None]) -> FileWriter:
        return InOrder(file, _Resumable(self, file, put))


class _Resumable:
    """After a failure the server says how much it has, and the upload goes on from there."""

    def __init__(self, client: GcsClient, file: Address, put: Callable[[bytes], None]) -> None:
        self._client, self._file, self._put = client, file, put
        self._session: str | None = None
        self._stored = 0
        self._unsent = bytearray()
        self._unsure = self._complete = False

    def send(self, data: memoryview) -> None:
        self._unsent += data
        while len(self._unsent) > CHUNK:
            self._client.requests.with_retries(self._file, lambda: self._advance(None))

    def finish(self, size: int) -> None:
        if self._session is None:
            self._put(bytes(self._unsent))
            return
        retried = functools.partial(self._client.requests.with_retries, self._file)
        try:
            while not self._complete:
                retried(lambda: self._advance(size))
        except FileNotFoundError:
            # The session may have gone with a last chunk whose answer was lost.
            if retried(lambda: self._client.size(self._file)) != size:
                raise

    def _advance(self, size: int | None) -> None:
        client, file = self._client, self._file
        if self._session is None:
            url, kind = client.url(file, "/upload", whole_bucket=True), {"Content-Type": "application/json"}
            begun = client.send("POST", url, kind, b"{}", uploadType="resumable", name=split(file)[1])
            self._session = begun.headers["Location"]
        if self._unsure and self._put_chunk(self._session, b"", size):
            return
        if not self._put_chunk(self._session, bytes(memoryview(self._unsent)[:CHUNK]), size):
            raise OSError(errno.EAGAIN, "The server has not taken the chunk")

    def _put_chunk(self, session: str, chunk: bytes, size: int | None) -> bool:
        """Whether the server has more than it was known to. An empty chunk only asks."""
        span = f"{self._stored}-{self._stored + len(chunk) - 1}" if chunk else "*"
        headers = _BINARY | {"Content-Range": f"bytes {span}/{'*' if size is None else size}"}
        self._unsure = True
        answer = self._client.send("PUT", session, headers, chunk)
        self._unsure, self._complete = False, answer.status != _INCOMPLETE
        if self._complete:
            if (found := int(json.loads(answer.body)["size"])) != size:
                raise OSError(errno.EPROTO, f"The server ended the upload at {found} bytes")
            return True
        # Emulators say "0-0" for nothing, and a byte that is sent twice does no harm.
        last = int(answer.headers.get("Range", "0-0").rpartition("-")[2])
        gained = (last and last + 1) - self._stored
        if gained < 0:
            raise OSError(errno.EPROTO, "The server has lost bytes that it had acknowledged")
        del self._unsent[:gained]
        self._stored += gained
        return gained > 0

    def discard(self) -> None:
        if (session := self._session) is not None:
            self._client.requests.once(self._file, lambda: self._client.send("DELETE", session))
