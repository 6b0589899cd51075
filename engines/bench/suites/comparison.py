"""Save and load one state: a model's, many tiny tensors, or each at two sizes."""

from __future__ import annotations

from engines.bench.harness.report import Column, Report, counted, least, ratio, sized
from engines.bench.harness.settings import Settings
from engines.bench.harness.states import (
    TINY_ELEMENTS,
    Workload,
    gpt2_with_adam,
    tiny_tensors,
)
from engines.bench.harness.suite import COMPETING, Suite
from engines.bench.suites.save_load import SaveLoad, compete

_PEERS = (
    *("stand-in", "torch.save", "safetensors", "dcp", "dcp-process", "dcp-thread"),
    *("torch_checkpointing", "runai", "tensorizer", "memcpy", "direct-io"),
)
_TIMES = ("stall", "durable", "load")
_SPARE_MEMORY = 64e6
# Threads' stacks and the allocator's slack move a reading by this much.
_MEMORY_NOISE = 4e6
_COLUMNS = [
    Column("stall", "Stall", "s"),
    Column("durable", "Durable", "s"),
    Column("load", "Cold\nload", "s"),
    Column("save_rate", "Save", "GB/s"),
    Column("load_rate", "Load", "GB/s"),
    Column("first_stall", "First\nstall", "s"),
    Column("first_durable", "First\ndurable", "s"),
    Column("save_memory", "Save\nmemory", "MB"),
    Column("load_memory", "Load\nmemory", "MB"),
    Column("save_gpu_memory", "Save GPU\nmemory", "MB"),
    Column("stall_speedup", "Stall\nvs peer", "x"),
    Column("durable_speedup", "Durable\nvs peer", "x"),
    Column("load_speedup", "Load\nvs peer", "x"),
]


def _model_state(settings: Settings) -> Report:
    work = Workload(gpt2_with_adam(settings.size), settings.device)
    what = f"GPT-2 with Adam: {len(work.saved.shares)} tensors, {sized(work.nbytes)}"
    report = _run("compare", what, _entries(settings, work), settings)
    get = report.get
    raw = get("direct-io", "durable")
    report.at_most("fast: durable / raw direct I/O", ratio(get("fast", "durable"), raw), 1.15)
    report.at_least("fast: durable, best peer / ours", get("fast", "durable_speedup"), 2)
    loader = "fast" if "fast" in settings.engines else next(iter(settings.engines), "")
    raw = get("direct-io", "load")
    report.at_most(f"{loader}: cold load / raw direct I/O", ratio(get(loader, "load"), raw), 1.15)
    report.at_least(f"{loader}: cold load, best peer / ours", get(loader, "load_speedup"), 1)
    report.at_most("fast: extra memory", get("fast", "save_memory"), _SPARE_MEMORY, "MB")
    asynchronous = [row for row in report.rows if row.name in ("dcp-process", "dcp-thread")]
    copy = "pinned copy" if settings.device == "cuda" else "memory copy"
    for name in ("pinned", "decoupled"):
        stall, durable = get(name, "stall"), get(name, "durable")
        report.at_most(f"{name}: stall / {copy}", ratio(stall, get("memcpy", "stall")), 1.25)
        report.at_most(f"{name}: stall / DCP async_save's", ratio(stall, least(asynchronous, "stall")), 1)
        sooner = ratio(least(asynchronous, "durable"), durable)
        report.at_least(f"{name}: durable, DCP async_save / ours", sooner, 2.5)
        allowed = work.nbytes / settings.ranks + _SPARE_MEMORY
        report.at_most(f"{name}: extra memory", get(name, "save_memory"), allowed, "MB")
    stall, durable = get("stand-in", "stall"), get("stand-in", "durable")
    report.at_most("stand-in: stall / DCP async_save's", ratio(stall, least(asynchronous, "stall")), 1)
    sooner = ratio(least(asynchronous, "durable"), durable)
    report.at_least("stand-in: durable, DCP async_save / ours", sooner, 1.4)
    return report


