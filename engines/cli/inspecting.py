"""`zero-ckpt inspect`."""

from __future__ import annotations

import argparse
import math
import reprlib
from typing import Any

from engines.catalog.entries import Entry
from engines.cli.contents import dtype_name, leaves, matcher
from engines.cli.listing import describe, metrics_text
from engines.cli.output import OK, Output, Styled, counted, moment, size
from engines.cli.places import find_one, locate, with_annotations
from engines.reader.checkpoint import Checkpoint
from engines.state.stored import Stored

_SECTIONS_SHOWN = 30
_VALUES_SHOWN = 20
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 100


def run(args: argparse.Namespace, out: Output) -> int:
    (entry,) = with_annotations([find_one(locate(args, args.path)[0], out)], args.path, args, out)
    with Checkpoint(entry.folder) as checkpoint:
        found = leaves(checkpoint, out) or {}
    own = {(v.name, v.owner): v for v in found.values() if isinstance(v, Stored) and v.owner is not None}
    stored = [*checkpoint.tensors.values(), *own.values(), *checkpoint.omitted.values()]
    tensors = [_tensor(tensor, checkpoint) for tensor in stored]
    values = {name: value for name, value in found.items() if not isinstance(value, Stored)}
    sections = _sections(tensors, [*values])
    wanted = {name: values[name] for name in filter(matcher(args.values), values)}
    matches = matcher(args.tensors)
    chosen = [tensor for tensor in tensors if any(map(matches, [tensor["name"], *tensor["aliases"]]))]
    if out.as_json:
        extra = {"file_bytes": checkpoint.file_bytes, "notes": checkpoint.notes}
        plain = {name: _as_json(value) for name, value in wanted.items()}
        out.document(describe(entry) | extra | {"sections": sections, "tensors": chosen, "values": plain})
        return OK
    out.table(None, [[Styled(label, "bold"), text] for label, text in _facts(checkpoint, entry) if text])
    _print_sections(sections, out)
    if args.values is not None or (values and args.tensors is None):
        _print_values(wanted, args.values, out)
    if args.tensors is not None:
        _print_tensors(chosen, args.tensors, out)
    return OK


def _tensor(stored: Stored, checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "name": stored.name,
        "dtype": dtype_name(stored.dtype),
        "shape": list(stored.shape),
        "bytes": 0 if stored.omitted else stored.nbytes,
        "aliases": checkpoint.aliases.get(stored.name, []),
        "rank": stored.owner,
        "omitted": stored.omitted is not None,
    }


def _sections(tensors: list[dict[str, Any]], values: list[str]) -> list[dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}

    def section(name: str) -> dict[str, Any]:
        key = name.partition("/")[0]
        return sections.setdefault(
            key, {"name": key, "tensors": 0, "elements": 0, "bytes": 0, "values": 0, "dtypes": []}
        )

    for tensor in tensors:
        if not tensor["omitted"]:
            totals = section(tensor["name"])
            totals["tensors"] += 1
            totals["elements"] += math.prod(tensor["shape"])
            totals["bytes"] += tensor["bytes"]
            totals["dtypes"] = sorted({*totals["dtypes"], tensor["dtype"]})
        for alias in tensor["aliases"]:
            section(alias)
    for name in values:
        section(name)["values"] += 1
    return sorted(sections.values(), key=lambda totals: -totals["bytes"])


