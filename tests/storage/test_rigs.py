"""The rigs do show the faults that the other tests rely on."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from engines.storage.remote.urls import open_url

pytestmark = pytest.mark.storage


def test_a_mount_caches_a_miss_whatever_is_listed(mount):
    one, other = mount(misses=60), mount()
    assert not (one.path / "a").exists()
    (other.path / "a").write_text("here")
    assert os.listdir(one.path) == ["a"] and not (one.path / "a").exists()


def test_a_mount_stalls_and_goes_stale(mount):
    client = mount()
    with ThreadPoolExecutor(1) as thread:
        with client.disturbed("stall-writes"):
            write = thread.submit((client.path / "a").write_text, "late")
            assert wait([write], 0.2).not_done and os.statvfs(client.path).f_blocks
        assert write.result() == 4
    with client.disturbed("stale"), pytest.raises(OSError) as caught:
        os.listdir(client.path)
    assert caught.value.errno == errno.ESTALE


def test_the_front_limits_the_writes_to_one_key_and_tells_who_sent_them(s3):
    folder = open_url(s3.url, s3.options_for("rank-7"))
    s3.weather.burst, started = 1, time.monotonic()
    with s3.recording() as seen:
        for name in "aba":
            folder.write(name, b"")
    assert time.monotonic() - started >= 1
    assert [request.key for request in seen if request.status == 200] == ["run/a", "run/b", "run/a"]
    assert {(request.method, request.client) for request in seen} == {("PUT", "rank-7")}
