"""The settings that the findings speak for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import yaml

from engines.cli.doctor.report import Report
from engines.cli.output import counted
from engines.tuning import Machine, StorageKind, choose

_REASONS = {
    "decoupled": "decoupled saves in the background, and needs host memory for one copy of the state.",
    "pinned": "pinned saves in the background, and needs host memory for one copy of the state.",
    "fast": "fast blocks until the commit. No built-in engine that saves in the background has passed.",
    "torch": "torch is the only built-in engine that has passed.",
}


@dataclass(frozen=True)
class Advice:
    checkpoint: dict[str, Any]
    reasons: list[str]

    def as_yaml(self) -> str:
        comments = "".join(f"# {reason}\n" for reason in self.reasons)
        return comments + yaml.safe_dump({"checkpoint": self.checkpoint}, sort_keys=False)


def advise(
    report: Report, directory: str, machine: Machine, storage: StorageKind, *, logs_in: bool
) -> Advice | None:
    """Only an engine whose round trip has passed is advised. `logs_in` says that credentials were given."""
    passed = [name for name in _REASONS if report.status("engines", name) in ("ok", "warning")]
    if not passed:
        return None
    name, tuning = passed[0], choose(machine, storage)
    writer: dict[str, Any] = {"type": name}
    if name != "torch":
        writer |= {"io_threads": tuning.io_threads, "io_buffer_size": _mebibytes(tuning.io_buffer_size)}
        if report.status("storage", "direct I/O") == "warning":
            writer["direct_io"] = False
    if name in ("decoupled", "pinned"):
        writer["copy_threads"] = tuning.copy_threads
    keys: dict[str, Any] = {"directory": directory, "writer": writer}
    if passed[1:]:
        keys["fallback"] = passed[1]
    keys |= {"read_threads": tuning.read_threads, "read_block_size": _mebibytes(tuning.read_block_size)}
    share = f"{counted(machine.ranks, 'rank')} on {counted(machine.cores, 'core')}"
    reasons = [_REASONS[name], f"Threads and block sizes are for {share}, with {storage} storage."]
    if logs_in:
        reasons.append("Add the storage_options or credentials that you gave, which are never printed.")
    return Advice(keys, reasons)


def _mebibytes(count: int) -> str | int:
    return count if count % (1 << 20) else f"{count >> 20}MiB"
