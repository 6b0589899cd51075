"""The listing, the lease and retention, on checkpoints that hold no tensor."""

import pytest

from engines import CorruptCheckpoint, DirectoryInUse
from engines.catalog.entries import list_entries
from engines.catalog.lease import Lease, check_lease, has_live_owner
from engines.catalog.retention import Retention, prune
from engines.format import manifest, names
from engines.format.manifest import Part, Summary
from engines.storage.local import LocalLocation


@pytest.fixture
def directory(tmp_path):
    return LocalLocation(str(tmp_path))


def put(directory, step, sequence, **metrics):
    save, folder = names.save_id(sequence, "0" * 8), directory.child(names.step_folder(step))
    folder.make()
    folder.write(names.table_file(save, 0), b"{}")
    summary = Summary(save, step, 0.0, "fast", 1, 0, metrics)
    folder.write(names.MANIFEST, manifest.encode(summary, [Part(0, 2, "0" * 16, 0)], b'"tree":null'))
    return save, folder


def test_a_listing_goes_by_the_order_of_saves_and_tells_damage_from_unfinished_saves(directory):
    put(directory, 30, 1)
    put(directory, 10, 2)
    put(directory, 20, 3)[1].delete(names.MANIFEST)
    save, unfinished = put(directory, 40, 4)
    unfinished.delete(names.MANIFEST)
    unfinished.write(names.marker(save, "pending"), b"")
    directory.child("logs").make()
    entries = list_entries(directory)
    assert [entry.step for entry in entries] == [30, 10, 20]
    assert [type(entry.problem) for entry in entries] == [type(None), type(None), CorruptCheckpoint]


@pytest.mark.parametrize(
    ("retention", "damaged", "kept"),
    [
        (Retention(), [], [1, 2, 3, 4, 5]),
        (Retention(keep_last=2), [], [4, 5]),
        (Retention(keep_last=2), [5], [3, 4, 5]),
        (Retention(keep_every=2), [], [2, 4, 5]),
        (Retention(keep_last=1, best_metric="loss"), [], [2, 5]),
        (Retention(keep_last=1, best_metric="loss", best_is_max=True, best_count=2), [], [4, 5]),
    ],
)
def test_retention_keeps_what_any_rule_keeps(directory, retention, damaged, kept):
    saves = {step: put(directory, step, step, loss=float(abs(step - 2)))[0] for step in range(1, 6)}
    list(prune(directory, retention, [saves[step] for step in damaged]))
    assert sorted(directory.names()) == [names.step_folder(step) for step in kept]


def test_a_lease_shuts_other_jobs_out_until_it_is_released(directory):
    lease = Lease(directory, "first", 1)
    assert lease.held and has_live_owner(directory)
    with pytest.raises(DirectoryInUse):
        check_lease(directory, "second")
    lease.release()
    check_lease(directory, "second")
    assert not lease.held and directory.names() == []
