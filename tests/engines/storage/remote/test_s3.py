import contextlib
import errno
import http.server
import logging
import random
import socket
import threading
import time
import traceback
from urllib.parse import quote

import pytest

from engines.errors import ConfigError
from engines.storage import retry
from engines.storage.remote import s3 as remote_s3
from engines.storage.remote.parts import MAX_PARTS, part_size_for
from engines.storage.remote.urls import open_url
from tests.s3 import KEY, OTHER_PORT, SECRET

PART = 8 << 20
DATA = random.Random(0).randbytes(PART + 1000)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * len(retry.PAUSES))


@pytest.fixture
def folder(s3):
    return open_url(s3.url, s3.options)


def upload(folder, data=DATA, name="data"):
    writer = folder.create(name, len(data))
    writer.write(0, memoryview(data))
    writer.finish(len(data))


@pytest.mark.parametrize("size", [0, 1, 64 * 10**9, 80 * 2**30, 2**40, 5 * 2**40, 30 * 2**40])
def test_parts_keep_within_the_limits_of_s3(size):
    part = part_size_for(size)
    assert 5 << 20 <= part <= 5 << 30 and part & (part - 1) == 0
    assert part * MAX_PARTS >= size * 1.25
    assert part == PART or part * MAX_PARTS < size * 2.5


def test_a_file_that_outgrows_its_parts_fails(folder):
    with pytest.raises(OSError, match="more than 10000 parts"):
        folder.create("data", 1).write(MAX_PARTS * PART, memoryview(b"x"))


def test_one_thread_sends_parts_in_parallel_and_no_more_than_the_bound(s3):
    folder = open_url(s3.url, s3.options | {"max_concurrency": 2})
    arrived, release = threading.Semaphore(0), threading.Event()
    s3.server.watch = lambda request: "partNumber" in request and (arrived.release(), release.wait(30))
    data = DATA[:PART] * 2 + b"tail"
    writer = folder.create("data", len(data))
    thread = threading.Thread(target=writer.write, args=(0, memoryview(data)))
    thread.start()
    assert arrived.acquire(timeout=30) and arrived.acquire(timeout=30)
    assert not arrived.acquire(timeout=0.1) and thread.is_alive()
    release.set()
    thread.join()
    assert s3.keys() == []
    writer.finish(len(data))
    assert folder.read("data", len(data)) == data


def test_passing_faults_are_retried(s3, folder):
    faults = [
        s3.fail("PUT .*partNumber=1", 503, "SlowDown", times=2),
        s3.fail("GET .*/data$", cut=True, times=2),
    ]
    upload(folder)
    buffer = bytearray(len(DATA) - 5)
    assert folder.open("data").read_into(5, memoryview(buffer)) == len(buffer) and buffer == DATA[5:]
    assert [fault.hits for fault in faults] == [2, 2]


@pytest.mark.parametrize("request_", ["PUT .*partNumber=2", "POST .*uploadId"])
def test_a_failed_upload_is_aborted_after_bounded_retries(s3, folder, request_):
    fault = s3.fail(request_)
    with pytest.raises(OSError, match="InternalError") as caught:
        upload(folder)
    assert caught.value.filename == f"{s3.url}/data" and fault.hits == len(retry.PAUSES) + 1
    assert s3.keys() == s3.uploads() == []


def impatient(s3, port, seconds):
    config = s3.options["config_kwargs"] | {"read_timeout": seconds}
    options = s3.options | {"endpoint_url": f"http://127.0.0.1:{port}", "config_kwargs": config}
    return open_url(s3.url, options)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("size", [0, 10, 2 * PART])
def test_a_server_that_takes_no_data_fails_the_write(s3, size, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,))
    with socket.create_server(("127.0.0.1", 0)) as deaf, pytest.raises(OSError, match=r"no data|imeout"):
        impatient(s3, deaf.getsockname()[1], 0.1).write("a", bytes(size))


