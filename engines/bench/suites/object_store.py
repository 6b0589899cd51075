"""Save and load on an S3 server or a simulated one with latency, beside DCP's fsspec writer and reader."""

from __future__ import annotations

import importlib.util
import os
import uuid
from unittest import mock

import fsspec

from engines.bench.harness import s3_server
from engines.bench.harness.job import together
from engines.bench.harness.report import Column, Report, counted, sized
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.states import Workload, gpt2_blocks
from engines.bench.harness.suite import Suite
from engines.bench.suites.save_load import SaveLoad, compete

_TIMES = {"durable": "Save, until\ncommitted", "load": "Load"}
_COLUMNS = [
    Column(key + end, title, "s")
    for key, heading in _TIMES.items()
    for end, title in (("", heading), ("_least", "least"), ("_most", "most"))
]


def _check(settings: Settings) -> None:
    if settings.store and not (settings.store.startswith("s3://") and settings.endpoint):
        raise BenchError("--store takes s3://BUCKET/PREFIX, and needs --endpoint with the server's URL.")
    if settings.endpoint and not settings.store:
        raise BenchError("--endpoint needs a place on that server: --store s3://BUCKET/PREFIX.")
    if importlib.util.find_spec("s3fs") is None:
        raise BenchError('--store needs s3fs: pip install "zero-ckpt[s3]".')


def _run(settings: Settings) -> Report:
    if settings.store:
        return _measure(settings, settings.store, {"endpoint_url": settings.endpoint})
    # Neither a proxy nor the machine's own credentials have any business with this server.
    local = {"no_proxy": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true"}
    with mock.patch.dict(os.environ, local), s3_server.serving(settings.latency) as endpoint:
        report = _measure(settings, "s3://simulated", {"endpoint_url": endpoint, "key": "-", "secret": "-"})
    report.title = f"SIMULATED STORE: {report.title}"
    report.notes.append(
        f"The store is a local process that keeps objects in memory. Each request waits "
        f"{settings.latency * 1e3:g} ms, and each connection carries {sized(s3_server.CONNECTION_RATE)}/s."
    )
    return report


def _measure(settings: Settings, prefix: str, client: dict[str, str]) -> Report:
    root = f"{prefix.rstrip('/')}/{uuid.uuid4().hex[:8]}"
    store = fsspec.filesystem("s3", skip_instance_cache=True, **client)
    together(lambda: store.find(root))  # A server that cannot be reached is one error, and not one a row.
    work = Workload(gpt2_blocks(settings.size), settings.device)
    entries = [
        SaveLoad(settings, name, work, name, folder=f"{root}/{name}", storage_options=client)
        for name in (*settings.engines, *settings.peers)
    ]
    try:
        rows = compete(entries, settings)
    finally:
        store.invalidate_cache()
        if written := store.find(root):
            store.rm(written)
    for row in rows:
        for key, samples in row.samples.items():
            row.values |= {f"{key}_least": min(samples), f"{key}_most": max(samples)}
    title = (
        f"{sized(work.nbytes)} in {len(work.saved.shares)} tensors, on {client['endpoint_url']}; "
        f"median of {counted(settings.rounds, 'round')}"
    )
    report = Report("store", title, _COLUMNS, rows, tuple(_TIMES), passed=not any(row.error for row in rows))
    report.notes.append("Every load was compared with what was saved, and all that was written is removed.")
    return report


STORE = Suite(
    _run,
    "save and load under this prefix of an S3 bucket, or with no URL on a simulated store with latency",
    "endpoint latency size dir device engines peers options tuning",
    peers=["dcp-s3"],
    defaults={"size": 200_000_000, "rounds": 5},
    check=_check,
)
