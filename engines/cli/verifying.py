"""`zero-ckpt verify`."""

from __future__ import annotations

import argparse
from typing import NamedTuple

from engines.catalog.entries import Entry, is_gone
from engines.cli.listing import describe
from engines.cli.output import FAILED, FOUND, OK, Output, Styled, counted, size
from engines.cli.places import find_some, locate
from engines.errors import CheckpointError, CheckpointNotFound, CorruptCheckpoint, UnsupportedVersion
from engines.reader.checkpoint import Checkpoint

_STYLES = {"sound": "green", "damaged": "red"}


class Verdict(NamedTuple):
    status: str
    """sound, damaged, unsupported, unreadable, or gone if a running job removed it meanwhile."""
    problem: CheckpointError | None = None
    file_bytes: int = 0


def run(args: argparse.Namespace, out: Output) -> int:
    entries = [entry for place in locate(args, *args.paths) for entry in find_some(place, out)]
    verdicts = [
        (entry, check(entry, f"{entry.name} ({number}/{len(entries)})", out))
        for number, entry in enumerate(entries, 1)
    ]
    statuses = [verdict.status for _, verdict in verdicts]
    if out.as_json:
        records = [
            describe(entry)
            | {
                "status": status,
                "problem": problem and str(problem),
                "file": getattr(problem, "path", None),
                "bytes_checked": file_bytes,
            }
            for entry, (status, problem, file_bytes) in verdicts
        ]
        out.document({"checkpoints": records})
    else:
        out.table(
            ["CHECKPOINT", "STATUS", "CHECKED", "NOTE"],
            [
                [
                    entry.name if len(args.paths) == 1 else entry.folder.path(),
                    Styled(status, _STYLES.get(status, "yellow")),
                    size(file_bytes) if status == "sound" else None,
                    problem or ("only this node's part" if entry.summary and entry.summary.ranks else None),
                ]
                for entry, (status, problem, file_bytes) in verdicts
            ],
            right=["CHECKED"],
        )
        tally = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
        out.line(f"{counted(len(entries), 'checkpoint')}: {tally}.")
    if "damaged" in statuses:
        return FOUND
    return OK if set(statuses) - {"gone"} == {"sound"} else FAILED


def check(entry: Entry, label: str, out: Output) -> Verdict:
    if entry.problem is not None:
        return _failed(entry.problem)
    try:
        with out.progress(label) as progress, Checkpoint(entry.folder) as checkpoint:
            checkpoint.verify(progress)
    except (CorruptCheckpoint, CheckpointNotFound) as error:
        return Verdict("gone") if is_gone(entry) else _failed(error)
    except CheckpointError as error:
        return _failed(error)
    return Verdict("sound", None, checkpoint.file_bytes)


def _failed(error: CheckpointError) -> Verdict:
    if isinstance(error, CorruptCheckpoint):
        return Verdict("damaged", error)
    return Verdict("unsupported" if isinstance(error, UnsupportedVersion) else "unreadable", error)
