"""`zero-ckpt import`, `export` and `average`."""

from __future__ import annotations

import argparse
import dataclasses

from engines.cli.output import OK, Output, counted, size
from engines.cli.places import storage_options
from engines.convert import export_checkpoint, import_checkpoint
from engines.convert.averaging import average_checkpoints
from engines.errors import ConfigError


def run_import(args: argparse.Namespace, out: Output) -> int:
    with out.progress("Importing") as progress:
        result = import_checkpoint(
            args.source,
            args.path,
            step=args.step,
            model=args.model,
            optimizer=args.optimizer,
            prefix=args.prefix,
            weights_only=args.weights_only,
            ignore_classes=args.ignore_class,
            storage_options=storage_options(args),
            progress=progress,
        )
    if out.as_json:
        out.document(dataclasses.asdict(result))
    else:
        out.line(f"Imported step {result.step} ({result.format}, {size(result.nbytes)}) to {result.path}")
    return OK


def run_export(args: argparse.Namespace, out: Output) -> int:
    with out.progress("Exporting") as progress:
        result = export_checkpoint(
            args.path,
            args.out,
            to=args.to,
            dtype=args.dtype,
            max_shard_size=args.max_shard_size,
            prefix=args.prefix,
            config=args.config,
            model=args.model,
            safetensors=args.safetensors,
            sharded=not args.unsharded,
            keys=args.keys,
            tokenizer=args.tokenizer,
            merge_lora=args.merge_lora,
            base=args.base,
            follow_links=args.follow_links,
            storage_options=storage_options(args),
            progress=progress,
        )
    if out.as_json:
        out.document(dataclasses.asdict(result))
    else:
        what = "the checkpoint" if result.step is None else f"step {result.step}"
        written = f"{result.format}, {counted(len(result.files), 'file')}, {size(result.nbytes)}"
        out.line(f"Exported {what} ({written}) to {result.path}")
    return OK


def run_average(args: argparse.Namespace, out: Output) -> int:
    if (args.best is None) != (args.best_count is None) or (args.best_mode and args.best is None):
        raise ConfigError("--best METRIC and --best-count N go together, and --best-mode needs both.")
    best = {"metric": args.best, "count": args.best_count} | (
        {"mode": args.best_mode} if args.best_mode else {}
    )
    with out.progress("Averaging") as progress:
        result = average_checkpoints(
            args.paths,
            args.out,
            steps=args.steps,
            last=args.last,
            best=None if args.best is None else best,
            model=args.model,
            keep=args.keep,
            storage_options=storage_options(args),
            follow_links=args.follow_links,
            progress=progress,
        )
    if out.as_json:
        out.document(dataclasses.asdict(result))
        return OK
    sources = ", ".join(source.rstrip("/").rpartition("/")[2] for source in result.sources)
    out.line(f"Averaged {sources} ({size(result.nbytes)}) to {result.path}")
    if result.from_newest:
        count = counted(len(result.from_newest), "integer or boolean tensor")
        out.line(f"From the newest: {count}, such as {result.from_newest[0]}")
    if result.left_out:
        out.line(f"Left out: {', '.join(result.left_out)}")
    return OK
