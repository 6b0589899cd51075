"""Without a lease, one writer may clear up a folder while another is saving to it."""

import errno
import os
import threading

import pytest

import engines
from engines.catalog import leftovers
from engines.storage.local import LocalLocation
from engines.storage.remote.s3 import S3Location
from engines.storage.resolve import resolve
from tests.engines.faults.disk import MANIFEST
from tests.engines.faults.states import blank, listed, make, version_of

RENAMED = [".beat-0", ".pending", "-rank00000.json", "manifest.json"]
DEAD = "000009-0123abcd"


def sweep(folder):
    leftovers.sweep_folder(resolve(folder), owned=False)


def before_rename(monkeypatch, name, action, skip=0):
    """Returns the temporaries that were about to become such a file."""
    replace, seen = os.replace, []

    def interrupted(source, target):
        if str(target).endswith(name):
            seen.append(os.path.basename(source))
            if len(seen) == skip + 1:
                action()
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    return seen


def holds_only(folder, version):
    return version_of(engines.load(folder)) == version and len(listed(folder)) == 3


@pytest.mark.parametrize(("name", "skip"), [*((name, 0) for name in RENAMED), (".pending", 1)])
def test_a_save_survives_the_sweep_of_a_dead_one_before_each_rename(tmp_path, monkeypatch, name, skip):
    def bury():
        for left in (".pending", "-rank00000.safetensors", ".manifest.json.0123abcd.tmp"):
            (tmp_path / f"{DEAD}{left}").touch()
        sweep(tmp_path)

    engines.save(make(1), tmp_path)
    seen = before_rename(monkeypatch, name, bury, skip)
    engines.save(make(2), tmp_path)
    assert len(seen) > skip and holds_only(tmp_path, 2)
    with engines.open_checkpoint(tmp_path) as checkpoint:
        assert all(temporary.startswith(checkpoint.summary.id) for temporary in seen)


@pytest.mark.parametrize("name", RENAMED)
def test_a_save_survives_a_sweep_that_found_the_folder_idle_before_it_began(tmp_path, monkeypatch, name):
    engines.save(make(1), tmp_path)
    (tmp_path / f"{DEAD}.pending").touch()
    looked, go_on, look = threading.Event(), threading.Event(), leftovers.unfinished_saves
    sweeper = threading.Thread(target=sweep, args=(tmp_path,), daemon=True)

    def slowly(folder):
        found = look(folder)
        if threading.current_thread() is sweeper:
            looked.set()
            go_on.wait(60)
        return found

    monkeypatch.setattr(leftovers, "unfinished_saves", slowly)
    sweeper.start()
    assert looked.wait(60)
    seen = before_rename(monkeypatch, name, lambda: (go_on.set(), sweeper.join()))
    engines.save(make(2), tmp_path)
    assert seen and holds_only(tmp_path, 2)


@pytest.mark.parametrize("beside_a_live_save", [False, True])
def test_a_writer_taken_for_dead_cannot_commit_once_the_sweep_has_read_the_manifest(
    disk, monkeypatch, beside_a_live_save
):
    engines.save(make(1), disk.root)
    with engines.FolderWriter(writer="pinned") as folders:
        gate = disk.hold("replace", MANIFEST)
        handle = folders.save(make(2), disk.root)
        disk.reached(gate)
        if beside_a_live_save:
            (disk.root / f"{DEAD}.beat-0").touch()
        read = leftovers.committed_id

        def then_the_writer_wakes(folder):
            found = read(folder)
            monkeypatch.setattr(leftovers, "committed_id", read)
            disk.mend()
            with pytest.raises(engines.SaveFailed, match="No such file"):
                handle.wait()
            return found

        monkeypatch.setattr(leftovers, "_beating", lambda pulse: DEAD in pulse._name)
        monkeypatch.setattr(leftovers, "committed_id", then_the_writer_wakes)
        sweep(disk.root)
        assert leftovers.committed_id is read
    (disk.root / f"{DEAD}.beat-0").unlink(missing_ok=True)
    assert holds_only(disk.root, 1)


