"""Stores that speak S3 with rules of their own, as models in front of moto."""

import itertools

import pytest

from engines.storage import retry
from engines.storage.remote import s3 as remote_s3
from engines.storage.remote.urls import open_url
from tests.engines.storage.remote.test_s3 import DATA, PART, upload
from tests.rigs import dialects

_jobs = itertools.count(1)


def new_job(s3, **options):
    """With a client of its own, which knows nothing of the store yet."""
    return open_url(s3.url, s3.options | {"default_block_size": next(_jobs)} | options)


@pytest.mark.parametrize("dialect", [dialects.express, dialects.minio])
def test_a_killed_jobs_uploads_are_found_and_no_others(s3, dialect):
    s3.server.dialect = dialect
    killed = new_job(s3)
    writers = {name: killed.create(name, len(DATA)) for name in ("dead-1", "live-1")}
    for writer in writers.values():
        writer.write(PART, memoryview(DATA[PART:]))
        writer._sending[0].result()
    assert killed.names() == []
    new_job(s3).drop_unfinished("dead")
    writers["live-1"].write(0, memoryview(DATA[:PART]))
    writers["live-1"].finish(len(DATA))
    s3.mend()
    assert (s3.uploads(), s3.keys()) == ([], ["run/live-1"])


def test_an_upload_that_was_begun_twice_leaves_nothing(s3, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * 4)
    s3.fail(r"POST .*\?uploads", after=True, times=1)
    upload(new_job(s3))
    assert (s3.uploads(), s3.keys()) == ([], ["run/data"])


def test_r2_gets_equal_parts_and_is_given_time_between_writes_to_a_key(s3, monkeypatch):
    monkeypatch.setattr(remote_s3, "_COPY_PART", 5 << 20)
    s3.server.dialect, s3.weather.burst = dialects.R2(), 1
    folder, data = new_job(s3), DATA * 2
    folder.write("twin", b"first")
    folder.write("twin", b"second")
    upload(folder, data)
    folder.link(folder, "data", "twin")
    assert folder.read("twin", len(data)) == data


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_every_write_carries_the_checksum_algorithm(s3, algorithm):
    s3.server.dialect = dialects.Checksums()
    folder = new_job(s3, s3_additional_kwargs={"ChecksumAlgorithm": algorithm})
    upload(folder)
    folder.write("small", b"x", exclusive=True)
    folder.write("empty", b"")
    assert folder.read("data", len(DATA)) == DATA
    folder.delete("data", "small", "empty")
    assert s3.keys() == []
