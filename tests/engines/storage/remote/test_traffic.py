"""What a job asks of an object store is bounded, whatever its ranks and its checkpoints."""

import collections
import itertools
import time

import pytest
import torch.distributed as dist

import engines
from engines.bench.suites.simulated_store import Bucket, SimulatedStore
from engines.catalog import history, lease
from engines.catalog.liveness import Identity
from engines.catalog.retention import Retention
from engines.commit.spec import FolderGroup
from engines.commit.ticket import Ticket
from engines.format import names
from engines.format.manifest import Part, Summary
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import until
from tests.engines.faults.states import blank, make, rank, version_of


def _saves(url, options, writer, keep_last):
    """When the last save began and ended. Each rank has an access key of its own."""
    options = options | {"key": f"rank{rank()}"}
    with engines.Checkpointer(url, storage_options=options, writer=writer, keep_last=keep_last) as ckpt:
        for step in range(1, keep_last + 3):
            dist.barrier()
            started = time.monotonic()
            ckpt.save(step, make(step)).wait()
        dist.barrier()
        return started, time.monotonic()


@pytest.mark.parametrize(
    ("writer", "world", "keep_last"),
    [
        ("fast", 1, 6),
        ("pinned", 3, 1),
        pytest.param("decoupled", 1, 3, marks=pytest.mark.slow),
        pytest.param("decoupled", 3, 1, marks=pytest.mark.slow),
    ],
)
def test_a_small_save_takes_12_requests_a_rank_and_20_for_the_job(s3, writer, world, keep_last):
    with s3.recording() as seen:
        starts, ends = zip(*run_ranks(_saves, world, s3.url, s3.options, writer, keep_last), strict=True)
    counts = collections.Counter(each.client for each in seen if min(starts) <= each.time <= min(ends))
    assert len(counts) == world and 3 <= counts.pop("rank0") <= 12 + 20
    assert all(3 <= count <= 12 for count in counts.values())
    written = collections.defaultdict(list)
    for each in seen:
        if each.method == "PUT":
            written[each.key].append(each.time)
    assert all(b - a >= 1 for times in written.values() for a, b in itertools.pairwise(times))


@pytest.mark.parametrize("kept", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_requests_do_not_grow_with_the_checkpoints_kept(s3, kept):
    def count(call, *arguments):
        with s3.recording() as seen:
            call(*arguments)
        return sum("lease" not in each.key or each.method == "PUT" for each in seen)

    def costs(first, last):
        with engines.Checkpointer(s3.url, storage_options=s3.options) as ckpt:
            for step in range(first, last + 1):
                ckpt.save(1000 * step, make(step, 4))
        rules = {"keep_last": 1, "keep_every": 1000, "keep_best": "loss"}
        with engines.Checkpointer(s3.url, storage_options=s3.options, **rules) as ckpt:
            resume = count(ckpt.resume, state := blank(4))
            assert version_of(state) == last
            saves = [
                count(lambda n: ckpt.save(1000 * last + n, state, metrics={"loss": -n}), n) for n in (1, 2)
            ]
        return resume, *saves

    few, many = costs(1, 2), costs(3, kept)
    assert all(after <= 1.5 * before for before, after in zip(few, many, strict=True)), (few, many)


def _waits(url, options):
    with engines.Checkpointer(url, storage_options=options | {"key": f"rank{rank()}"}) as ckpt:
        ckpt.save(1, make(1))
        if rank() == 0:  # The first save's history belongs to that save, and not to the wait.
            until(lambda: ckpt._saver._history._file._written)
        if rank() == 2:
            engine, write = ckpt._saver.choice.engine, ckpt._saver.choice.engine.write
            engine.write = lambda *arguments: time.sleep(14) or write(*arguments)
        dist.barrier()
        started = time.monotonic()
        ckpt.save(2, make(2))
        return started


@pytest.mark.slow
def test_a_waiting_rank_makes_at_most_one_request_a_second(s3):
    with s3.recording() as seen:
        started = min(run_ranks(_waits, 3, s3.url, s3.options))
    for client in ("rank0", "rank1"):
        own = [each for each in seen if each.client == client and each.time > started]
        done = next(each.time for each in own if each.key.endswith(f"{client[-1]}.json"))
        waiting = [each for each in own if done < each.time < started + 14]
        assert len(waiting) <= started + 14 - done, waiting


def test_an_idle_job_writes_nothing(s3, monkeypatch):
    monkeypatch.setattr(lease, "_ANSWER_SECONDS", 0.02)
    monkeypatch.setattr(lease, "_CHECK_SECONDS", 0.05)
    with engines.Checkpointer(s3.url, storage_options=s3.options) as ckpt:
        ckpt.save(1, make(1))
        until(lambda: any(history.PREFIX in key for key in s3.keys()))  # noqa: SIM118
        with s3.recording() as seen:
            start = len(s3.requests)
            while len(s3.requests) < start + 12:
                time.sleep(0.01)
    assert {each.method for each in seen} == {"HEAD", "GET"}


def test_the_commit_of_4096_ranks_takes_few_enough_requests_for_5_s_at_20_ms():
    store, others = SimulatedStore(bucket := Bucket()), range(1, 4096)
    peers = dict.fromkeys(others, Identity("far", "", 1, ""))
    site = FolderGroup(store, 0, 4096, peers, True, "0" * 8, Retention(1))
    for step in (1, 2):
        summary = Summary(save := names.save_id(step, site.job), step, 0.0, "fast", 4096, 0)
        ticket = Ticket(save, 0, site, names.step_folder(step), [], b"", summary, b'"tree":null', 60)
        for other in others:
            data = names.data_file(save, other, 0, "safetensors")
            files = [names.marker(save, "beat", other), data, names.table_file(save, other)]
            ticket.folder.files.update(dict.fromkeys(files, b""))
            ticket.board.post_receipt(Part(other, 1, "0" * 16, 1))
        before = bucket.requests
        with ticket.begin() as transaction:
            transaction.commit()
    assert bucket.requests - before <= 100
    assert store.names() == ["step-00000002"] and len(ticket.folder.names()) == 2 * 4096