def _tiny(settings: Settings) -> Report:
    work = Workload(tiny_tensors(settings.tensors), settings.device)
    what = f"{settings.tensors:,} tensors of {TINY_ELEMENTS} floats"
    report = _run("tiny", what, _entries(settings, work), settings)
    for key, measure in (("durable", "durable"), ("first_durable", "first save"), ("load", "cold load")):
        value = ratio(report.get("fast", key), report.get("safetensors", key))
        report.at_most(f"fast: {measure} / safetensors", value, 1)
    return report


def _scaling(settings: Settings) -> Report:
    pairs = {
        "bytes": {sized(size): gpt2_with_adam(size) for size in (settings.size, 10 * settings.size)},
        "tensors": {f"{n:,} tensors": tiny_tensors(n) for n in (settings.tensors, 10 * settings.tensors)},
    }
    entries = [
        entry
        for pair in pairs.values()
        for label, shapes in pair.items()
        for entry in _entries(settings, Workload(shapes, settings.device), f" ({label})")
    ]
    report = _run("scaling", "Ten times the bytes, and ten times the tensors", entries, settings, one=False)
    for name in settings.engines:
        for what, pair in pairs.items():
            small, large = (f"{name} ({label})" for label in pair)
            for key in ("durable", "load"):
                growth = ratio(report.get(large, key), report.get(small, key))
                report.at_most(f"{name}: {key}, ten times the {what}", growth, 11)
            # With more tensors, what grows is their description and not a buffer.
            if what != "bytes" or name != "fast":
                continue
            for key in ("save_memory", "load_memory"):
                if (before := report.get(small, key)) is not None:
                    measure = f"{name}: {key.replace('_', ' ')}, ten times the bytes"
                    report.at_most(measure, report.get(large, key), before + _MEMORY_NOISE, "MB")
    return report


def _entries(settings: Settings, work: Workload, suffix: str = "") -> list[SaveLoad]:
    return [SaveLoad(settings, name, work, name + suffix) for name in (*settings.engines, *settings.peers)]


def _run(mode: str, what: str, entries: list[SaveLoad], settings: Settings, *, one: bool = True) -> Report:
    rows = compete(entries, settings)
    peers = [row for row in rows if row.kind == "peer" and one]
    for row in rows:
        for key in _TIMES:
            row.put(f"{key}_speedup", ratio(least(peers, key), row.get(key)))
        row.put("save_rate", ratio(row.get("bytes"), row.get("durable")))
        row.put("load_rate", ratio(row.get("bytes"), row.get("load")))
    title = f"{what}; {counted(settings.ranks, 'rank')}; median of {counted(settings.rounds, 'round')}"
    report = Report(mode, title, _COLUMNS, rows, (*_TIMES, "save_memory"))
    report.notes.append("Durable includes fsync. Every load was compared with what was saved.")
    if settings.device == "cuda" and "memcpy" in settings.peers:
        report.notes.append("memcpy is a copy from the GPU into pinned memory.")
    if peers:
        report.notes.append('"vs peer" is the best peer\'s time over this one: above 1 is faster.')
    if settings.memory:
        report.notes.append("Memory is a rank's peak extra, with its writer process, from a separate pass.")
    return report


COMPARE = Suite(
    _model_state,
    "every installed engine beside its peers and the machine's limits",
    f"size {COMPETING}",
    peers=_PEERS,
    disk_factor=2,
)
TINY = Suite(
    _tiny,
    "many tiny tensors",
    f"tensors {COMPETING}",
    peers=_PEERS,
    defaults={"peers": ("torch.save", "safetensors")},
)
SCALING = Suite(
    _scaling,
    "ten times the bytes, and ten times the tensors",
    f"size tensors {COMPETING}",
    peers=_PEERS,
    defaults={"size": 500_000_000, "engines": ("fast",), "peers": ()},
    disk_factor=11,
)
