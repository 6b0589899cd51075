"""A reader of format versions 1 and 2, written from docs/format.md alone. It shares no code with the library.

A tensor is (dtype, shape, bytes), a codec's value as (name, decoded node), and an object as its data.
"""

import json
import math
import re
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest as checksum

FEATURES = {"objects", "by_rank", "compression"}
PLANES = {1: [1], 2: [1, 1], 4: [2, 1, 1], 8: [4, 2, 1, 1]}


def read(folder, as_rank=None):
    """The whole checkpoint, or the state as one rank saved it."""
    folder = Path(folder)
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    first, second, _ = text.split(b"\n", 2)
    requires = manifest["summary"].get("requires", [])
    assert manifest["version"] == (2 if requires else 1) and set(requires) <= FEATURES
    assert checksum(text[text.index(b'"summary_checksum"') :]) == manifest["checksum"]
    assert (
        checksum(first[first.index(b'"version"') :] + b"\n" + second + b"\n") == manifest["summary_checksum"]
    )

    shared = {name: Tensor(dtype, shape) for name, dtype, shape, _ in manifest["tensors"]}
    ranks = []
    for rank, size, expected, _ in manifest["parts"]:
        data = (folder / f"{manifest['summary']['id']}-rank{rank:05d}.json").read_bytes()
        assert (len(data), checksum(data)) == (size, expected)
        table = json.loads(data)
        own = {name: Tensor(dtype, shape) for name, dtype, shape in table["tensors"]}
        ranks.append((table["values"], own))
        for file in table["files"]:
            data, chunk = (folder / file["name"]).read_bytes(), file["chunk"]
            if "frames" in file:
                data = plain_file(data, file["frames"], file["size"])
            assert (
                "".join(checksum(data[at : at + chunk]) for at in range(0, len(data), chunk)) == file["sums"]
            )
            for (name, start, stop, box), offset in zip(file["pieces"], file["offsets"], strict=True):
                (own.get(name) or shared[name]).put(start, stop, box, data[offset:])

    def decode(node, tensors):
        if isinstance(node, list):
            return [decode(item, tensors) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, value),) = node.items()
        match tag:
            case "dict":
                return {key: decode(item, tensors) for key, item in value.items()}
            case "pairs":
                return {decode(key, tensors): decode(item, tensors) for key, item in value}
            case "tuple":
                return tuple(decode(value, tensors))
            case "int":
                return int(value, 16)
            case "float":
                return float(value)
            case "per_rank":
                return [decode(values[value], own) for values, own in ranks]
            case "codec":
                return value[0], decode(value[1], tensors)
            case "object":
                return decode(value[2], tensors)
        assert tag in ("tensor", "variable", "parameter", "frozen_parameter")
        return tensors[value].whole() if value in tensors else "omitted"

    if as_rank is None:
        return decode(manifest["tree"], shared)
    values, own = ranks[as_rank]
    by_rank, tree = manifest.get("by_rank", {"values": [], "keys": []}), manifest["tree"]
    for path in [*by_rank["values"], *(path for path, _ in by_rank["keys"])]:
        if (label := compact(path) + "%own") in values:
            given = values[label]
            change = (lambda _, given=given: given) if path in by_rank["values"] else partial(only, given)
            tree = changed(tree, path, change)
    return decode(tree, shared | {name[:-4]: tensor for name, tensor in own.items() if name.endswith("%own")})


def plain_file(stored, frames, size):
    assert frames["compressor"] == "zstd" and sum(frames["lengths"]) == len(stored)
    coded = [stored[at : at + length] for at, length in zip(frames["starts"], frames["lengths"], strict=True)]
    assert "".join(map(checksum, coded)) == frames["sums"]
    step = frames["size"]
    return b"".join(plain_frame(frame, min(step, size - n * step)) for n, frame in enumerate(coded))


def plain_frame(frame, size):
    import zstandard

    if len(frame) == size:
        return frame
    widths, count, columns = PLANES[frame[0]], size // frame[0], []
    at = 1 + 4 * len(widths)
    for width, length in zip(widths, np.frombuffer(frame[1:at], "<u4").tolist(), strict=True):
        plane, at = frame[at : at + length], at + length
        plane = plane if length == count * width else zstandard.decompress(plane)
        columns.append(np.frombuffer(plane, np.uint8).reshape(count, width))
    return np.hstack(columns).tobytes() + frame[at:]


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def step_for(key):
    return key if isinstance(key, str) and not key.startswith("[") else compact([key])


def pairs_of(node):
    return list(node["dict"].items()) if "dict" in node else node["pairs"]


def changed(node, path, change):
    """`node`, with `change` applied to what lies at `path`. A dict's keys are within any codec or object."""
    inside = path or isinstance(change, partial)
    if inside and isinstance(node, dict) and "codec" in node:
        return {"codec": [node["codec"][0], changed(node["codec"][1], path, change)]}
    if inside and isinstance(node, dict) and "object" in node:
        return changed(node["object"][2], path, change)
    if not path:
        return change(node)
    step, *rest = path
    if isinstance(node, list):
        return [changed(item, rest, change) if str(at) == step else item for at, item in enumerate(node)]
    if "tuple" in node:
        return {"tuple": changed(node["tuple"], path, change)}
    return {"pairs": [(k, changed(v, rest, change) if step_for(k) == step else v) for k, v in pairs_of(node)]}


def only(steps, node):
    by_step = {step_for(key): (key, item) for key, item in pairs_of(node)}
    return {"pairs": [by_step[step] for step in steps]}


class Tensor:
    def __init__(self, dtype, shape):
        self.dtype, self.shape = dtype, tuple(shape)
        self.width = 1 if dtype == "bool" else max(int(re.search(r"\d+", dtype)[0]) // 8, 1)
        self.elements = np.zeros((math.prod(shape), self.width), np.uint8)
        self.times_written = np.zeros(len(self.elements), int)

    def put(self, start, stop, box, data):
        index = np.arange(len(self.elements)).reshape(self.shape)
        if box is not None:
            index = index[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))]
        index = index.ravel()[start:stop]
        self.elements[index] = np.frombuffer(data, np.uint8, len(index) * self.width).reshape(-1, self.width)
        self.times_written[index] += 1

    def whole(self):
        assert (self.times_written == 1).all()
        return self.dtype, self.shape, self.elements.tobytes()


def fingerprint(elements):
    """Of a flat array of the elements' bits, as signed integers."""
    weights = (np.arange(len(elements), dtype=np.int64) + 1) * 0x2545F4914F6CDD1D
    return f"{int((((weights ^ (weights >> 29)) | 1) * elements).sum()) % 2**64:016x}"