def test_a_save_that_fails_at_its_manifest_leaves_that_of_another_alone(disk):
    engines.save(make(1), disk.root)
    with engines.FolderWriter(writer="pinned") as folders:
        gate = disk.hold("replace", MANIFEST, times=1)
        handle = folders.save(make(2), disk.root)
        disk.reached(gate)
        disk.fail("replace", MANIFEST, errno.EROFS, times=1)
        with pytest.raises(engines.SaveFailed, match="Read-only"):
            engines.save(make(3), disk.root)
        assert version_of(engines.load(disk.root)) == 1
        disk.mend()
        handle.wait()
    assert holds_only(disk.root, 2)


def test_a_removal_survives_a_sweep(tmp_path, monkeypatch):
    engines.save(make(1), tmp_path / "old")
    seen = before_rename(monkeypatch, ".pending", lambda: sweep(tmp_path / "old"))
    leftovers.remove_checkpoint(LocalLocation(str(tmp_path / "old")))
    assert len(seen) == 2 and os.listdir(tmp_path) == []


@pytest.mark.parametrize("protocol", ["", "local://"])
def test_what_version_0_1_left_is_cleared_and_foreign_temporaries_stay(tmp_path, protocol):
    engines.save(make(1), tmp_path)
    with engines.open_checkpoint(tmp_path) as checkpoint:
        old = checkpoint.summary.id
    foreign = ["0001.csv.0123abcd.tmp", "notes.0123abcd.tmp"]
    kept = sorted([*os.listdir(tmp_path), *foreign])
    dead = [f"{DEAD}.pending", f"{DEAD}-rank00000.json", f"{old}.pending.0123abcd.tmp"]
    for name in (*foreign, *dead, "manifest.json.0123abcd.tmp", "1000000-0123abcd.beat-0.0123abcd.tmp"):
        (tmp_path / name).touch()
    sweep(f"{protocol}{tmp_path}")
    assert sorted(os.listdir(tmp_path)) == kept


@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "another"])
@pytest.mark.parametrize("sweeps", ["whole", "cut short", "on a full disk"])
def test_a_writer_that_was_swept_just_before_its_manifest_harms_nothing(tmp_path, monkeypatch, step, sweeps):
    write = LocalLocation.write

    def swept_first(folder, name, data, **options):
        if name.endswith(".failed") and sweeps == "on a full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        if name == "manifest.json":
            with monkeypatch.context() as patch:
                if sweeps != "whole":  # It has read the manifest, and has yet to delete the files.
                    patch.setattr(leftovers, "discard", lambda *_: None)
                leftovers.sweep_folder(folder, owned=True)
            folder.make()
        write(folder, name, data, **options)

    with engines.Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(1, make(1))
        monkeypatch.setattr(LocalLocation, "write", swept_first)
        with pytest.raises(engines.SaveFailed, match="cleared by someone else"):
            ckpt.save(step, make(2))
    assert holds_only(tmp_path / "step-00000001", 1) and len(listed(tmp_path)) == 1


@pytest.mark.parametrize(("step", "successor"), [(1, False), (2, False), (2, True)])
def test_a_writer_that_is_swept_after_its_last_check_harms_no_object_store(s3, monkeypatch, step, successor):
    write = S3Location.write

    def swept_first(folder, name, data, **options):
        if name == "manifest.json":
            monkeypatch.undo()
            options.pop("provided")()
            leftovers.sweep_folder(folder, owned=True)
            if successor:
                engines.save(make(3), folder.path(), storage_options=s3.options)
        write(folder, name, data, **options)

    with engines.Checkpointer(s3.url, storage_options=s3.options, keep_last=1) as ckpt:
        ckpt.save(1, make(1))
        monkeypatch.setattr(S3Location, "write", swept_first)
        with pytest.raises(engines.SaveFailed, match="cleared by someone else"):
            ckpt.save(step, make(2))
        assert (ckpt.resume(state := blank()), version_of(state)) == ((2, 3) if successor else (1, 1))
    assert sum("history" not in key for key in s3.keys()) == 3 * (1 + successor)  # noqa: SIM118
