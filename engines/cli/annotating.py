"""`zero-ckpt pin`, `unpin` and `record`. They import no torch."""

from __future__ import annotations

import argparse

from engines.cli.listing import metrics_text
from engines.cli.output import OK, Output
from engines.cli.places import storage_options
from engines.errors import ConfigError
from engines.runs.finding import Found, find
from engines.runs.pinning import pin_entry, unpin_all
from engines.runs.recording import checked_metrics, record_for


def run_pin(args: argparse.Namespace, out: Output) -> int:
    found = _find(args, or_newest=True)
    entry = pin_entry(found.directory, found.newest())
    if out.as_json:
        out.document({"path": entry.folder.path(), "step": entry.step, "id": entry.id, "pinned": True})
    else:
        out.line(f"Pinned {entry.folder.path()}")
    return OK


def run_unpin(args: argparse.Namespace, out: Output) -> int:
    found = _find(args)
    entry, was_pinned = found.newest(), unpin_all(found)
    path = entry.folder.path()
    if out.as_json:
        out.document(
            {"path": path, "step": entry.step, "id": entry.id, "pinned": False, "changed": was_pinned}
        )
    else:
        out.line(f"Unpinned {path}" if was_pinned else f"{path} was not pinned.")
    return OK


def run_record(args: argparse.Namespace, out: Output) -> int:
    given = {}
    for text in args.metrics:
        name, _, value = text.rpartition("=")
        try:
            given[name] = float(value)
        except ValueError:
            raise ConfigError(f"A metric is NAME=NUMBER, such as val_loss=0.3, and {text} is not.") from None
    found, metrics = _find(args), checked_metrics(given)
    kept = record_for(found, metrics)
    path = found.newest().folder.path() if kept else None
    if out.as_json:
        out.document({"path": path, "step": found.step, "metrics": metrics, "pruned": not kept})
    else:
        out.line(f"Recorded {metrics_text(metrics)} for {path or f'step {found.step}'}")
    return OK


def _find(args: argparse.Namespace, *, or_newest: bool = False) -> Found:
    return find(
        args.path, args.step, storage_options(args), follow_links=args.follow_links, or_newest=or_newest
    )
