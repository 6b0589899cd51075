"""`zero-ckpt diff`. It holds a bounded stretch of each checkpoint at a time."""

from __future__ import annotations

import argparse
import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from engines.cli.contents import dtype_name, leaves, matcher, tensors_only
from engines.cli.distance import Distance, same_value
from engines.cli.output import FOUND, OK, Output, counted
from engines.cli.places import find_one, locate
from engines.errors import ConfigError
from engines.reader.checkpoint import Checkpoint
from engines.state.stored import Stored

_BATCH_BYTES = 32 << 20
_ABSENT = object()
_Pair = tuple[Stored, Stored]
_short = reprlib.Repr()
_short.maxstring = _short.maxother = _short.maxlong = 60


def run(args: argparse.Namespace, out: Output) -> int:
    first, second = (find_one(place, out) for place in locate(args, args.a, args.b))
    with Checkpoint(first.folder) as a, Checkpoint(second.folder) as b:
        left, right = leaves(a, out), leaves(b, out)
        complete = left is not None and right is not None
        if left is None or right is None:
            left, right = tensors_only(a), tensors_only(b)
        both = {
            name: (left.get(name, _ABSENT), right.get(name, _ABSENT))
            for name in filter(matcher(args.match), left | right)
        }
        if args.match is not None and not both:
            raise ConfigError(f"No name matches {args.match}. `zero-ckpt inspect --tensors` lists them.")
        pairs = {_key(x, y): (x, y) for x, y in both.values() if _comparable(x, y)}
        with out.progress("Comparing") as progress:
            distances = _measure(a, b, list(pairs.values()), progress)
    differences = [
        {"name": name, "kind": kind, "a": _shown(x), "b": _shown(y)} | _figures(x, y, distances)
        for name, (x, y) in both.items()
        if (kind := _kind(x, y, distances))
    ]
    tensors = sum(isinstance(x, Stored) or isinstance(y, Stored) for x, y in both.values())
    compared = {"tensors": tensors, "values": len(both) - tensors}
    if out.as_json:
        found = {"complete": complete, "compared": compared, "differences": differences}
        out.document({"a": a.path, "b": b.path, "same": not differences} | found)
    else:
        out.line(f"A: {a.path}")
        out.line(f"B: {b.path}")
        _print(differences, compared, out)
    return FOUND if differences else OK


def _comparable(x: object, y: object) -> bool:
    return (
        isinstance(x, Stored)
        and isinstance(y, Stored)
        and x.shape == y.shape
        and not (x.omitted or y.omitted)
    )


def _key(x: Stored, y: Stored) -> tuple[object, ...]:
    """Tied weights are read once."""
    return x.name, x.owner, y.name, y.owner


def _measure(
    a: Checkpoint, b: Checkpoint, pairs: list[_Pair], progress: Callable[[int, int], None]
) -> dict[object, Distance]:
    distances: dict[object, Distance] = {_key(*pair): Distance() for pair in pairs}
    done, total = 0, sum(x.nbytes + y.nbytes for x, y in pairs)
    for pair, x, y in _stretches(a, b, pairs):
        distances[_key(*pair)].add(x, y)
        done += x.nbytes + y.nbytes
        progress(done, total)
    return distances


def _stretches(
    a: Checkpoint, b: Checkpoint, pairs: list[_Pair]
) -> Iterator[tuple[_Pair, torch.Tensor, torch.Tensor]]:
    """Large tensors come in parts. Small ones are read many at once, since each read has its own cost."""
    batches: list[list[_Pair]] = [[]]
    held = 0
    for x, y in pairs:
        nbytes, count = max(x.nbytes, y.nbytes), math.prod(x.shape)
        if nbytes > _BATCH_BYTES:
            stride = _BATCH_BYTES // (nbytes // count)
            for start in range(0, count, stride):
                stop = min(count, start + stride)
                yield (x, y), a.read_range(x, start, stop), b.read_range(y, start, stop)
            continue
        if (held := held + nbytes) > _BATCH_BYTES:
            held = nbytes
            batches.append([])
        batches[-1].append((x, y))
    for batch in batches:
        yield from zip(batch, a.read([x for x, _ in batch]), b.read([y for _, y in batch]), strict=True)


def _kind(x: Any, y: Any, distances: dict[object, Distance]) -> str | None:
    if x is _ABSENT or y is _ABSENT:
        return "only_in_b" if x is _ABSENT else "only_in_a"
    if not (isinstance(x, Stored) and isinstance(y, Stored)):
        return None if same_value(x, y) else "value"
    if x.shape != y.shape:
        return "shape"
    if x.dtype != y.dtype:
        return "dtype"
    if x.omitted or y.omitted:
        return None if x.omitted == y.omitted else "omitted"
    return "data" if distances[_key(x, y)].differing else None


def _figures(x: Any, y: Any, distances: dict[object, Distance]) -> dict[str, Any]:
    if not _comparable(x, y):
        return {}
    distance = distances[_key(x, y)]
    keys = ("differing", "non_finite", "max_abs", "relative")
    return {"elements": math.prod(x.shape)} | {key: getattr(distance, key) for key in keys}


def _shown(value: object) -> str | None:
    if isinstance(value, Stored):
        return f"{dtype_name(value.dtype)} {list(value.shape)}{' (left out)' if value.omitted else ''}"
    if isinstance(value, int) and value.bit_length() > 1000:  # Python refuses to print the longest.
        return f"an integer of {value.bit_length()} bits"
    return None if value is _ABSENT else " ".join(_short.repr(value).splitlines())


def _print(differences: list[dict[str, Any]], compared: dict[str, int], out: Output) -> None:
    def number(value: float | None) -> str | None:
        return None if value is None else f"{value:.3g}"

    def note(found: dict[str, Any]) -> str:
        said = [f"{found['non_finite']:,} not finite"] if found.get("non_finite") else []
        if found["kind"].startswith("only"):
            said.append(f"only in {found['kind'][-1].upper()}: {found['a'] or found['b']}")
        elif found["kind"] == "omitted" and found["a"] == found["b"]:
            said.append("left out of both, and their fingerprints differ")
        elif found["kind"] != "data":
            said.append(f"{found['a']} -> {found['b']}")
        return "; ".join(said)

    total = f"{counted(compared['tensors'], 'tensor')} and {counted(compared['values'], 'value')}"
    if not differences:
        out.line(f"No differences in {total}.")
        return
    out.line()
    out.table(
        ["NAME", "DIFFERING", "MAX ABS", "RELATIVE", "NOTE"],
        [
            [
                found["name"],
                f"{found['differing']:,} of {found['elements']:,}" if "elements" in found else None,
                number(found.get("max_abs")),
                number(found.get("relative")),
                note(found),
            ]
            for found in differences
        ],
        right=["DIFFERING", "MAX ABS", "RELATIVE"],
    )
    out.line(f"{counted(len(differences), 'difference')} in {total}.")
