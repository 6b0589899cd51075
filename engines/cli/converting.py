"""`zero-ckpt import` and `zero-ckpt export`."""

from __future__ import annotations

import argparse
import dataclasses

from engines.cli.output import OK, Output, counted, size
from engines.cli.places import storage_options
from engines.convert import export_checkpoint, import_checkpoint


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
