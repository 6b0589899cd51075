"""Two machines, each with a mount of its own that caches and stalls."""

import threading
import time

import pytest
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import until
from tests.engines.faults.states import blank, contents, debris, make, rank, version_of
from tests.rigs.machines import become_machine

pytestmark = pytest.mark.storage


def _saves_and_loads(mounts, writer):
    become_machine(f"node{rank()}")
    with engines.Checkpointer(mounts[rank()].path / "run", writer=writer, keep_last=2) as ckpt:
        assert ckpt.resume(blank()) == 0
        for version, step in enumerate([1, 2, 2, 3, 1], 1):
            ckpt.save(step, make(version)).wait()
            assert ckpt.resume(state := blank()) == step and version_of(state) == version


@pytest.mark.parametrize(("writer", "lagging"), [("fast", 0), ("decoupled", 1)])
def test_what_a_client_has_cached_fails_no_save(mount, tmp_path, writer, lagging):
    mounts = [mount(names=5, attributes=5, misses=5, sync=0.3 * (n == lagging)) for n in range(2)]
    run_ranks(_saves_and_loads, 2, mounts, writer)
    run = tmp_path / "server" / "run"
    assert (contents(run), debris(run)) == ({3: 4, 1: 5}, [])


def _stalls(mounts, server, victim):
    become_machine(f"node{rank()}")
    with engines.Checkpointer(mounts[rank()].path / "run", writer="decoupled", keep_last=1) as ckpt:
        ckpt.save(1, make(1)).wait()
        saving = ckpt.save(2, make(2))
        if rank() == victim:
            until(lambda: list(server.glob(f"run/step-00000002/*{victim}.safetensors")))
            mounts[victim].hiccup(13)
        saving.wait()
        dist.barrier()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_save_sits_out_a_stalled_mount(mount, tmp_path, victim):
    run_ranks(_stalls, 2, [mount(sync=0.5), mount(sync=0.5)], tmp_path / "server", victim)
    run = tmp_path / "server" / "run"
    assert (contents(run), debris(run)) == ({2: 2}, [])


def test_saves_to_a_tier_go_on_while_the_directory_stalls(mount, tmp_path, monkeypatch):
    pytest.importorskip("zero_ckpt_nebula")
    monkeypatch.setattr("engines.catalog.lease._CHECK_SECONDS", 0.1)
    slow, writer = mount(), {"type": "nebula", "local_path": tmp_path / "tier", "persistent_time_interval": 0}

    def train():
        for step in range(2, 8):
            ckpt.save(step, make(step)).wait()
            time.sleep(0.1)

    with engines.Checkpointer(slow.path / "run", writer=writer) as ckpt:
        ckpt.save(1, make(1)).wait_persisted()
        with slow.disturbed():
            (training := threading.Thread(target=train)).start()
            training.join(30)
            assert not training.is_alive()
    assert contents(tmp_path / "server" / "run")[7] == 7
