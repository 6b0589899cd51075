"""`zero-ckpt prune`."""

from __future__ import annotations

import argparse
import contextlib
import secrets
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from engines.catalog import index
from engines.catalog.entries import Entry, list_entries
from engines.catalog.lease import Lease, LeaseHeld, check_lease, has_live_owner
from engines.catalog.pins import Pinned
from engines.catalog.retention import Retention, annotated, is_full, marked_damaged, remove
from engines.cli.listing import describe, divergence_note, divergence_of
from engines.cli.output import FAILED, FOUND, OK, Output, Styled, counted, size
from engines.cli.places import find_all, require_folder, storage_options
from engines.config import CheckpointConfig, KeepBest, load_config
from engines.errors import CheckpointError, ConfigError, CorruptCheckpoint, DirectoryInUse
from engines.storage.location import Location
from engines.storage.resolve import is_url, resolve


def run(args: argparse.Namespace, out: Output) -> int:
    config = _config(args)
    path = config.directory if args.path is None else args.path
    if path is None:
        raise ConfigError("Name the directory, or give a --config that has checkpoint.directory.")
    place = resolve(
        path,
        storage_options(args, config.storage_options if is_url(path) else None),
        follow_links=args.follow_links or config.follow_links,
        timeout=None,
    )
    require_folder(place)
    best = config.keep_best
    by_metric = (best.metric, best.mode == "max", best.count, best.pending) if best else ()
    rules = Retention(config.keep_last, config.keep_every, *by_metric)
    if rules.keeps_all:
        raise ConfigError(
            "No rule says what to keep. Give --keep-last, --keep-every, --keep-best or --config."
        )
    _check(place, rules, out)
    with contextlib.ExitStack() as stack:
        job = secrets.token_hex(4)
        leased = args.dry_run or not place.names() or _lease(place, job, config.timeout, stack)
        entries = annotated(list_entries(place), place)
        unsound = marked_damaged(entries) if args.no_verify else _verified(entries, rules, out)
        expired = rules.expired(entries, unsound)
        if expired and not args.dry_run:
            index.forget(place)
        stuck, pinned = set(), set()
        for entry in () if args.dry_run else expired:
            if not leased and entry is not expired[0]:  # A removal may have made room.
                leased = _lease(place, job, config.timeout, stack)
            if leased:
                check_lease(place, job)
            try:
                remove(entry, place)
            except Pinned:
                pinned.add(entry.name)
            except (OSError, CheckpointError) as error:
                out.warn(f"{entry.name} cannot be removed, and stays: {error}")
                stuck.add(entry.name)
    gone = {entry.name for entry in expired} - stuck - pinned
    entries = [replace(entry, pinned=entry.pinned or entry.name in pinned) for entry in entries]
    damaged = {e.name for e in entries if e.id in unsound or isinstance(e.problem, CorruptCheckpoint)}
    if out.as_json:
        records = [
            describe(entry) | {"damaged": entry.name in damaged} | marks
            for entry, marks in zip(entries, divergence_of(entries), strict=True)
        ]
        removed, kept = ([r for r in records if (r["name"] in gone) is which] for which in (True, False))
        out.document({"directory": place.path(), "dry_run": args.dry_run, "removed": removed, "kept": kept})
    else:
        _print(entries, gone, damaged, args.dry_run, out)
    return FAILED if stuck else FOUND if damaged - gone else OK