def test_a_slow_upload_may_outlast_the_read_timeout(s3):
    size, received = 5 * PART, []

    class Slow(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            with contextlib.suppress(OSError):
                received.append(sum(time.sleep(0.025) or len(self.rfile.read(1 << 20)) for _ in range(40)))
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
            self.close_connection = True

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server:
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            impatient(s3, server.server_port, 0.8).write("a", bytes(size))
        finally:
            server.shutdown()
    assert size in received


def test_a_lost_answer_is_not_taken_for_a_failure(s3, folder):
    s3.fail("PUT .*/lease", after=True, times=1)
    folder.write("lease", b"mine", exclusive=True)
    s3.fail("POST .*uploadId", after=True, times=1)
    s3.fail("POST .*uploadId", 404, "NoSuchUpload")
    upload(folder)
    assert folder.read("lease", 9) == b"mine" and folder.read("data", len(DATA)) == DATA


def test_of_two_exclusive_writes_at_once_one_wins(s3, folder):
    both, won = threading.Barrier(2), []
    s3.server.watch = lambda request: request.startswith("PUT") and both.wait(30)

    def claim():
        try:
            folder.write("lease", b"the same bytes", exclusive=True)
            won.append(True)
        except FileExistsError:
            won.append(False)

    threads = [threading.Thread(target=claim) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sorted(won) == [False, True]


def test_stores_without_conditions_or_batches_still_work(s3, folder):
    s3.fail("PUT .*/lease", 501, "NotImplemented", times=1)
    s3.fail(r"POST .*\?delete", 501, "NotImplemented")
    folder.write("lease", b"", exclusive=True)
    folder.write("other", b"")
    assert folder.names() == ["lease", "other"]
    folder.delete("lease", "other")
    assert s3.keys() == []


def test_listings_and_deletions_are_paged_and_never_cached(s3, folder, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    monkeypatch.setattr(remote_s3, "_DELETE_BATCH", 3)
    assert folder.names() == []
    files = [f"file-{i}" for i in range(7)]
    for key in [*files, "inner/a", "", "../runner/x"]:
        s3.client.put_object(Bucket=s3.name, Key=f"run/{key}".replace("run/../", ""), Body=b"")
    assert folder.names() == [*files, "inner"]
    assert sum("continuation-token" in request for request in s3.requests) >= 2 or OTHER_PORT
    folder.delete(*files)
    assert folder.names() == ["inner"]


@pytest.mark.parametrize("part", [5 << 20, 256 << 20])
def test_a_link_is_copied_on_the_server(s3, folder, monkeypatch, part):
    monkeypatch.setattr(remote_s3, "_COPY_PART", part)
    upload(folder)
    s3.requests.clear()
    folder.child("next").link(folder, "data", "twin")
    assert not any(request.startswith(f"GET /{s3.name}/run") for request in s3.requests)
    assert sum("partNumber" in request for request in s3.requests) == (2 if part < len(DATA) else 0)
    assert folder.child("next").read("twin", len(DATA)) == DATA


def test_only_the_named_unfinished_uploads_are_dropped(s3, folder, caplog):
    for key in ("run/dead-1", "run/dead-2", "run/live-1", "run/dead/inner"):
        s3.client.create_multipart_upload(Bucket=s3.name, Key=key)
    folder.drop_unfinished("dead")
    assert sorted(s3.uploads()) == ["run/dead/inner", "run/live-1"]
    s3.fail(r"GET .*\?uploads", 403, "AccessDenied")
    restricted = open_url(s3.url, s3.options | {"key": "dummy-restricted-key"})
    restricted.drop_unfinished("live")
    restricted.drop_unfinished("live")
    assert caplog.text.count("lifecycle rule") == 1


def uses(folder):
    return [
        folder.names,
        folder.make,
        lambda: folder.exists("a"),
        lambda: folder.read("a", 1),
        lambda: folder.open("a"),
        lambda: folder.write("a", b"", exclusive=True),
        lambda: folder.delete("a"),
    ]


def test_a_missing_bucket_is_no_empty_folder(s3):
    for use in uses(open_url("s3://mis-typed/run", s3.options)):
        with pytest.raises(OSError, match="bucket mis-typed does not exist") as caught:
            use()
        assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("status", "code", "number"), [(403, "AccessDenied", errno.EACCES), (400, "ExpiredToken", errno.EINVAL)]
)
def test_refused_access_is_no_empty_folder_and_is_not_retried(s3, folder, status, code, number):
    fault = s3.fail("", status, code)
    for use in uses(folder):
        fault.hits = 0
        with pytest.raises(OSError) as caught:
            use()
        # After a HEAD, botocore asks once whether the bucket is in another region.
        assert caught.value.errno == number and fault.hits <= 2


@pytest.mark.parametrize("in_url", [None, str, lambda secret: quote(secret, safe="")])
def test_credentials_reach_no_path_error_or_log(s3, caplog, in_url):
    caplog.set_level(logging.DEBUG, logger="engines")
    url, options = s3.url, s3.options
    if in_url:
        url = url.replace("://", f"://{KEY}:{in_url(SECRET)}@")
        options = {name: value for name, value in options.items() if name not in ("key", "secret")}
    folder = open_url(url, options)
    folder.write("a", b"")
    assert s3.keys() == ["run/a"] and folder.path("a") == f"{s3.url}/a"
    writer = folder.create("data", 0)
    writer.write(PART, memoryview(b"x"))
    s3.fail("", 403, "SignatureDoesNotMatch", message=f"{KEY} signed with {SECRET}")
    writer.discard()
    with pytest.raises(PermissionError) as refused:
        folder.names()
    with pytest.raises(ConfigError, match="secert") as unknown:
        open_url(url, options | {"secert": SECRET})
    shown = "".join(
        [
            repr(folder),
            repr(folder.server),
            caplog.text,
            *traceback.format_exception(refused.value),
            *traceback.format_exception(unknown.value),
        ]
    )
    assert "could not be aborted" in shown and KEY not in shown and "for-tests" not in shown


def test_additional_options_reach_every_kind_of_write(s3):
    extra = {"ServerSideEncryption": "AES256", "Metadata": {"team": "a"}}
    folder = open_url(s3.url, s3.options | {"s3_additional_kwargs": extra})
    upload(folder)
    upload(folder, b"small", "small")
    folder.write("lease", b"", exclusive=True)
    for key in ("data", "small", "lease"):
        head = s3.client.head_object(Bucket=s3.name, Key=f"run/{key}")
        assert (head["ServerSideEncryption"], head["Metadata"]["team"]) == ("AES256", "a")


@pytest.mark.parametrize(
    "config", [{"s3": {"payload_signing_enabled": True}}, {"request_checksum_calculation": "when_required"}]
)
def test_botocores_other_ways_to_guard_a_part_work(s3, config):
    folder = open_url(s3.url, s3.options | {"config_kwargs": config})
    upload(folder)
    assert folder.read("data", len(DATA)) == DATA


def test_a_test_that_names_no_endpoint_stays_on_loopback(s3_stays_on_loopback):
    client = open_url("s3://bucket/run").server.client._fs.s3  # Making it sends nothing.
    assert client.meta.endpoint_url == s3_stays_on_loopback
