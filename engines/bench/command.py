"""The command line of `python -m engines.bench`."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from engines.bench.arguments import defaults, parse
from engines.bench.contenders.entrant import missing_package
from engines.bench.harness import memory
from engines.bench.harness.job import launch
from engines.bench.harness.plot import plot
from engines.bench.harness.report import Report, sized
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.suite import Suite
from engines.config import WriterConfig
from engines.errors import CheckpointError
from engines.registry import engine_options, installed_engines, load_engine

_BUILT_IN = ("torch", "fast", "pinned", "decoupled")


def main(
    argv: Sequence[str] | None = None, *, prog: str = "python -m engines.bench", only: str | None = None
) -> int:
    """0 if it ran, 1 if nothing could be measured or a contender that was named failed, 2 for bad input."""
    suite, given = parse(argv, prog, only)
    json_path, plot_path = given.get("json"), given.get("plot")
    try:
        _check_outputs(json_path, plot_path)
        with _ending_on_sigterm(), contextlib.ExitStack() as scratch:
            if suite.takes("dir"):
                given["disk"] = scratch.enter_context(_scratch(given.get("dir", ".")))
                given["ram"] = scratch.enter_context(_scratch(_ram_disk()))
            report = _run(suite, given)
        _deliver(report, json_path, plot_path, targets="targets" in given)
    except (CheckpointError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    named = {*given.get("engines", ()), *given.get("peers", ())}
    failed = [row.name.partition(" ")[0] for row in report.rows if row.error]
    return int(not report.passed or len(failed) == len(report.rows) or not named.isdisjoint(failed))


def _run(suite: Suite, given: dict[str, Any]) -> Report:
    values = defaults(suite, given.get("device")) | given
    settings = Settings(**{key: values[key] for key in values.keys() & Settings.__dataclass_fields__})
    suite.check(settings)
    notes = _drop_missing_peers(settings, named="peers" in given)
    if suite.takes("engines"):
        notes += _choose_engines(settings, suite, values.get("engines"), named="engines" in given)
    if settings.memory and not memory.available():
        settings.memory = False
        notes.append("Memory was not measured, since this kernel does not report RssAnon in /proc.")
    if settings.disk:
        free, needed = shutil.disk_usage(settings.disk).free, suite.disk_factor * settings.size
        if free < needed:
            folder = os.path.dirname(settings.disk)
            raise BenchError(
                f"This needs {sized(needed)} in {folder}, which has {sized(free)}. Lower --size."
            )
        kind = _filesystem(settings.disk)
        # A temporary folder is often in memory, where fsync and cold loads mean nothing.
        notes.append(f"Filesystem: {kind}." + " It is in memory: use --dir." * (kind in ("tmpfs", "ramfs")))
    report = launch(suite.run, settings)
    report.ran_on(settings.device)
    report.notes += notes
    return report


def _drop_missing_peers(settings: Settings, *, named: bool) -> list[str]:
    """Returns a note on those that are not installed. One that was asked for is an error instead."""
    missing = {peer: package for peer in settings.peers if (package := missing_package(peer))}
    if not missing:
        return []
    advice = f"{', '.join(missing)} (pip install {' '.join(missing.values())})."
    if named or not missing.keys().isdisjoint(settings.options):
        raise BenchError(f"Not installed: {advice}")
    settings.peers = [peer for peer in settings.peers if peer not in missing]
    return [f"Not installed, and so left out: {advice}"]


def _choose_engines(
    settings: Settings, suite: Suite, names: Sequence[str] | None, *, named: bool
) -> list[str]:
    """Set those to run, and return why others are left out. One that was asked for is an error instead."""
    if names is None:
        found = [info.name for info in installed_engines()]
        names = list(dict.fromkeys([*(name for name in _BUILT_IN if name in found), *found]))
    left_out = {}
    for name in names:
        try:
            _check_engine(name, settings)
        except CheckpointError as error:
            if named or name in settings.options:
                raise
            left_out[name] = f"Left out: {error}"
    settings.engines = [
        name for name in names if name not in left_out and (named or suite.default_engines(name))
    ]
    running = [*settings.engines, *settings.peers]
    if stray := {*settings.options, *settings.cache} - {*running, *left_out}:
        raise BenchError(f"An option is for {min(stray)}, which is not in this run: {', '.join(running)}.")
    if not running:
        raise BenchError(" ".join(["There is nothing to measure.", *left_out.values()]))
    return list(left_out.values())


def _check_engine(name: str, settings: Settings) -> None:
    given = dict(settings.options.get(name, {}))
    if name in settings.cache:
        given[settings.cache[name]] = 1 << 30
    cls = load_engine(name, key="--engines")
    fields = cls.Options.model_fields
    if lacking := [key for key, field in fields.items() if field.is_required() and key not in given]:
        flags = " ".join(f"--option {name}.{key}=VALUE" for key in lacking)
        raise BenchError(f"{name} needs {flags}. For a folder, VALUE may be {{ram}} or {{disk}}.")
    engine_options(cls, WriterConfig(type=name, **given))


def _deliver(report: Report, json_path: str | None, plot_path: str | None, *, targets: bool) -> None:
    text = json.dumps(report.as_json(), indent=2, default=str)
    if json_path == "-":
        print(text)
    else:
        report.show(targets=targets)
        if json_path is not None:
            with open(json_path, "w", encoding="utf-8") as file:
                print(text, file=file)
    if plot_path:
        plot(report, plot_path)


def _check_outputs(json_path: str | None, plot_path: str | None) -> None:
    """Before the run, so that minutes of measuring are not lost to a typing mistake."""
    if sys.platform != "linux":
        raise BenchError("The benchmark needs Linux, for direct I/O and for cold loads.")
    for flag, path in (("--json", json_path), ("--plot", plot_path)):
        if path is not None and path != "-":
            folder = os.path.dirname(os.path.abspath(path))
            if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
                raise BenchError(f"{flag} {path} cannot be written. Name a file in a folder that exists.")
    if plot_path and not plot_path.lower().endswith((".png", ".svg", ".pdf")):
        raise BenchError(f"--plot {plot_path} must end in .png, .svg or .pdf.")
    if plot_path and importlib.util.find_spec("matplotlib") is None:
        raise BenchError('--plot needs matplotlib: pip install "zero-ckpt[bench]".')


def _ram_disk() -> str:
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()


def _filesystem(folder: str) -> str:
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        device = os.stat(folder).st_dev
        wanted = f"{os.major(device)}:{os.minor(device)}"
        kinds = [line.partition(" - ")[2].split()[0] for line in mounts if line.split()[2] == wanted]
    return next(iter(kinds), "unknown")


@contextlib.contextmanager
def _scratch(parent: str) -> Iterator[str]:
    if "://" in parent or not os.path.isdir(os.path.expanduser(parent)):
        raise BenchError("--dir must be a local folder that exists, on the disk to measure.")
    folder = tempfile.mkdtemp(prefix="zero-ckpt-bench-", dir=os.path.abspath(os.path.expanduser(parent)))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """So that gigabytes of scratch files are removed then too."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