def _config(args: argparse.Namespace) -> CheckpointConfig:
    config = load_config(args.config, training=False).checkpoint
    keys = _given(keep_last=args.keep_last, keep_every=args.keep_every)
    if best := _given(
        metric=args.keep_best, mode=args.best_mode, count=args.best_count, pending=args.best_pending
    ):
        if args.keep_best is None and config.keep_best is None:
            raise ConfigError("--best-mode, --best-count and --best-pending need --keep-best METRIC.")
        same_metric = config.keep_best and args.keep_best in (None, config.keep_best.metric)
        keys["keep_best"] = best = (dict(config.keep_best or ()) if same_metric else {}) | best
        if "mode" not in best:
            try:
                KeepBest.model_validate(args.keep_best)
            except ValidationError:
                raise ConfigError(
                    f"Say which {args.keep_best} is best, with --best-mode min or max."
                ) from None
    return load_config(config, checkpoint=keys).checkpoint


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _check(place: Location, rules: Retention, out: Output) -> None:
    """Refuse what would remove more than was meant, or would do nothing without saying so."""
    entries = annotated(list_entries(place), place)
    summaries = [entry.summary for entry in entries if entry.summary]
    if not summaries and any(entry.summary for entry in find_all(place, out)):
        raise ConfigError(
            f"{place.path()} is not a Checkpointer's directory, and prune removes only step-N folders in one."
        )
    if any(summary.ranks is not None for summary in summaries):
        raise ConfigError(
            f"{place.path()} holds one node's parts, and this node cannot tell which checkpoints are whole. "
            "Set the keep rules in the job, which prunes on every node."
        )
    metrics = {name for entry in entries for name, value in entry.metrics.items() if value is not None}
    if summaries and rules.best_metric is not None and rules.best_metric not in metrics:
        raise ConfigError(
            f'No checkpoint has the metric "{rules.best_metric}", so nothing was removed. '
            f"They have: {', '.join(sorted(metrics)) or 'none'}."
        )


def _lease(place: Location, job: str, timeout: float, stack: contextlib.ExitStack) -> bool:
    """False on a disk that has no room for the lease. No job could take it there either."""
    try:
        stack.callback(Lease(place, job, timeout).release)
    except LeaseHeld as error:
        raise DirectoryInUse(f"{error.writer}, so nothing was removed. Prune once it has ended.") from None
    except OSError as error:
        if not is_full(error) or has_live_owner(place):
            raise
        return False
    return True


def _verified(entries: list[Entry], rules: Retention, out: Output) -> set[str]:
    """The damaged saves. Each checkpoint that others would go in favour of is read first."""
    unsound, sound = marked_damaged(entries), set[str]()
    displacing = replace(rules, keep_last=rules.keep_last or 1, keep_every=None, best_pending=0)
    unpinned = [replace(entry, pinned=False) for entry in entries]
    while rules.expired(entries, unsound):
        from engines.cli.verifying import check

        passed = {entry.id for entry in displacing.expired(unpinned, unsound)} | unsound | sound
        entry = next((e for e in reversed(entries) if e.summary and e.id not in passed), None)
        if entry is None or entry.id is None:
            break
        status, problem, _ = check(entry, f"Verifying {entry.name}", out)
        if status == "sound":
            sound.add(entry.id)
        elif status == "damaged":
            out.warn(f"{entry.name} does not count as kept. {problem}")
            unsound.add(entry.id)
        else:
            raise problem or CheckpointError(f"{entry.folder.path()} was removed meanwhile. Try again.")
    return unsound


def _print(entries: list[Entry], gone: set[str], damaged: set[str], dry_run: bool, out: Output) -> None:
    verb = "would remove" if dry_run else "removed"
    if entries:
        out.table(
            ["CHECKPOINT", "SIZE", "ACTION", "NOTE"],
            [
                [
                    entry.name,
                    entry.summary and size(entry.summary.tensor_bytes),
                    Styled(verb, "yellow") if entry.name in gone else "keep" if dry_run else "kept",
                    Styled("damaged", "red")
                    if entry.name in damaged
                    else entry.problem or divergence_note(marks) or ("pinned" if entry.pinned else None),
                ]
                for entry, marks in zip(entries, divergence_of(entries), strict=True)
            ],
            right=["SIZE"],
        )
    total = size(sum(entry.summary.tensor_bytes for entry in entries if entry.summary and entry.name in gone))
    out.line(f"{verb.capitalize()} {len(gone)} of {counted(len(entries), 'checkpoint')} ({total}).")
