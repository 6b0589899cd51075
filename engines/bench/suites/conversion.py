"""Import and export of a 1.5 GB checkpoint: peak memory, and time beside DeepSpeed's zero_to_fp32.py."""

from __future__ import annotations

import importlib.util
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from engines.bench.harness.job import progress
from engines.bench.harness.report import Column, Report, Row, counted, ratio
from engines.bench.harness.rounds import Entrant, noting_failure, run_rounds
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.states import check_equal
from engines.bench.harness.suite import Suite

Command = tuple[str | Path, ...]
_CHILD = ("-m", "engines.bench.suites.conversion_child")
_SCRIPT = "zero_to_fp32.py"
_SHARD = "200MB"
_MEMORY_LIMIT = 500e6
_COLUMNS = [
    Column("memory", "Memory beyond\nimports", "MB"),
    Column("work", "Conversion\nalone", "s"),
    Column("seconds", "Whole\ncommands", "s"),
]


class _Route(Entrant):
    """Commands that lead from DeepSpeed to Hugging Face. All must give the weights that the script does."""

    def __init__(self, name: str, folder: Path, *commands: Command) -> None:
        super().__init__(Row(name, "peer" if name == _SCRIPT else "engine"))
        self._folder, self._commands = folder, commands

    def warm_up(self) -> None:
        if self.row.name == _SCRIPT:
            self.measure()

    def measure(self) -> dict[str, float]:
        out, theirs = self._folder / "out", self._folder / "theirs"
        _remove(self._folder / "ours", out)
        started = time.perf_counter()
        for command in self._commands:
            _python(*command)
        seconds = time.perf_counter() - started
        if self.row.name == _SCRIPT:
            _remove(theirs)
            out.rename(theirs)
        else:
            found, expected = _weights(out), _weights(theirs)
            if "lm_head.weight" not in found:  # The script writes a tied weight twice.
                expected.pop("lm_head.weight", None)
            check_equal(expected, found)
            check_equal(found, expected)
        return {"seconds": seconds}


def _check(settings: Settings) -> None:
    if not _trained(Path(settings.convert)) and not all(
        map(importlib.util.find_spec, ("deepspeed", "transformers"))
    ):
        raise BenchError('--convert first trains with DeepSpeed: pip install "zero-ckpt[deepspeed,hf]".')


def _run(settings: Settings) -> Report:
    folder = Path(settings.convert)
    if not _trained(folder):
        progress("training with DeepSpeed")
        torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
        _python(*torchrun, *_CHILD, json.dumps({"out": str(folder / "deepspeed")}))
    weighed = [] if settings.only == "speed" else _weigh_conversions(folder)
    timed = [] if settings.only == "memory" else run_rounds(_routes(folder), settings)
    title = (
        f"Import and export, each in a new process; commands: median of {counted(settings.rounds, 'round')}"
    )
    report = Report("convert", title, _COLUMNS, weighed + timed, ("memory", "seconds"))
    for row in weighed:
        report.at_most(f"{row.name}: memory", row.get("memory"), _MEMORY_LIMIT, "MB")
    against_script = ratio(report.get("export", "seconds"), report.get(_SCRIPT, "seconds"))
    report.at_most(f"export / {_SCRIPT}", against_script, 1)
    if timed:
        report.notes.append(f"The weights of every route were compared with those of {_SCRIPT}, bit for bit.")
    report.passed = all(target.met for target in report.targets) and not any(row.error for row in report.rows)
    return report


def _weigh_conversions(folder: Path) -> list[Row]:
    rows = []

    def weigh(name: str, source: Path, out: Path, **options: str) -> None:
        progress(f"memory: {name}")
        rows.append(row := Row(name, "conversion"))
        _remove(out)
        with noting_failure(row):
            printed = _python(*_CHILD, json.dumps({"source": str(source), "out": str(out), **options}))
            row.values = json.loads(printed.splitlines()[-1])

    weigh("import from deepspeed", folder / "deepspeed", folder / "ours")
    for to in ("hf", "torch", "colossalai", "dcp"):
        shards = {} if to == "torch" else {"max_shard_size": _SHARD}
        out = folder / f"export-{to}"
        weigh(
            f"export to {to}",
            folder / "ours",
            out,
            to=to,
            **shards,
            **({"keys": "live"} if to == "hf" else {}),
        )
        weigh(f"import from {to}", out, folder / "again")
        _remove(out)
    return rows


def _routes(folder: Path) -> list[_Route]:
    source, ours, out = folder / "deepspeed", folder / "ours", folder / "out"
    script = (source / _SCRIPT, source, out, "--safe_serialization", "--max_shard_size", _SHARD)
    load = ("-m", "engines", "import", source, ours)

    def export(checkpoint: Path) -> Command:
        return (
            "-m",
            "engines",
            "export",
            checkpoint,
            out,
            "--to",
            "hf",
            "--keys",
            "live",
            "--max-shard-size",
            _SHARD,
        )

    return [
        _Route(_SCRIPT, folder, script),
        _Route("export", folder, export(source)),
        _Route("import --weights-only, then export", folder, (*load, "--weights-only"), export(ours)),
        _Route("import, then export", folder, load, export(ours)),
    ]


def _trained(folder: Path) -> bool:
    return (folder / "deepspeed" / "config.json").exists()


def _weights(folder: Path) -> dict[str, torch.Tensor]:
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def _python(*arguments: str | Path) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise BenchError(done.stderr)
    return done.stdout


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


CONVERT = Suite(
    _run,
    "import and export of a checkpoint that DeepSpeed leaves in FOLDER, which needs 8 GB",
    "only",
    defaults={"rounds": 3},
    check=_check,
)
