"""The command line of `python -m engines.bench`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from engines.bench.arguments import MODES, parse
from engines.bench.harness import memory
from engines.bench.harness.plot import plot
from engines.bench.harness.report import Report, sized
from engines.bench.harness.settings import BenchError, Settings
from engines.config import WriterConfig
from engines.errors import CheckpointError
from engines.registry import engine_options, installed_engines, load_engine

_BUILT_IN = ("torch", "fast", "pinned", "decoupled")


def main(argv: Sequence[str] | None = None) -> int:
    """0 if it ran, 1 if nothing could be measured or a contender that was named failed, 2 for bad input."""
    arguments = parse(argv)
    try:
        notes = check_outputs(arguments)
        with _scratch(arguments.dir) as disk, _scratch(_ram_disk()) as ram, ending_on_sigterm():
            report = _run(arguments, disk, ram)
        report.notes += notes
        deliver(report, arguments)
    except (CheckpointError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    named = {*(arguments.engines or ()), *(arguments.peers or ())}
    failed = [row.name.partition(" ")[0] for row in report.rows if row.error]
    return int(len(failed) == len(report.rows) or not named.isdisjoint(failed))


def deliver(report: Report, arguments: argparse.Namespace) -> None:
    text = json.dumps(report.as_json(), indent=2, default=str)
    if arguments.json == "-":
        print(text)
    else:
        report.show()
        if arguments.json is not None:
            with open(arguments.json, "w", encoding="utf-8") as file:
                print(text, file=file)
    if arguments.plot:
        plot(report, arguments.plot)


def typed(text: str) -> Any:
    """An option's value as a config file would have it."""
    try:
        return text if text.startswith(("{ram}", "{disk}")) else yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _check_writable(flag: str, path: str | None) -> None:
    """Before the run, so that minutes of measuring are not lost to a typing mistake."""
    if path is not None and path != "-":
        folder = os.path.dirname(os.path.abspath(path))
        if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise BenchError(f"{flag} {path} cannot be written. Name a file in a folder that exists.")


def _run(arguments: argparse.Namespace, disk: str, ram: str) -> Report:
    from engines.bench.harness.job import launch

    mode = MODES[arguments.mode]
    engines, left_out = _choose_engines(arguments)
    peers = list(mode.peers if arguments.peers is None else arguments.peers)
    given: dict[str, Any] = {name: getattr(arguments, name, None) for name in Settings.__dataclass_fields__}
    given |= {"disk": disk, "ram": ram, "engines": engines, "peers": peers, "options": _options(arguments)}
    settings = Settings(**given)
    if stray := (settings.options.keys() | settings.cache.keys()) - {*engines, *peers, *left_out}:
        raise BenchError(
            f"An option is for {min(stray)}, which is not in this run: {', '.join(engines + peers)}."
        )
    if mode.uses_engines and not engines and not peers:
        raise BenchError(" ".join(["There is nothing to measure.", *left_out.values()]))
    free, needed = shutil.disk_usage(disk).free, mode.disk_factor * settings.size
    if free < needed:
        raise BenchError(
            f"This needs {sized(needed)} in {arguments.dir}, which has {sized(free)}. Lower --size."
        )
    module, _, name = mode.function.partition(":")
    function = getattr(importlib.import_module(f"engines.bench.suites.{module}"), name)
    # A temporary folder is often in memory, where fsync and cold loads mean nothing.
    in_memory = _filesystem(disk) in ("tmpfs", "ramfs")
    report: Report = launch(function, settings, ranks=settings.ranks, device=settings.device)
    report.ran_on(settings.device)
    report.notes += left_out.values()
    report.notes.append(f"Filesystem: {_filesystem(disk)}." + " It is in memory: use --dir." * in_memory)
    return report


def _options(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {}
    for name, key, text in arguments.option:
        options.setdefault(name, {})[key] = typed(text)
    return options


def _choose_engines(arguments: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """Those to run, and why others are left out. One that was asked for by name is an error instead."""
    mode, options = MODES[arguments.mode], _options(arguments)
    names = mode.engines if arguments.engines is None else arguments.engines
    if names is None:
        found = [info.name for info in installed_engines()]
        names = list(dict.fromkeys([*(name for name in _BUILT_IN if name in found), *found]))
    chosen, left_out = [], {}
    for name in names:
        given = options.get(name, {}) | ({arguments.cache[name]: 1 << 30} if name in arguments.cache else {})
        try:
            cls = load_engine(name, key="--engines")
            fields = cls.Options.model_fields
            if lacking := [key for key, field in fields.items() if field.is_required() and key not in given]:
                flags = " ".join(f"--option {name}.{key}=VALUE" for key in lacking)
                raise BenchError(f"{name} needs {flags}. For a folder, VALUE may be {{ram}} or {{disk}}.")
            engine_options(cls, WriterConfig(type=name, **given))
            chosen.append(name)
        except CheckpointError as error:
            if arguments.engines is not None or name in options:
                raise
            left_out[name] = f"Left out: {error}"
    return chosen, left_out


def check_outputs(arguments: argparse.Namespace) -> list[str]:
    """Returns notes for the report."""
    if sys.platform != "linux":
        raise BenchError("The benchmark needs Linux, for direct I/O and for cold loads.")
    _check_writable("--json", arguments.json)
    _check_writable("--plot", arguments.plot)
    if arguments.plot and not arguments.plot.lower().endswith((".png", ".svg", ".pdf")):
        raise BenchError(f"--plot {arguments.plot} must end in .png, .svg or .pdf.")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise BenchError('--plot needs matplotlib: pip install "zero-ckpt[bench]".')
    if arguments.memory and not memory.available():
        arguments.memory = False
        return ["Memory was not measured, since this kernel does not report RssAnon in /proc."]
    return []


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
def ending_on_sigterm() -> Iterator[None]:
    """So that gigabytes of scratch files are removed then too."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
