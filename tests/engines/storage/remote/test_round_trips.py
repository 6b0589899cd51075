"""A load from an object store waits for few answers in a row, and asks for many ranges at once."""

import threading

import pytest
import torch

import engines
from engines.catalog import index
from engines.reader.source import likely_tables
from tests.engines.faults.states import blank, make, version_of

MIB = 1 << 20


def _kind(request):
    if request.method == "LIST":
        return "list"
    if request.key.endswith(".safetensors"):
        return "size" if request.method == "HEAD" else "data"
    return "index" if "-index-" in request.key else "manifest" if "manifest" in request.key else "table"


def _hold_together(s3, count, matches):
    """The first `count` requests that match are answered only once all of them have arrived."""
    meeting, met = threading.Barrier(count), []

    def watch(request):
        if not met and matches(request):
            meeting.wait(30)
            met.append(request)

    s3.server.watch = watch
    return meeting


@pytest.mark.parametrize(("kept", "listing"), [(3, ["manifest"] * 3), (6, ["index", "manifest"])])
def test_a_resume_lists_once_and_asks_for_its_table_with_the_manifest(s3, kept, listing):
    with engines.Checkpointer(s3.url, storage_options=s3.options) as ckpt:
        for step in range(1, kept + 1):
            ckpt.save(step, make(step))
    index._last_written.clear()  # As in a new process.
    newest = []

    def matches(request):
        if f"{kept}/manifest" in request:
            newest.append(request)
            return kept == 3 or len(newest) == 2  # The first is for the summary alone.
        return "manifest" in request if kept == 3 else request.endswith("rank00000.json")

    meeting = _hold_together(s3, 3 if kept == 3 else 2, matches)
    with s3.recording() as seen, engines.Checkpointer(s3.url, storage_options=s3.options) as ckpt:
        assert ckpt.resume(state := blank()) == version_of(state) == kept
    kinds = list(map(_kind, seen))
    assert kinds[: len(listing) + 1] == ["list", *listing] and not meeting.broken
    rest = kinds[len(listing) + 1 :]
    assert sorted(rest[:2]) == ["manifest", "table"]
    assert rest[2:] == ["size"] * (files := rest.count("size")) + ["data"] * files


def test_sixteen_ranges_are_in_flight_and_near_ones_are_merged(s3):
    saved = {f"t{number:03}": torch.full((MIB // 32,), float(number)) for number in range(136)}
    with engines.Checkpointer(s3.url, storage_options=s3.options, read_block_size=MIB) as ckpt:
        ckpt.save(1, saved).wait()
        meeting = _hold_together(s3, 16, lambda request: request.startswith("GET") and "safet" in request)
        state = {name: torch.zeros(MIB // 32) for name in list(saved)[::2]}
        with s3.recording() as seen:
            ckpt.load(state)
    assert all(torch.equal(tensor, saved[name]) for name, tensor in state.items())
    assert not meeting.broken and 16 <= list(map(_kind, seen)).count("data") <= 18 < len(state)


def test_a_large_job_reads_ahead_no_table_but_its_own():
    assert [list(likely_tables(saved, 5, 64)) for saved in (2, 64, 128)] == [[0, 1], [5], []]
