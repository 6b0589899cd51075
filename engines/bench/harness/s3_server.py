"""A simulation of a distant object store: the requests of S3 that a save and a load make, served from memory.

It listens on loopback, in a process of its own. Each request waits for the latency, and each connection keeps
to a rate, so that a client gains from parallel requests as it does on a real store. Nothing is authenticated.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

CONNECTION_RATE = 100_000_000
"""Bytes a second."""
_SEND_STEP = 1 << 20
_ETAG = '"0"'


@contextlib.contextmanager
def serving(latency: float) -> Iterator[str]:
    """The endpoint's URL. Any name will do for the bucket."""
    # As a script, with -P, so that it imports neither this package nor this folder's files.
    command, pipe = [sys.executable, "-P", __file__, str(latency)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline() if process.stdout else '')}"
        finally:
            process.kill()


class _Answer(NamedTuple):
    status: int
    body: Sequence[bytes | memoryview] = ()
    headers: dict[str, str] = {}  # noqa: RUF012


def _element(tag: str, *children: str, **fields: object) -> str:
    inner = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{tag}>{inner}{''.join(children)}</{tag}>"


def _xml(*children: str, **fields: object) -> _Answer:
    return _Answer(200, [_element("Result", *children, **fields).encode()])


def _error(status: int, code: str) -> _Answer:
    return _Answer(status, [_element("Error", Code=code, Message=code).encode()])


class _Bucket:
    """An object stays the list of its parts, since joining them would take CPU time from the client."""

    def __init__(self) -> None:
        self._objects: dict[str, list[bytes]] = {}
        self._uploads: dict[str, tuple[str, dict[int, bytes]]] = {}
        self._ids = itertools.count()

    def answer(self, method: str, key: str, query: dict[str, str], headers: Any, body: bytes) -> _Answer:
        if not key:
            return self._about_bucket(method, query, body)
        if "uploads" in query or "uploadId" in query:
            return self._about_upload(method, key, query, body)
        if source := headers.get("x-amz-copy-source"):
            self._objects[key] = self._objects[unquote(source).lstrip("/").partition("/")[2]]
            return _xml(ETag=_ETAG)
        if method == "PUT":
            if headers.get("If-None-Match") and key in self._objects:
                return _error(412, "PreconditionFailed")
            self._objects[key] = [body]
            return _Answer(200)
        if method == "DELETE":
            self._objects.pop(key, None)
            return _Answer(204)
        return self._read(key, headers.get("Range", ""))

    def _read(self, key: str, span: str) -> _Answer:
        if (parts := self._objects.get(key)) is None:
            return _error(404, "NoSuchKey")
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", span)):
            return _Answer(200, parts)
        *offsets, size = itertools.accumulate(map(len, parts), initial=0)
        start, stop = int(asked[1]), min(size, int(asked[2] or size) + 1)
        if start >= size:
            return _error(416, "InvalidRange")
        views = [
            memoryview(part)[max(0, start - offset) : max(0, stop - offset)]
            for offset, part in zip(offsets, parts, strict=True)
        ]
        return _Answer(206, views, {"Content-Range": f"bytes {start}-{stop - 1}/{size}"})

    def _about_upload(self, method: str, key: str, query: dict[str, str], body: bytes) -> _Answer:
        if "uploads" in query:
            self._uploads[new := str(next(self._ids))] = key, {}
            return _xml(UploadId=new)
        if (upload := query["uploadId"]) not in self._uploads:
            return _error(404, "NoSuchUpload")
        _, parts = self._uploads[upload]
        if method == "PUT":
            parts[int(query["partNumber"])] = body
            return _Answer(200)
        del self._uploads[upload]
        if method == "DELETE":
            return _Answer(204)
        self._objects[key] = [parts[number] for number in sorted(parts)]
        return _xml(ETag=_ETAG)

    def _about_bucket(self, method: str, query: dict[str, str], body: bytes) -> _Answer:
        if method == "POST":
            for element in ElementTree.fromstring(body).findall(".//{*}Key"):
                self._objects.pop(element.text or "", None)
            return _xml()
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        if "uploads" in query:
            uploads = [(key, id_) for id_, (key, _) in self._uploads.items() if key.startswith(prefix)]
            return _xml(*(_element("Upload", Key=key, UploadId=id_) for key, id_ in uploads))
        entries = {}
        for key in sorted(key for key in self._objects if key.startswith(prefix)):
            if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
                entries[key[: cut + 1]] = _element("CommonPrefixes", Prefix=key[: cut + 1])
            else:
                entries[key] = _element("Contents", Key=key, Size=sum(map(len, self._objects[key])))
        return _xml(*entries.values(), KeyCount=len(entries), IsTruncated="false")


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, latency: float) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.latency, self.bucket, self.lock = latency, _Bucket(), threading.Lock()


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def _serve(self) -> None:
        due = time.monotonic() + self.server.latency
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key, query = unquote(url.path)[1:].partition("/")[2], dict(parse_qsl(url.query, True))
        due += len(body) / CONNECTION_RATE
        time.sleep(max(0.0, due - time.monotonic()))
        with self.server.lock:
            answer = self.server.bucket.answer(self.command, key, query, self.headers, body)
        self.send_response(answer.status)
        length = sum(map(len, answer.body))
        for name, value in {"Content-Length": str(length), "ETag": _ETAG, **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self._send(answer.body, due)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = _serve

    def _send(self, body: Sequence[bytes | memoryview], due: float) -> None:
        for part in body:
            for start in range(0, len(part), _SEND_STEP):
                step = memoryview(part)[start : start + _SEND_STEP]
                due += len(step) / CONNECTION_RATE
                time.sleep(max(0.0, due - time.monotonic()))
                self.wfile.write(step)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *arguments: Any) -> None:
        """A line for each request would bury the results."""


if __name__ == "__main__":
    _server = _Server(float(sys.argv[1]))
    threading.Thread(target=_server.serve_forever, daemon=True).start()
    print(_server.server_port, flush=True)
    sys.stdin.read()  # It ends with the benchmark, even if that is killed.
