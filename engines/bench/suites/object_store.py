"""Save and load on an S3 server, beside DCP's fsspec writer and reader."""

from __future__ import annotations

import importlib.util
import uuid

import fsspec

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
    if not settings.store.startswith("s3://") or not settings.endpoint:
        raise BenchError("--store takes s3://BUCKET/PREFIX, and needs --endpoint with the server's URL.")
    if importlib.util.find_spec("s3fs") is None:
        raise BenchError('--store needs s3fs: pip install "zero-ckpt[s3]".')


def _run(settings: Settings) -> Report:
    root, client = f"{settings.store.rstrip('/')}/{uuid.uuid4().hex[:8]}", {"endpoint_url": settings.endpoint}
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
        f"{sized(work.nbytes)} in {len(work.saved.shares)} tensors, on {settings.endpoint}; "
        f"median of {counted(settings.rounds, 'round')}"
    )
    report = Report("store", title, _COLUMNS, rows, tuple(_TIMES), passed=not any(row.error for row in rows))
    report.notes.append("Every load was compared with what was saved, and all that was written is removed.")
    return report


STORE = Suite(
    _run,
    "save and load under this prefix of an S3 bucket",
    "endpoint size dir device engines peers options",
    peers=["dcp-s3"],
    defaults={"size": 200_000_000, "rounds": 5},
    check=_check,
)
