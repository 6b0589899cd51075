"""What every remote location promises, on S3, on a store of whole objects, and on one with real folders."""

import os
import pickle
import random
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from engines.errors import ConfigError
from engines.storage import retry
from engines.storage.remote import any_fsspec
from engines.storage.remote.credentials import public_url
from engines.storage.remote.urls import open_url


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * len(retry.PAUSES))


@pytest.fixture(params=["s3", "memory", "local"])
def folder(request, tmp_path):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        location = open_url(s3.url + "/a b+c%20", s3.options)
    else:
        location = open_url(f"{request.param}://{tmp_path}/run/")
    location.make()
    yield location
    if request.param == "memory" and fsspec.filesystem("memory").exists(str(tmp_path)):
        fsspec.filesystem("memory").rm(str(tmp_path), recursive=True)


def read_all(folder, name):
    reader = folder.open(name)
    buffer = bytearray(reader.size + 3)
    return bytes(buffer[: reader.read_into(0, memoryview(buffer))])


def test_small_files(folder):
    assert folder.names() == folder.child("absent").names() == []
    folder.write("a", b"old")
    folder.write("a", b"hello", durable=True)
    folder.write("empty", b"")
    inner = folder.child("inner")
    inner.make()
    inner.write("b", b"x")
    assert sorted(folder.names()) == ["a", "empty", "inner"]
    assert [folder.read("a", limit) for limit in (0, 2, 5, 99)] == [b"", b"he", b"hello", b"hello"]
    assert folder.read("empty", 9) == read_all(folder, "empty") == b""
    assert folder.exists("a") and not folder.exists("b")
    for use in (lambda: folder.read("b", 1), lambda: folder.open("b")):
        with pytest.raises(FileNotFoundError) as caught:
            use()
        assert caught.value.filename == folder.path("b") == folder.path() + "/b"
    inner.remove_if_empty()
    assert inner.names() == ["b"]
    inner.delete("b")
    inner.remove_if_empty()
    folder.delete("a", "never there")
    folder.delete("nor this")
    folder.delete()
    # SeaweedFS lists an emptied prefix for a while.
    assert set(folder.names()) - {"inner"} == {"empty"} and inner.names() == []


