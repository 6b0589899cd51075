import itertools
import os

import pytest

from engines import tuning
from engines.config import CheckpointConfig
from engines.registry import load_engine
from engines.tuning import Machine, Tuning, choose

MIB = 1 << 20
KINDS = ["local", "network", "object"]


def test_one_rank_on_two_cores_with_a_local_disk_gets_the_measured_values():
    assert choose(Machine(cores=2), "local") == Tuning(
        copy_threads=2, io_threads=4, io_buffer_size=8 * MIB, read_threads=8, read_block_size=2 * MIB
    )


@pytest.mark.parametrize("storage", KINDS)
def test_threads_follow_a_ranks_share_of_the_cores_and_buffers_stay_bounded(storage):
    for cores, ranks in itertools.product([1, 2, 3, 8, 64, 448], [1, 2, 8, 72]):
        chosen = choose(Machine(cores, ranks), storage)
        more_cores, more_ranks = (
            choose(m, storage) for m in (Machine(2 * cores, ranks), Machine(cores, 2 * ranks))
        )
        for name in ("copy_threads", "io_threads", "read_threads"):
            assert 1 <= getattr(more_ranks, name) <= getattr(chosen, name) <= getattr(more_cores, name)
        assert chosen.copy_threads * ranks <= max(cores, ranks)
        assert chosen.io_threads * chosen.io_buffer_size <= 256 * MIB
        assert chosen.read_threads * chosen.read_block_size <= 128 * MIB


def test_a_network_gets_more_threads_and_larger_blocks_than_a_disk():
    disk, network = (choose(Machine(cores=128, ranks=8), kind) for kind in ("local", "network"))
    assert network.io_threads > disk.io_threads and network.read_block_size > disk.read_block_size


@pytest.mark.parametrize(
    ("variables", "affinity", "expected"),
    [
        ({}, 16, Machine(16, 1)),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, Machine(64, 8)),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 16, Machine(16, 4)),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 8, Machine(64, 8)),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 64, Machine(64, 8)),
        ({"LOCAL_WORLD_SIZE": "0"}, 4, Machine(4, 1)),
    ],
)
def test_the_machine_is_read_from_the_affinity_and_the_launcher(monkeypatch, variables, affinity, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity), raising=False)
    assert tuning.this_machine() == expected


def test_a_path_belongs_to_its_innermost_mount():
    mounts = "a / ext4 rw 0 0\nb /data autofs rw 0 0\nb /data nfs4 rw 0 0\nc /data/my\\040disk xfs rw 0 0\n"
    paths = ["/database", "/data", "/data/run", "/data/my disk/run"]
    assert [tuning.filesystem_of(path, mounts) for path in paths] == ["ext4", "nfs4", "nfs4", "xfs"]


@pytest.mark.skipif(not os.path.exists("/proc/self/mounts"), reason="needs a table of mounts")
@pytest.mark.parametrize(
    ("filesystem", "kind"),
    [("xfs", "local"), ("fuse.fuse-overlayfs", "local"), ("lustre", "network"), ("fuse.gcsfuse", "network")],
)
def test_the_kind_of_storage(monkeypatch, tmp_path, filesystem, kind):
    monkeypatch.setattr(tuning, "filesystem_of", lambda path, mounts: filesystem)
    assert tuning.storage_kind(str(tmp_path / "new")) == tuning.storage_kind(f"file://{tmp_path}") == kind
    assert tuning.storage_kind("s3://bucket/run") == "object"


@pytest.mark.parametrize("writer", ["fast", "pinned", "decoupled"])
def test_an_engine_gets_the_machines_values_for_the_options_that_are_not_set(monkeypatch, tmp_path, writer):
    monkeypatch.setattr(tuning, "this_machine", lambda: Machine(cores=64))
    monkeypatch.setattr(tuning, "storage_kind", {str(tmp_path): "network", None: "local"}.get)
    cls = load_engine(writer)
    engine = cls(cls.Options(io_threads=4), CheckpointConfig(directory=tmp_path))
    engine.close()
    assert (engine.options.io_threads, engine.options.io_buffer_size) == (4, 16 * MIB)
