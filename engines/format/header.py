"""The header that makes a data file a safetensors file. Our own reader goes by the piece table instead."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

from engines.format.dtypes import DTYPES
from engines.format.regions import Region

_DATA_ALIGNMENT = 64
_quote = json.encoder.encode_basestring_ascii


def piece_label(name: str, region: Region) -> str:
    """The name, inside a data file, of a piece that is not a whole tensor."""
    label = name
    if region.box is not None:
        label += "[" + ",".join(f"{at}:{at + size}" for at, size in zip(*region.box, strict=True)) + "]"
    return f"{label}[{region.start}:{region.stop}]"


def safetensors_header(entries: Iterable[tuple[str, str, Sequence[int], int]]) -> bytes:
    """`entries` are the label, dtype, shape and byte count of each piece, in the file's order."""
    fields, offset = ['"__metadata__":{"format":"pt"}'], 0
    for label, dtype, shape, size in entries:
        code = DTYPES[dtype].code
        described = f'"{code}","shape":{list(shape)}' if code else f'"U8","shape":[{size}]'
        fields.append(f'{_quote(label)}:{{"dtype":{described},"data_offsets":[{offset},{offset + size}]}}')
        offset += size
    text = ("{" + ",".join(fields) + "}").encode()
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
