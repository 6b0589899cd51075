"""Single operations, and whole saves, on mounts that cache, go stale or lack a call."""

import errno
import os
import threading

import pytest

import engines
from engines.storage.resolve import resolve
from tests.engines.faults.states import blank, contents, make, version_of

pytestmark = pytest.mark.storage


def test_no_operation_believes_a_cached_miss(mount):
    ours, theirs = resolve(mount(names=60, attributes=60, misses=60).path), resolve(mount().path)
    uses = {
        "size": lambda folder: folder.size("a") == 5,
        "read": lambda folder: folder.read("a", 9) == b"hello",
        "names": lambda folder: folder.names() == ["a"],
        "open": lambda folder: folder.open("a").close() is None,
        "write": lambda folder: folder.write("b", b"") is None,
        "delete": lambda folder: folder.delete("a") is None and folder.names() == [],
    }
    for name, use in uses.items():
        for missed in ("folder", "file"):
            here, there = (root.child(f"{name}-{missed}").child("inner") for root in (ours, theirs))
            if missed == "file":
                there.make()
            assert not here.exists("a")
            there.make()
            there.write("a", b"hello")
            assert use(here), (name, missed)


def test_a_replaced_file_is_read_whole_whatever_size_is_cached(mount):
    ours, theirs = resolve(mount(names=60, attributes=60).path), resolve(mount().path)
    theirs.write("manifest", b"short")
    assert ours.size("manifest") == 5
    theirs.write("manifest", b"a good deal longer")
    assert ours.size("manifest") == 5 and ours.read("manifest", 99) == b"a good deal longer"


def test_a_save_and_a_load_outlast_stale_handles(mount, tmp_path):
    client = mount()
    with engines.Checkpointer(client.path / "run", writer="pinned", timeout=60) as ckpt:
        ckpt.save(1, make(1)).wait()
        state = blank()
        for work in (lambda: ckpt.save(2, make(2)).wait(), lambda: ckpt.resume(state)):
            with client.disturbed("stale"):
                threading.Timer(3, client.mend).start()
                work()
    assert version_of(state) == 2 and contents(tmp_path / "server/run") == {1: 1, 2: 2}


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM])
def test_a_mount_without_rename_points_to_the_url(mount, code):
    directory = mount(rename_error=code, link_error=errno.EPERM).path / "run"
    with (
        pytest.raises(engines.SaveFailed, match=r"cannot rename files.*s3://BUCKET/PREFIX"),
        engines.Checkpointer(directory) as ckpt,
    ):
        ckpt.save(1, make(1))
    assert not any(name.startswith("step-") for name in os.listdir(directory))


def test_a_mount_without_hard_links_serves(mount):
    directory = mount(link_error=errno.EPERM).path / "run"
    with engines.Checkpointer(directory, incremental=True, keep_last=1) as ckpt:
        for step in (1, 2):
            ckpt.save(step, make(step))
    assert contents(directory) == {2: 2}
