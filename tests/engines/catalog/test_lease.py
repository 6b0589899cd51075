"""An owner on another machine is asked whether it lives, and clocks have no say."""

import errno
import os
import time
from unittest.mock import Mock

import pytest

from engines import DirectoryInUse
from engines.catalog import lease, leftovers, liveness
from engines.catalog.lease import Lease, check_lease, has_live_owner
from engines.catalog.liveness import Heartbeat, Identity
from engines.storage.local import LocalLocation
from tests.engines.faults.disk import until

FAR = Identity("far", "far/1/2", 7, "9")
HOURS = pytest.mark.parametrize("hours", [-26, 26])


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_ANSWER_SECONDS", 0.02)
    monkeypatch.setattr(Lease, "_taken", {})
    return LocalLocation(str(tmp_path))


def take_from_afar(directory, hours=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Identity, "own", lambda: FAR)
        patch.setattr(time, "time", lambda clock=time.time: clock() + 3600 * hours)
        owner = Lease(directory, "first", 1)
    Lease._taken.clear()
    return owner


@HOURS
def test_an_owner_answers_a_knock_and_never_rewrites_its_lease(directory, hours):
    owner = take_from_afar(directory, hours)
    written = os.stat(directory.path(".zero-ckpt-lease-0")).st_ino
    try:
        with pytest.raises(DirectoryInUse, match="process 7 on far"):
            Lease(directory, "second", 1)
    finally:
        owner._ticker.stop()
    assert directory.names() == [".zero-ckpt-lease-0"]
    assert os.stat(directory.path(".zero-ckpt-lease-0")).st_ino == written


@HOURS
def test_an_owner_that_does_not_answer_is_replaced_and_finds_out(directory, monkeypatch, hours):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0.2)
    owner = take_from_afar(directory, hours)
    owner._ticker.stop()
    assert not has_live_owner(directory)
    second = Lease(directory, "second", 1)
    assert directory.names() == [".zero-ckpt-lease-1"]
    with pytest.raises(DirectoryInUse):
        check_lease(directory, "first")
    second.release()
    monkeypatch.setattr(lease, "_CHECK_SECONDS", -1e6)
    assert owner.held
    owner.catch_up()
    assert not owner.held


def test_a_disk_with_no_room_for_a_file_still_tells_a_live_owner_from_a_dead_one(directory, monkeypatch):
    owner = take_from_afar(directory)
    monkeypatch.setattr(LocalLocation, "write", Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 1)
    assert has_live_owner(directory)
    owner._ticker.stop()
    assert not has_live_owner(directory)


def test_an_owner_notices_in_the_background_that_its_lease_has_gone(directory, monkeypatch):
    monkeypatch.setattr(lease, "_CHECK_SECONDS", 0.05)
    owner = Lease(directory, "first", 1)
    directory.delete(".zero-ckpt-lease-0")
    until(lambda: not owner.held)
    owner.release()


@HOURS
def test_a_live_save_with_another_clock_is_not_swept(directory, hours):
    directory.write("000001-0123abcd.beat-0", Heartbeat(FAR, "", time.time() + 3600 * hours, 0).encode())
    leftovers.sweep_folder(directory, owned=False)
    assert directory.names() == ["000001-0123abcd.beat-0"]
