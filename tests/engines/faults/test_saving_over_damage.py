"""Until a save over a damaged checkpoint commits, the damage is still reported and its files are kept."""

import random

import pytest

import engines
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, MANIFEST, Disk
from tests.engines.faults.images import kills, power_cuts, restored
from tests.engines.faults.states import blank, contents, debris, flip, folder, make, version_of

HARMS = pytest.mark.parametrize("harm", ["flipped", "missing"])


def _harm(place, harm):
    """Returns the files that a person could still mend it from."""
    manifest = place / "manifest.json"
    flip(manifest, 3) if harm == "flipped" else manifest.unlink()
    return {file.name: file.read_bytes() for file in place.iterdir()}


def _recorded(home, harm):
    with Disk(home) as disk:
        with engines.Checkpointer(disk.root, writer="fast") as ckpt:
            ckpt.save(1, make(1, 40)).wait()
        left = _harm(folder(disk.root, 1), harm)
        disk.record()
        disk.sync_all()
        disk.note(1)
        with engines.Checkpointer(disk.root, writer="fast") as ckpt:
            ckpt.save(1, make(2, 40)).wait()
            disk.note(2)
    return left


@HARMS
def test_stopped_at_every_operation(tmp_path, scratch, harm):
    (left,) = run_ranks(_recorded, 1, tmp_path, harm)
    journal, seen = list(Disk(tmp_path).journal()), set()
    images = [image for image in (*kills(journal), *power_cuts(journal, random.Random(0))) if image[1]]
    for root, promised in restored(images, scratch):
        with engines.Checkpointer(root) as ckpt:
            ckpt.prepare(make(0, 40))
            try:
                assert (ckpt.resume(state := blank(40)), version_of(state)) == (1, 2)
                assert debris(root) == []
                seen.add("new")
            except engines.CorruptCheckpoint:
                assert promised == 1
                assert {name: (folder(root, 1) / name).read_bytes() for name in left} == left
                seen.add("damaged")
            ckpt.save(1, make(3, 40)).wait()
        with engines.Checkpointer(root) as ckpt:
            ckpt.prepare(make(0, 40))
        assert (contents(root), debris(root)) == ({1: 3}, [])
    assert seen == {"damaged", "new"}


@HARMS
@pytest.mark.parametrize("fault", ["dies writing", "dies publishing", "cannot publish"])
def test_a_failed_save_leaves_the_folder_as_it_was_and_the_next_succeeds(disk, harm, fault):
    engines.save(make(1), disk.root)
    left = _harm(disk.root, harm)
    call = ("pwrite", DATA) if fault == "dies writing" else ("replace", MANIFEST)
    disk.fail(*call) if fault == "cannot publish" else disk.kill([0], *call)
    with pytest.raises(engines.SaveFailed):
        engines.save(make(2), disk.root, writer="decoupled")
    disk.mend()
    assert {file.name: file.read_bytes() for file in disk.root.iterdir()} == left
    engines.save(make(3), disk.root)
    assert version_of(engines.load(disk.root)) == 3
    assert len(list(disk.root.iterdir())) == 3
