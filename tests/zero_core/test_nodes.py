"""Two torchrun agents on loopback, as two nodes."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks
from tests.zero_core import node_job
from tests.zero_core.reference import assert_equal
from zero_core import rendezvous

PATIENCE = 400


@contextmanager
def _agents(folder, nodes, dropout):
    folder.mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment.pop("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", None)
    agents = []
    try:
        for node in range(2):
            command = [
                *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}", "--nproc-per-node=1"),
                *("--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"),
                *("--rdzv-id=job", f"--rdzv-conf=is_host={int(node == 0)},last_call_timeout=5"),
                *("--local-addr=127.0.0.1", node_job.__file__, str(folder), str(dropout)),
            ]
            agents.append(subprocess.Popen(command, env=environment | ({"VICTIM": "1"} if node else {})))
        yield agents
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()


def _victim(folder, agents):
    deadline = time.monotonic() + PATIENCE
    while not (folder / "victim").exists():
        assert time.monotonic() < deadline
        assert [agent.poll() for agent in agents] == [None, None]
        time.sleep(0.05)
    return int((folder / "victim").read_text())


def _ending(folder):
    saved = engines.load(folder / "checkpoints" / "step-00000008")
    return saved["run"], (saved["model"], saved["optimizer"]["state"])


def _uninterrupted(folder, dropout):
    run_ranks(node_job.main, 2, folder, dropout)
    return _ending(folder)[1]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_killed_worker_is_restarted_and_the_job_ends_bit_equal(tmp_path):
    with _agents(job := tmp_path / "job", "2", 0.2) as agents:
        os.kill(_victim(job, agents), signal.SIGKILL)
        assert [agent.wait(PATIENCE) for agent in agents] == [0, 0]
    run, state = _ending(job)
    assert run == {"from": 3, "ranks": 2}
    assert_equal(state, _uninterrupted(tmp_path / "plain", 0.2))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_elastic_job_goes_on_without_a_lost_node(tmp_path):
    with _agents(job := tmp_path / "job", "1:2", 0.0) as agents:
        worker = _victim(job, agents)
        agents[1].kill()
        os.kill(worker, signal.SIGKILL)
        assert agents[0].wait(PATIENCE) == 0
    run, state = _ending(job)
    assert run == {"from": 3, "ranks": 1}
    torch.testing.assert_close(state, _uninterrupted(tmp_path / "plain", 0.0))


def test_each_attempt_gets_an_empty_store_that_all_its_ranks_share(monkeypatch):
    kept, places = dist.HashStore(), []
    monkeypatch.setattr(rendezvous, "rendezvous", lambda url: iter([places.pop()]))

    def attempt(world):
        places.extend((kept, rank, world) for rank in range(world))
        with ThreadPoolExecutor(world) as pool:
            stores = [store for store, *_ in pool.map(lambda _: rendezvous.fresh_store(), range(world))]
        assert [store.add("address", 1) for store in stores] == list(range(1, world + 1))

    attempt(3)
    # A rank that drew a ticket and died.
    kept.add("zero-ckpt/tickets", 1)
    attempt(3)
    attempt(2)
