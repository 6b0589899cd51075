"""Two NFSv4 clients with default options, each with a rank that takes it for a machine of its own."""

import logging
import os
import signal
import threading
import time
import uuid
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

import engines
from tests.engines.faults.disk import DATA, Disk, until
from tests.engines.faults.states import ENGINES, blank, contents, debris, make, version_of
from tests.rigs.machines import become_machine
from tests.soak.ranks import Log, run

pytestmark = pytest.mark.nfs
SIZE = 100_000
_SERVER_THREADS = Path("/proc/fs/nfsd/threads")


class Share:
    """A new folder, as the server and each client see it."""

    def __init__(self, scratch):
        name = uuid.uuid4().hex[:8]
        self.on_server = Path("/run/export", name, "run")
        self.clients = [Path(f"/run/client{number}", name, "run") for number in range(2)]
        self.scratch, self.log = scratch, Log(scratch / "log")

    def job(self, work, *, grace=None):
        """Call `work(rank, directory, disk)` on two ranks."""

        def rank_main(rank):
            become_machine(f"node{rank}")
            disk = Disk(self.scratch, rank)
            disk.root = self.clients[rank]
            disk.mend()
            disk.install()
            work(rank, self.clients[rank], disk)

        run(rank_main, 2, self.log, grace, hung_seconds=240)


@pytest.fixture(scope="module", autouse=True)
def warm(tmp_path_factory):
    """Imports take long in the guest, so they are done before any rank is forked."""
    logging.getLogger("engines").setLevel(logging.INFO)
    for writer in ENGINES[:3]:
        with engines.Checkpointer(tmp_path_factory.mktemp("warm"), writer=writer) as ckpt:
            ckpt.save(1, make(1))
            ckpt.resume(blank())


@pytest.fixture
def share(tmp_path):
    return Share(tmp_path)


@pytest.mark.parametrize(("writer", "slow"), [("fast", 0), ("decoupled", 0), ("pinned", 1)])
def test_uneven_ranks_agree_that_each_save_committed(share, writer, slow):
    def work(rank, directory, disk):
        if rank == slow:
            disk.slow(1.5, "fsync", DATA)
        with engines.Checkpointer(directory, writer=writer, keep_last=2) as ckpt:
            assert ckpt.resume(blank(SIZE)) == 0
            for version, step in enumerate([1, 2, 2, 3]):
                ckpt.save(step, make(version, SIZE)).wait()
                assert step in ckpt.steps()
            assert ckpt.resume(state := blank(SIZE)) == version_of(state) == 3

    share.job(work)
    assert (contents(share.on_server), debris(share.on_server)) == ({2: 2, 3: 3}, [])


def test_a_save_survives_a_server_that_stops_for_30_seconds(share):
    def stop_server(disk, rule):
        disk.reached(rule)
        _SERVER_THREADS.write_text("0\n")
        disk.mend()
        time.sleep(30)
        _SERVER_THREADS.write_text("8\n")

    def work(rank, directory, disk):
        with engines.Checkpointer(directory, writer="decoupled", keep_last=2) as ckpt:
            ckpt.save(1, make(1, SIZE)).wait()
            if rank == 1:
                threading.Thread(target=stop_server, args=(disk, disk.hold("pwrite", DATA))).start()
            dist.barrier()
            started = time.monotonic()
            ckpt.save(2, make(2, SIZE)).wait()
            assert time.monotonic() - started > 30
            ckpt.save(3, make(3, SIZE)).wait()
            assert ckpt.resume(state := blank(SIZE)) == version_of(state) == 3

    share.job(work)
    assert (contents(share.on_server), debris(share.on_server)) == ({2: 2, 3: 3}, [])


@pytest.mark.parametrize(("writer", "survives"), [("pinned", 1), ("decoupled", 2)])
def test_a_killed_job_is_restarted_on_other_machines(share, writer, survives):
    """The trainers die in the middle of save 2, which writer processes carry through."""

    def killed(rank, directory, disk):
        ckpt = engines.Checkpointer(directory, writer=writer, keep_last=2)
        ckpt.save(1, make(1, SIZE)).wait()
        rule = disk.slow(3, "fsync", DATA)
        ckpt.save(2, make(2, SIZE)).wait_staged()
        disk.reached(rule)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    def restarted(rank, directory, disk):
        become_machine(f"spare{rank}")
        started = time.monotonic()
        with engines.Checkpointer(share.clients[1 - rank], writer=writer, keep_last=1) as ckpt:
            assert ckpt.resume(state := blank(SIZE)) == version_of(state) == survives
            ckpt.save(3, make(3, SIZE)).wait()
        assert time.monotonic() - started < 60

    share.job(killed, grace=2)
    share.job(restarted)
    assert (contents(share.on_server), debris(share.on_server)) == ({3: 3}, [])


def test_a_reader_beside_retention_gets_a_whole_checkpoint_each_time(share):
    def work(rank, directory, disk):
        with engines.Checkpointer(directory, writer="fast", keep_last=1, collective=False) as ckpt:
            if rank == 0:
                for step in range(1, 1000):
                    ckpt.save(step, make(step, SIZE))
                    share.log.add("saved", step)
                    if len(set(map(tuple, share.log.all("read")))) >= 12 or share.log.all("error"):
                        break
                share.log.add("done")
                return
            until(lambda: share.log.all("saved"), 120)
            warnings.simplefilter("error", engines.CheckpointWarning)
            while not share.log.all("done"):
                (promised,) = share.log.all("saved")[-1]
                state = {key: value for key, value in blank(SIZE).items() if key != "own"}
                assert ckpt.resume(state) == version_of(state) >= promised
                share.log.add("read", state["version"])

    share.job(work)
    assert len(share.log.all("read")) >= 12