def test_an_exclusive_write_leaves_the_first(folder):
    folder.write("lease", b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        folder.write("lease", b"second", exclusive=True)
    assert folder.read("lease", 99) == b"first"


@pytest.mark.parametrize(("blocks", "extra"), [(0, 0), (0, 4097), (1, 0), (2, 3)])
def test_large_files_take_blocks_in_any_order(folder, blocks, extra, monkeypatch):
    monkeypatch.setattr(any_fsspec, "_HELD", 1000)
    writer = folder.create("data", 0)
    step = writer.alignment
    data = random.Random(0).randbytes(blocks * step + extra)
    reused = memoryview(bytearray(step))
    for offset in reversed(range(0, len(data), step)):
        block = data[offset : offset + step]
        reused[: len(block)] = block
        writer.write(offset, reused[: len(block)])
        reused[:] = bytes(step)
    writer.finish(len(data))
    folder.link(folder, "data", "twin")
    folder.delete("data")
    assert read_all(folder, "twin") == data
    reader = folder.open("twin")

    def piece(offset):
        buffer = bytearray(1000)
        return buffer[: reader.read_into(offset, memoryview(buffer))]

    offsets = [1, len(data) // 2, max(len(data) - 10, 0), len(data), len(data) + 1]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(piece, offsets)) == [data[at : at + 1000] for at in offsets]


def test_a_file_with_a_gap_or_a_discarded_one_never_appears(folder):
    for end in ("finish", "discard"):
        writer = folder.create("data", 0)
        writer.write(writer.alignment, memoryview(b"tail"))
        if end == "finish":
            with pytest.raises(OSError, match="do not make up"):
                writer.finish(writer.alignment + 4)
        writer.discard()
        assert folder.names() == []


def test_a_location_works_after_pickling_and_after_a_fork(s3):
    folder = open_url(s3.url, s3.options)
    pickle.loads(pickle.dumps(folder.child("a"))).write("x", b"pickled")
    if (pid := os.fork()) == 0:
        try:
            folder.write("b", folder.child("a").read("x", 99))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert folder.read("b", 99) == b"pickled"


def test_memory_cannot_be_handed_to_another_process():
    with pytest.raises(ConfigError, match="this process only"):
        pickle.dumps(open_url("memory://run"))


def test_an_exit_handler_can_reach_a_host_by_name_without_torch(s3):
    options = s3.options | {"endpoint_url": s3.options["endpoint_url"].replace("127.0.0.1", "localhost")}
    script = f"""
import atexit, sys
from engines.storage.remote.urls import open_url
atexit.register(lambda: folder.write("late", str("torch" in sys.modules).encode()))
folder = open_url({s3.url!r}, {options!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert open_url(s3.url, s3.options).read("late", 9) == b"False"


def test_a_missing_driver_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ConfigError, match=r"pip install 'zero-ckpt\[s3\]'"):
        open_url("s3://bucket/run")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("memroy://a/b", "Did you mean memory://"),
        ("simplecache::memory://a", "Leave out simplecache::"),
        ("s3://", "s3://BUCKET/PREFIX"),
        ("s3://bucket/run?region=x", "Settings go in storage_options"),
    ],
)
def test_urls_that_cannot_work_are_refused(url, message):
    with pytest.raises(ConfigError, match=message):
        open_url(url)


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("s3://KEY:se/cr+et@bucket/run", "s3://bucket/run"),
        ("sftp://me:p@ss@host:22/run", "sftp://host:22/run"),
        ("https://token@host/run?sig=a/b&x=1", "https://host/run"),
        ("zip://inner::s3://KEY:secret@bucket/a.zip", "zip://inner::s3://bucket/a.zip"),
        ("s3://bucket/me@work/run", "s3://bucket/me@work/run"),
        ("hdfs://host:8020/me@work", "hdfs://host:8020/me@work"),
        ("abfs://container@account.example/run", "abfs://container@account.example/run"),
        ("folder/a:b@c?d=e", "folder/a:b@c?d=e"),
    ],
)
def test_urls_are_shown_without_credentials(url, public):
    assert public_url(url) == public


def register(driver):
    protocol = f"test{uuid.uuid4().hex[:8]}"
    fsspec.register_implementation(protocol, driver)
    return protocol


def test_another_drivers_errors_are_retried_scrubbed_and_never_an_empty_folder():
    failures = []

    class Flaky(MemoryFileSystem):
        def ls(self, path, **options):
            if failures:
                raise failures.pop()
            return ["/run/file"]

        info = ls

    folder = open_url(f"{register(Flaky)}://me:hunter2@host/run", {"token": "a-long-token"})
    failures[:] = [RuntimeError("hiccup")] * 2
    assert folder.names() == ["file"]
    for use in (folder.names, lambda: folder.exists("file")):
        failures[:] = [PermissionError("hunter2 and a-long-token were refused")]
        with pytest.raises(PermissionError, match=r"\*\*\* and \*\*\* were refused") as caught:
            use()
        assert caught.value.__context__ is None and "hunter2" not in str(caught.value)


def test_another_drivers_missing_bucket_is_no_empty_folder():
    class Buckets(MemoryFileSystem):
        protocol = ("gs",)

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.rpartition("://")[2].strip("/")

    folder = open_url(f"{register(Buckets)}://mistyped/run")
    for use in (folder.names, folder.make, lambda: folder.exists("a")):
        with pytest.raises(OSError, match="bucket mistyped does not exist"):
            use()


def test_a_small_file_in_a_real_folder_is_never_seen_half_written(tmp_path, monkeypatch):
    folder = open_url(f"local://{tmp_path}")
    folder.write("manifest", b"old")

    def killed(self, path, data):
        with open(path, "wb") as file:
            file.write(data[:1])
        raise KeyboardInterrupt

    monkeypatch.setattr(LocalFileSystem, "pipe_file", killed)
    with pytest.raises(KeyboardInterrupt):
        folder.write("manifest", b"new")
    assert folder.names() == ["manifest"] and folder.read("manifest", 9) == b"old"
    folder.drop_unfinished("manifest")
    assert os.listdir(tmp_path) == ["manifest"]
