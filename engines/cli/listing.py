"""`zero-ckpt ls`. It reads two lines of each manifest, and imports no torch."""

from __future__ import annotations

import argparse
import re
from typing import Any

from engines.catalog.divergence import Divergence, judge_all, last_finite
from engines.catalog.entries import Entry
from engines.catalog.retention import marked_damaged
from engines.cli.output import FOUND, OK, Output, Styled, moment, size
from engines.cli.places import each, find_all, locate, with_annotations
from engines.errors import LinkRefused, UnsupportedVersion
from engines.format.manifest import Summary

_METRICS_SHOWN = 4


def run(args: argparse.Namespace, out: Output) -> int:
    (place,) = locate(args, args.path)
    entries = with_annotations(find_all(place, out), args.path, args, out)
    records = each(place, lambda entry: describe(entry) | _health(entry), entries)
    records = [record | marks for record, marks in zip(records, divergence_of(entries), strict=True)]
    if out.as_json:
        out.document({"directory": place.path(), "checkpoints": records})
    elif not entries:
        out.line(f"{place.path()} has no checkpoints.")
    else:
        sizes = ["SIZE", "STORED"] if any(record["compression"] for record in records) else ["SIZE"]
        out.table(
            ["CHECKPOINT", "STEP", "SAVED", *sizes, "RANKS", "ENGINE", "METRICS", "NOTE"],
            [
                [entry.name, entry.step, *_columns(entry, len(sizes)), _with_pin(_note(record), entry)]
                for entry, record in zip(entries, records, strict=True)
            ],
            right=["STEP", *sizes, "RANKS"],
        )
    return FOUND if any(record["status"] == "damaged" for record in records) else OK


def describe(entry: Entry) -> dict[str, Any]:
    """The JSON keys that all commands use for a checkpoint. What a lost summary held is `None`."""
    summary = entry.summary
    known = (
        "engine",
        "world_size",
        "tensor_bytes",
        "writer",
        "partial",
        "ranks",
        "compression",
        "stored_bytes",
    )
    return {
        "name": entry.name,
        "path": entry.folder.path(),
        "step": entry.step,
        "id": entry.id,
        "created": moment(summary.created).isoformat(timespec="seconds") if summary else None,
        **{key: getattr(summary, key, None) for key in known},
        "metrics": entry.metrics if summary else None,
        "pinned": entry.pinned,
    }


def divergence_of(entries: list[Entry]) -> list[dict[str, Any]]:
    """For entries that are listed oldest first. Folders whose names differ only in numbers are one run's."""
    marks: list[dict[str, Any]] = [{"diverged": None, "last_finite": False} for _ in entries]
    runs: dict[str, dict[int, Summary]] = {}
    for index, entry in enumerate(entries):
        if entry.summary is not None:
            run = "" if entry.name.startswith("step-") else re.sub(r"[0-9.]+|nan|inf", "0", entry.name)
            runs.setdefault(run, {})[index] = entry.summary
    for summaries in runs.values():
        verdicts = judge_all([*summaries.values()])
        protected = last_finite(verdicts) if any(verdicts[-1]) else set()
        for position, (index, summary) in enumerate(summaries.items()):
            verdict = verdicts[position] if any(verdicts[position]) else Divergence(summary.nan_tensors)
            marks[index] = {
                "diverged": str(verdict) or None,
                "last_finite": position in protected and not any(verdicts[position]),
            }
    return marks


def divergence_note(record: dict[str, Any]) -> Styled | None:
    if record["last_finite"]:
        return Styled("the last finite one", "green")
    return Styled(f"diverged: {record['diverged']}", "red") if record["diverged"] else None


def metrics_text(metrics: dict[str, float | None], limit: int | None = None) -> str:
    shown = [f"{name}={'nan' if value is None else f'{value:.6g}'}" for name, value in metrics.items()]
    return " ".join(shown[:limit]) + (" ..." if limit and shown[limit:] else "")


def _health(entry: Entry) -> dict[str, Any]:
    if isinstance(entry.problem, UnsupportedVersion):
        return {"status": "unsupported", "problem": str(entry.problem)}
    if isinstance(entry.problem, LinkRefused):
        return {"status": "links", "problem": str(entry.problem)}
    if entry.problem is not None:
        return {"status": "damaged", "problem": str(entry.problem)}
    if marked_damaged([entry]):
        return {"status": "damaged", "problem": "A job found it damaged. `zero-ckpt verify` names the file."}
    return {"status": "committed", "problem": None}


def _stored(summary: Summary) -> str | None:
    """The size of a compressed checkpoint's data files, and its compressor."""
    return summary.compression and f"{size(summary.stored_bytes or 0)} {summary.compression}"


def _columns(entry: Entry, sizes: int) -> list[object]:
    if (summary := entry.summary) is None:
        return [None] * (4 + sizes)
    return [
        f"{moment(summary.created):%Y-%m-%d %H:%M:%S}",
        *[size(summary.tensor_bytes), _stored(summary)][:sizes],
        summary.world_size,
        summary.engine,
        # The recorded ones first, since only a few are shown.
        metrics_text({**entry.recorded, **entry.metrics}, _METRICS_SHOWN),
    ]


def _with_pin(note: object, entry: Entry) -> object:
    if not entry.pinned:
        return note
    if isinstance(note, Styled):
        return Styled(f"pinned; {note.text}", note.style)
    return "pinned" if note is None else f"pinned; {note}"


def _note(record: dict[str, Any]) -> object:
    if record["problem"]:
        return Styled(record["problem"], "red" if record["status"] == "damaged" else "yellow")
    if note := divergence_note(record):
        return note
    if record["ranks"] is not None:
        return f"one node's part: {len(record['ranks'])} of {record['world_size']} ranks"
    return "partial" if record["partial"] else None
