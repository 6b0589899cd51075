"""The header that makes a data file a safetensors file. Our own reader goes by the piece table instead."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence

from engines.format.dtypes import DTYPES
from engines.format.regions import Region

_DATA_CODES = {name: kind.code for name, kind in DTYPES.items() if kind.code}
ALL_CODES = _DATA_CODES | {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
"""Also the newer names that safetensors has. Our own data files describe those types as bytes."""
_DATA_ALIGNMENT = 64
_quote = json.encoder.encode_basestring_ascii


def piece_label(name: str, region: Region) -> str:
    """The name, inside a data file, of a piece that is not a whole tensor."""
    label = name
    if region.box is not None:
        label += "[" + ",".join(f"{at}:{at + size}" for at, size in zip(*region.box, strict=True)) + "]"
    return f"{label}[{region.start}:{region.stop}]"


def safetensors_header(
    entries: Iterable[tuple[str, str, Sequence[int], int]],
    *,
    codes: Mapping[str, str] = _DATA_CODES,
    metadata: Mapping[str, str] | None = None,
) -> bytes:
    """`entries` are the label, dtype, shape and byte count of each piece, in the file's order."""
    about = json.dumps({"format": "pt", **(metadata or {})}, separators=(",", ":"))
    fields, offset = [f'"__metadata__":{about}'], 0
    for label, dtype, shape, size in entries:
        code = codes.get(dtype)
        described = f'"{code}","shape":{list(shape)}' if code else f'"U8","shape":[{size}]'
        fields.append(f'{_quote(label)}:{{"dtype":{described},"data_offsets":[{offset},{offset + size}]}}')
        offset += size
    text = ("{" + ",".join(fields) + "}").encode()
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
