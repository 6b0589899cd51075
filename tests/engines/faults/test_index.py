"""The index saves reading, and never changes what a job resumes from or keeps."""

import shutil
import sys

import pytest

import engines
from engines.catalog import entries, index, retention
from engines.catalog.entries import list_entries
from engines.catalog.index import Index
from engines.storage.resolve import resolve
from tests.engines.catalog.test_directory import put
from tests.engines.faults.disk import MANIFEST
from tests.engines.faults.images import kills, restored
from tests.engines.faults.states import blank, contents, debris, flip, folder, make, resumed


@pytest.fixture(autouse=True)
def index_from_three_folders(monkeypatch):
    monkeypatch.setattr(index, "_FEW_LOCAL", 2)


def save(directory, steps, version=None, **rules):
    with engines.Checkpointer(directory, **rules) as ckpt:
        ckpt.resume(blank(40))
        for step in steps:
            ckpt.save(step, make(version or step, 40), metrics={"loss": abs(step - 2)})


def index_files(directory):
    return list(directory.glob(f"{index.PREFIX}*"))


def agrees(directory):
    found = Index(resolve(directory)).entries(), list_entries(resolve(directory))
    quick, exact = ([(entry.name, entry.summary) for entry in listing] for listing in found)
    return quick == exact


def test_only_the_newest_is_read_and_the_rules_hold_across_jobs(tmp_path, monkeypatch):
    rules = {"keep_last": 2, "keep_every": 3, "keep_best": "loss"}
    save(tmp_path, range(1, 8), **rules)
    save(tmp_path, range(8, 12), **rules)
    assert list(contents(tmp_path)) == [2, 3, 6, 9, 10, 11] and agrees(tmp_path)
    read, read_summary = [], entries.read_summary
    monkeypatch.setattr(entries, "read_summary", lambda at: read.append(at.path()) or read_summary(at))
    assert resumed(tmp_path, 40) == (11, 11, [])
    assert read == [str(folder(tmp_path, 11))] and len(index_files(tmp_path)) == 1


def test_the_index_goes_when_few_checkpoints_are_left(tmp_path):
    save(tmp_path, range(1, 6))
    save(tmp_path, [6, 7], keep_last=1)
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000007"]


@pytest.mark.parametrize("by", ["a job", "engines.save", "a job that keeps no index", "hand"])
def test_an_old_step_that_is_saved_again_is_the_newest(tmp_path, monkeypatch, by):
    run = tmp_path / "run"
    save(run, range(1, 7))
    if by == "a job":
        save(run, [2], 9)
    elif by == "engines.save":
        engines.save(make(9, 40), folder(run, 2))
    else:
        for step in range(3 if by == "hand" else 7, 7):
            shutil.rmtree(folder(run, step))
        with monkeypatch.context() as patch:
            patch.setattr(index, "_NAME", index.re.compile("none"))
            patch.setattr(index, "_FEW_LOCAL", 99)
            save(run, [2] if by == "hand" else [7, 2], 9)
    assert resumed(run, 40) == (2, 9, []) and agrees(run)


def test_version_0_1_removes_the_index_as_it_takes_the_lease(tmp_path):
    save(tmp_path, range(1, 6))
    assert index_files(tmp_path) == list(tmp_path.glob(".zero-ckpt-site-*")) != []


def test_a_step_that_was_saved_again_since_the_listing_is_not_pruned(tmp_path):
    save(tmp_path, [1, 2, 3])
    listed = list_entries(resolve(tmp_path))[0]
    save(tmp_path, [1], 9, keep_last=1)
    with pytest.raises(engines.CheckpointError, match="another checkpoint"):
        retention.remove(listed, resolve(tmp_path))
    assert contents(tmp_path) == {1: 9}


@pytest.mark.parametrize("harm", ["flipped", "cut", "emptied", "doubled"])
def test_a_damaged_index_is_passed_over_and_made_anew(tmp_path, harm):
    save(tmp_path, range(1, 6))
    (file,) = index_files(tmp_path)
    if harm == "flipped":
        flip(file)
    elif harm == "doubled":
        shutil.copy(file, tmp_path / f"{index.PREFIX}0123abcd-0123abcd")
    else:
        file.write_bytes(file.read_bytes()[: 300 if harm == "cut" else 0])
    assert resumed(tmp_path, 40) == (5, 5, []) and agrees(tmp_path)
    save(tmp_path, [6])
    assert len(index_files(tmp_path)) == 1 and len(Index(resolve(tmp_path)).unsettled()) == 1


def test_damage_behind_the_index_is_found_and_does_not_count_as_kept(tmp_path):
    save(tmp_path, range(1, 6))
    flip(next(folder(tmp_path, 5).glob("*.safetensors")), -3)
    (folder(tmp_path, 4) / "manifest.json").unlink()
    with pytest.warns(engines.CheckpointWarning, match="Skipping step"):
        save(tmp_path, [6], keep_last=2)
    assert {entry.step for entry in list_entries(resolve(tmp_path))} == {3, 4, 5, 6}


def test_a_reader_beside_a_save_over_an_old_step_sees_it_unfinished(disk):
    save(disk.root, range(1, 6))
    with engines.Checkpointer(disk.root, writer="pinned") as ckpt:
        gate = disk.hold("replace", MANIFEST)
        ckpt.save(2, make(9, 40))
        disk.reached(gate)
        assert str(folder(disk.root, 2)) in [each.path() for each in Index(resolve(disk.root)).unsettled()]
        disk.mend()


@pytest.mark.slow
def test_killed_at_any_instant_the_index_tells_the_truth(disk, scratch):
    save(disk.root, range(1, 6))
    disk.record()
    save(disk.root, [3, 6], 9, keep_last=4)
    disk.mend()
    states = 0
    for root, _ in restored(kills(disk.journal()), scratch):
        assert agrees(root)
        save(root, [7])
        assert [name for name in debris(root) if not name.startswith(index.PREFIX)] == []
        states += 1
    assert states > 20


def test_the_work_of_a_resume_is_linear_in_the_checkpoints_kept(tmp_path):
    def lines_run(kept):
        directory, lines = tmp_path / str(kept), []
        for step in range(1, kept):
            put(resolve(directory), step, step)
        with engines.Checkpointer(directory) as ckpt:
            ckpt.save(kept, {"step": kept})

        def trace(*_):
            lines.append(None)
            return trace

        with engines.Checkpointer(directory) as ckpt:
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                assert ckpt.resume({"step": 0}) == kept
            finally:
                sys.settrace(before)
        return len(lines)

    _, few, more, most = map(lines_run, (3, 20, 100, 180))
    assert most - more <= 1.05 * (more - few)