def _facts(checkpoint: Checkpoint, entry: Entry) -> list[tuple[str, str]]:
    summary, writer = checkpoint.summary, checkpoint.summary.writer
    return [
        ("Checkpoint", checkpoint.path),
        ("Step", "" if summary.step is None else str(summary.step)),
        ("Saved", f"{moment(summary.created):%Y-%m-%d %H:%M:%S %z}"),
        ("By", "@".join(writer[key] for key in ("user", "host") if key in writer)),
        ("With", ", ".join(f"{key} {writer[key]}" for key in ("zero-ckpt", "torch") if key in writer)),
        ("Engine", f"{summary.engine}, on {counted(summary.world_size, 'rank')}"),
        ("Format", f"version 2, with {', '.join(summary.requires)}" if summary.requires else ""),
        ("Files", size(checkpoint.file_bytes)),
        ("Compression", _compression(checkpoint)),
        ("Metrics", metrics_text(summary.metrics)),
        ("Recorded", metrics_text(dict(entry.recorded))),
        ("Pinned", "yes" if entry.pinned else ""),
        ("Average of", _sources(checkpoint.notes.get("average", {}).get("of"))),
        ("Imported from", str(checkpoint.notes.get("model", {}).get("imported_from", ""))),
        ("Partial", "a resume leaves alone what this lacks" if summary.partial else ""),
        ("Left out", counted(len(checkpoint.omitted), "frozen tensor") if checkpoint.omitted else ""),
        ("Ranks here", ", ".join(map(str, summary.ranks or ()))),
    ]


def _compression(checkpoint: Checkpoint) -> str:
    summary = checkpoint.summary
    if summary.compression is None:
        return ""
    stored, plain = size(summary.stored_bytes or 0), size(summary.tensor_bytes)
    return f"{summary.compression}: {stored} stored, for {plain} of shared tensors"


def _sources(paths: object) -> str:
    return ", ".join(map(str, paths)) if isinstance(paths, list) else ""


def _as_json(value: Any) -> Any:
    if type(value) in (str, bool, type(None)) or (type(value) is int and value.bit_length() < 1024):
        return value
    return value if isinstance(value, float) and math.isfinite(value) else _shown(value)


def _shown(value: Any) -> str:
    # Python refuses to print very long integers in decimal.
    if isinstance(value, int) and value.bit_length() >= 1024:
        return f"an integer of {value.bit_length():,} bits"
    try:
        return _SHORT.repr(value)
    except ValueError:
        return f"a {type(value).__name__}"


def _print_values(values: dict[str, Any], pattern: str | None, out: Output) -> None:
    """Without a pattern, only those nearest to the top, where a script keeps its own."""
    out.line()
    if not values:
        out.line(f"No value matches {pattern}.")
        return
    nearest = set(sorted(values, key=lambda name: name.count("/"))[:_VALUES_SHOWN])
    shown = [name for name in values if pattern is not None or name in nearest]
    out.table(["VALUE", "IS"], [[name, _shown(values[name])] for name in shown])
    if rest := len(values) - len(shown):
        out.line(f"and {counted(rest, 'more value')}, which --values shows")


def _print_sections(sections: list[dict[str, Any]], out: Output) -> None:
    out.line()
    out.table(
        ["SECTION", "TENSORS", "ELEMENTS", "SIZE", "VALUES", "DTYPES"],
        [
            [
                s["name"],
                s["tensors"],
                f"{s['elements']:,}",
                size(s["bytes"]),
                s["values"],
                " ".join(s["dtypes"]),
            ]
            for s in sections[:_SECTIONS_SHOWN]
        ],
        right=["TENSORS", "ELEMENTS", "SIZE", "VALUES"],
    )
    if rest := sections[_SECTIONS_SHOWN:]:
        total = size(sum(section["bytes"] for section in rest))
        out.line(f"and {counted(len(rest), 'smaller section')}, of {total} in all")


def _print_tensors(tensors: list[dict[str, Any]], pattern: str, out: Output) -> None:
    def note(tensor: dict[str, Any]) -> str:
        if tensor["omitted"]:
            return "frozen, left out"
        if tensor["rank"] is not None:
            return f"rank {tensor['rank']}"
        return f"also {', '.join(tensor['aliases'])}" if tensor["aliases"] else ""

    out.line()
    if not tensors:
        out.line(f"No tensor matches {pattern}.")
        return
    out.table(
        ["TENSOR", "DTYPE", "SHAPE", "SIZE", "NOTE"],
        [[t["name"], t["dtype"], t["shape"], size(t["bytes"]), note(t)] for t in tensors],
        right=["SIZE"],
    )
