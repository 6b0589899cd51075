"""`zero-ckpt copy`. It imports no torch."""

from __future__ import annotations

import argparse
import dataclasses

from engines.cli.output import OK, Output, counted, size
from engines.cli.places import storage_options
from engines.runs.copying import copy_checkpoint


def run(args: argparse.Namespace, out: Output) -> int:
    for_out = argparse.Namespace(storage_from=args.out_storage_from, storage_option=args.out_storage_option)
    with out.progress("Copying") as progress:
        result = copy_checkpoint(
            args.path,
            args.out,
            step=args.step,
            compression=args.compression,
            storage_options=storage_options(args),
            out_storage_options=storage_options(for_out) or None,
            follow_links=args.follow_links,
            progress=progress,
        )
    if out.as_json:
        out.document(dataclasses.asdict(result))
        return OK
    amounts = f"{size(result.nbytes)} written"
    amounts += f", {size(result.reused_bytes)} there already" if result.reused_bytes else ""
    out.line(f"Copied {result.source} to {result.path} ({amounts})")
    if result.missing_ranks:
        others = counted(len(result.missing_ranks), "more rank")
        out.line(f"That was one node's part. The copy commits once the other nodes have added {others}.")
    return OK
