"""The element types of the format, under torch's names."""

from __future__ import annotations

from typing import NamedTuple


class ElementType(NamedTuple):
    size: int
    code: str | None
    """Its name in a safetensors header. Without one, the header describes the data as bytes."""


DTYPES: dict[str, ElementType] = {
    "bool": ElementType(1, "BOOL"),
    **{f"int{bits}": ElementType(bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": ElementType(bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": ElementType(bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    "bfloat16": ElementType(2, "BF16"),
    "complex32": ElementType(4, None),
    "complex64": ElementType(8, "C64"),
    "complex128": ElementType(16, None),
    "float8_e4m3fn": ElementType(1, "F8_E4M3"),
    "float8_e5m2": ElementType(1, "F8_E5M2"),
    "float8_e4m3fnuz": ElementType(1, None),
    "float8_e5m2fnuz": ElementType(1, None),
    "float8_e8m0fnu": ElementType(1, None),
    "float4_e2m1fn_x2": ElementType(1, None),
}
