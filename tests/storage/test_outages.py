"""Jobs on an S3 that throttles, loses answers or is away."""

import socket
import threading
import time

import pytest
import torch.distributed as dist

import engines
from engines.storage.remote import requests
from engines.testing.ranks import run_ranks
from tests.engines.faults.states import blank, make, version_of
from tests.rigs.machines import become_machine

pytestmark = pytest.mark.storage
LARGE = 1 << 20


def _loop(url, options, writer, steps):
    become_machine(f"node{dist.get_rank()}")
    with engines.Checkpointer(url, storage_options=options, writer=writer, keep_last=2) as ckpt:
        for step in range(1, steps + 1):
            ckpt.save(step, make(step)).wait()
            assert ckpt.resume(state := blank()) == version_of(state) == step
        return ckpt.steps()


def outage_at(s3, pattern, seconds):
    """It begins with the first request that holds `pattern`."""
    begun = threading.Event()
    s3.server.watch = lambda request: (
        pattern in request and not begun.is_set() and (begun.set(), s3.weather.outage(seconds))
    )
    return begun


def test_two_nodes_sit_out_12_seconds_of_slow_down(s3):
    begun = outage_at(s3, "step-00000002/manifest", 12)
    with s3.recording() as seen:
        assert run_ranks(_loop, 2, s3.url, s3.options, "decoupled", 3) == [[2, 3]] * 2
    assert begun.is_set() and 0 < sum(request.status == 503 for request in seen) < 100


def test_refused_requests_and_lost_answers_fail_nothing(s3):
    s3.weather.busy = s3.weather.lost = 0.05
    assert run_ranks(_loop, 2, s3.url, s3.options, "pinned", 4) == [[3, 4]] * 2


def test_a_part_and_a_load_sit_out_an_outage(s3):
    with engines.Checkpointer(s3.url, storage_options=s3.options, writer="fast") as ckpt:
        begun = outage_at(s3, "partNumber=2", 3)
        ckpt.save(1, make(1, LARGE))
        assert begun.is_set() and s3.uploads() == []
        begun = outage_at(s3, "safetensors", 3)
        assert ckpt.resume(state := blank(LARGE)) == version_of(state) == 1 and begun.is_set()
    s3.weather.outage(3)
    assert version_of(engines.load(f"{s3.url}/step-00000001", storage_options=s3.options)) == 1


def test_an_outage_longer_than_the_timeout_fails_the_save_and_names_the_cause(s3):
    with engines.Checkpointer(s3.url, storage_options=s3.options, writer="pinned", timeout=4) as ckpt:
        ckpt.save(1, make(1)).wait()
        outage_at(s3, "safetensors", 600)
        started = time.monotonic()
        with pytest.raises(engines.SaveFailed, match="SlowDown"):
            ckpt.save(2, make(2)).wait()
        assert 3.5 < time.monotonic() - started < 30
        s3.mend()
        ckpt.save(3, make(3)).wait()
        assert ckpt.steps() == [1, 3]


def test_an_endpoint_that_has_never_answered_is_not_waited_for(s3, monkeypatch):
    monkeypatch.setattr(requests, "UNREACHED_SECONDS", 1)
    with socket.socket() as closed, pytest.raises(engines.CheckpointError, match="check the endpoint"):
        closed.bind(("127.0.0.1", 0))
        options = s3.options | {"endpoint_url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        with engines.Checkpointer(s3.url, storage_options=options) as ckpt:
            ckpt.resume(blank())
