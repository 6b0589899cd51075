"""Random edits to a checkpoint's JSON, to the bytes of that JSON, and to its data files."""

import copy

from engines.format.dtypes import DTYPES
from tests.engines.faults.forgery import Forgery, Raw

_NUMBERS = [
    0,
    1,
    2,
    3,
    -1,
    64,
    65536,
    1 << 20,
    1 << 27,
    1 << 31,
    1 << 36,
    1 << 47,
    (1 << 63) - 1,
    1 << 63,
    1 << 70,
]
_TEXTS = [
    "",
    ".",
    "../x",
    "/dev/zero",
    "\0",
    "\x1b[2J\u202e",
    "\ud800",
    "x" * 5000,
    "cuda",
    "meta",
    "|O",
    "V0",
]
_TEXTS += ["1e999999", "f" * 3000, "nan", "<U1000000000", *DTYPES]
_OTHERS = [None, True, 0.5, 1e308, float("nan"), [], {}, [[]], [0] * 70, [1 << 20] * 3, [1 << 40, 0]]
_OTHERS += [Raw("[" * depth + "]" * depth) for depth in (95, 400, 5000)]
_TAGS = ["tensor", "parameter", "variable", "dict", "pairs", "tuple", "int", "float", "per_rank", "codec"]
_TAGS += ["object"]
_TEXTS += ["[", "[]", "[1]", "grid%own", "grid%copy", "by_rank", "frames", "zstd"]


def _slots(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _slots(node[key])


def _edit(rng, forgery):
    document = rng.choice([forgery.manifest, forgery.manifest, rng.choice(forgery.tables)])
    section = rng.choice([*document, *(["tree"] * 4 if "tree" in document else ["files"])])
    slots = [(document, section), *_slots(document[section])] if section in document else []
    if not slots:
        return
    parent, key = rng.choice(slots)
    old, (donor, at), roll = parent[key], rng.choice(slots), rng.random()
    alike = [node[name] for node, name in slots if type(node[name]) is type(old)]
    if roll < 0.25:
        parent[key] = copy.deepcopy(rng.choice(alike))
    elif roll < 0.6 and type(old) is int:
        parent[key] = rng.choice(
            [old + 1, old - 1, old * 2, old + 4, rng.choice(_NUMBERS), rng.choice(_NUMBERS)]
        )
    elif roll < 0.6 and type(old) is str:
        parent[key] = rng.choice(_TEXTS)
    elif roll < 0.68 and len(parent) > (parent is document):
        del parent[key]
    elif roll < 0.76 and isinstance(parent, list):
        parent[key:key] = [copy.deepcopy(old) for _ in range(rng.choice([1, 1, 50]))]
    elif roll < 0.76:
        parent[rng.choice(_TAGS + _TEXTS)] = parent.pop(key)
    elif roll < 0.84:
        parent[key] = copy.deepcopy(donor[at])
    elif roll < 0.9:
        parent[key] = {rng.choice(_TAGS): old}
    else:
        parent[key] = copy.deepcopy(rng.choice(rng.choice([_NUMBERS, _TEXTS, _OTHERS])))


def _garble(rng, data, within=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, source = rng.randrange(within or len(data) or 1), rng.randrange(len(data) or 1)
        count = rng.choice([1, 1, 4, 8, 40])
        if within or rng.random() < 0.5:
            data[at : at + count] = rng.choice(
                [rng.randbytes(count), b"\xff" * count, b"9" * count, bytes(count)]
            )
        else:
            data[at : at + rng.choice([0, count])] = data[source : source + rng.choice([0, count])]
    return bytes(data)


def write_mutant(rng, files, folder):
    """Nineteen in twenty have their checksums mended."""
    forgery, roll, target = Forgery(files), rng.random(), None
    if roll < 0.15:
        name = rng.choice(list(forgery.data))
        data = forgery.data[name]
        header = 8 + int.from_bytes(data[:8], "little") if name.endswith("safetensors") else 1024
        header = 32 if name.endswith("frames") else header
        forgery.replace_data(name, _garble(rng, data, rng.choice([header, len(data), len(data)])))
    elif roll < 0.25:
        target = rng.choice(["summary", "body", "body", ".json"])
    elif roll < 0.95:
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            _edit(rng, forgery)
    forgery.write(folder, lambda name, data: _garble(rng, data) if target and name.endswith(target) else data)
    if roll >= 0.95:
        file = folder / rng.choice(["manifest.json", *files])
        file.write_bytes(_garble(rng, file.read_bytes(), rng.choice([None, 120])))
