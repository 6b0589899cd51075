"""An S3 server on loopback, behind a front that counts requests and adds faults on demand.

The `s3` fixture is a new bucket: pass `s3.url` as the directory and `s3.options` as `storage_options`.
The server is moto. To test another one that runs on this machine and accepts `KEY` and `SECRET`, set
ZERO_CKPT_TEST_S3_PORT: requests are then passed on to it, and faults still work.
"""

import contextlib
import functools
import http.client
import io
import os
import re
import socket
import threading
import time
import uuid
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from tests.rigs.weather import Weather

KEY, SECRET = "dummy-access-key", "dummy/secret+for-tests"
_CLOUD_SETTINGS = ("AWS_", "AZURE_", "FSSPEC_", "GCE_", "GOOGLE_")
OTHER_PORT = os.environ.get("ZERO_CKPT_TEST_S3_PORT")


@dataclass
class Fault:
    pattern: str
    status: int
    code: str
    times: float
    message: str
    after: bool
    cut: bool
    hits: int = 0


class Seen(NamedTuple):
    """One request, as the front answered it."""

    time: float
    method: str
    """As in HTTP, but that a GET of the bucket is a LIST."""
    key: str
    status: int
    client: str
    """The access key. With another for each rank, as `Bucket.options_for` gives, they can be told apart."""


def error(status, code, message):
    from werkzeug.wrappers import Response

    text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Response(text, status, content_type="application/xml")


def passing_on(port):
    """A WSGI application that hands requests to another server on loopback."""

    def application(environ, start_response):
        from werkzeug.datastructures import EnvironHeaders

        headers = {name: value for name, value in EnvironHeaders(environ) if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(
                environ["REQUEST_METHOD"], environ["RAW_URI"], environ["wsgi.input"].read(), headers
            )
            answer = connection.getresponse()
            own = ("transfer-encoding", "date", "server", "connection", "keep-alive")
            kept = [item for item in answer.getheaders() if item[0].lower() not in own]
            start_response(f"{answer.status} {answer.reason}", kept)
            return [answer.read()]

    return application


def _moto():
    from moto.moto_server.werkzeug_app import create_backend_app

    return create_backend_app("s3")


class Server:
    def __init__(self, application=None):
        """The front of another WSGI `application`, if one is given."""
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *args):
                pass

        self.requests, self.seen, self.faults, self.weather = [], [], [], Weather()
        self.watch = lambda request: None
        self.dialect = None
        """One of `tests.rigs.dialects`."""
        self._app = application or (passing_on(int(OTHER_PORT)) if OTHER_PORT else _moto())
        # moto is not safe for threads, and S3 is atomic for each request.
        self._lock = contextlib.nullcontext() if OTHER_PORT or application else threading.Lock()
        self._http = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=Quiet)
        self.endpoint = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    @functools.cached_property
    def client(self):
        import boto3

        return boto3.client(
            "s3", "us-east-1", endpoint_url=self.endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def _serve(self, environ, start_response):
        from werkzeug.wrappers import Request

        environ["wsgi.input"] = io.BytesIO(Request(environ, populate_request=False).get_data())
        method, key = environ["REQUEST_METHOD"], environ["PATH_INFO"][1:].partition("/")[2]
        request = f"{method} {environ['PATH_INFO']}?{environ['QUERY_STRING']}".rstrip("?")
        client = re.search(r"Credential=([^/]*)|$", environ.get("HTTP_AUTHORIZATION", ""))[1]
        arrived = time.monotonic()
        self.watch(request)
        self.weather.delay()
        with self._lock:
            self.requests.append(request)
            response = self._answer(request, environ)
            kind = "LIST" if method == "GET" and not key else method
            self.seen.append(Seen(arrived, kind, key, response.status_code, client))
        if self.weather.loses_answer():
            with contextlib.suppress(OSError):
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response(environ, start_response)

    def _answer(self, request, environ):
        from werkzeug.wrappers import Request, Response

        if status := self.weather.refusal(request):
            return error(status, "SlowDown", "Please reduce your request rate.")
        fault = next((f for f in self.faults if f.hits < f.times and re.search(f.pattern, request)), None)
        if fault is None or fault.after or fault.cut:
            pass_on = functools.partial(Response.from_app, self._app, environ, buffered=True)
            response = (
                self.dialect(Request(environ, populate_request=False), pass_on) if self.dialect else pass_on()
            )
        if fault is not None:
            fault.hits += 1
            if not fault.cut:
                return error(fault.status, fault.code, fault.message)
            response.response = [response.get_data()[: response.content_length // 2]]
        return response


class Bucket:
    def __init__(self, server):
        self.server, self.client, self.requests = server, server.client, server.requests
        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}/run"
        self.options = {
            "endpoint_url": server.endpoint,
            "key": KEY,
            "secret": SECRET,
            # Without botocore's pauses between attempts, the tests of faults take far less time.
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        self.client.create_bucket(Bucket=self.name)

    @property
    def weather(self):
        """Set its fields, or call `outage` or `silence`. `mend` clears it."""
        return self.server.weather

    def options_for(self, client):
        return self.options | {"key": client}

    @contextlib.contextmanager
    def recording(self):
        """Gives a list that holds, after the block, a `Seen` for each request of the block."""
        start, seen = len(self.server.seen), []
        yield seen
        seen += self.server.seen[start:]

    def fail(self, pattern, status=500, code="InternalError", *, times=float("inf"), **how):
        """Fail the requests whose `METHOD /bucket/key?query` matches.

        With `after=True` the request takes effect first. With `cut=True` its answer breaks off halfway.
        """
        how = {"message": "Injected", "after": False, "cut": False} | how
        self.server.faults.append(Fault(pattern, status, code, times, **how))
        return self.server.faults[-1]

    def mend(self):
        self.server.faults.clear()
        self.weather.silence(0)
        self.server.weather, self.server.dialect = Weather(), None
        self.server.watch = lambda request: None

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def uploads(self):
        """The keys of unfinished multipart uploads."""
        return [
            entry["Key"] for entry in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())
        ]


@contextlib.contextmanager
def on_loopback():
    """In the block and in its child processes, a client that was given no endpoint is refused at once.

    Nor does it find the machine's own credentials, a metadata service or a proxy. That goes for Google's and
    Azure's clients too.
    """
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours for the session, and never listening.
        for name in [name for name in os.environ if name.startswith(_CLOUD_SETTINGS)]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        for name in ("NO_GCE_CHECK", "GCSFS_NO_TELEMETRY", "AZURE_STORAGE_ANON"):
            patch.setenv(name, "true")
        direct = filter(
            None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1,localhost"]
        )
        patch.setenv("no_proxy", ",".join(direct))
        yield endpoint


@pytest.fixture(scope="session", autouse=True)
def s3_stays_on_loopback():
    with on_loopback() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def s3_server(s3_stays_on_loopback):
    server = Server()
    yield server
    server.close()


@pytest.fixture
def s3(s3_server):
    bucket = Bucket(s3_server)
    s3_server.requests.clear()
    s3_server.seen.clear()
    yield bucket
    bucket.mend()
    keys = [{"Key": key} for key in bucket.keys()]  # noqa: SIM118
    for start in range(0, len(keys), 1000):
        bucket.client.delete_objects(Bucket=bucket.name, Delete={"Objects": keys[start : start + 1000]})
    if OTHER_PORT:
        bucket.client.delete_bucket(Bucket=bucket.name)
