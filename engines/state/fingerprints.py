"""Fingerprints of tensors' values."""

from __future__ import annotations

import math

import torch
import xxhash

from engines.format.regions import Region, boxes, strides
from engines.state.sharded import Piece
from engines.state.tensors import byte_view, host_bytes, packed_range

_STEP = 1 << 20
_ODD = 0x2545F4914F6CDD1D
MODULUS = 1 << 64


def quick_fingerprint(tensor: torch.Tensor) -> int:
    """As fast as the memory can be read. Comparable only between tensors of one dtype and kind of device."""
    total, count = xxhash.xxh3_64(), tensor.numel()
    sums = []
    for start in range(0, count, 4 * _STEP):
        part = packed_range(tensor, start, min(start + 4 * _STEP, count))
        if part.is_cpu:
            total.update(host_bytes(part))
        else:
            words = byte_view(part).view(torch.int16 if part.element_size() > 1 else torch.uint8)
            sums.append(_weighted_sum(words, torch.arange(len(words), device=part.device)))
    if sums:
        total.update(str(torch.stack(sums).tolist()).encode())
    return total.intdigest()


def additive_fingerprints(shape: tuple[int, ...], piece: Piece) -> tuple[int, int]:
    """A piece's share of its tensor's fingerprints: of the values as they are, and rounded to bfloat16.

    However a tensor is cut, the shares add up to the same numbers, modulo `MODULUS`.
    """
    exact = rounded = 0
    count = piece.data.numel()
    for start in range(0, count, _STEP):
        stop = min(start + _STEP, count)
        values = packed_range(piece.data, start, stop)
        region = Region(piece.start + start, piece.start + stop, piece.box)
        positions = _positions(shape, region, values.device)
        bits = _bits(values)
        share = int(_weighted_sum(bits, positions))
        exact += share
        wide = values.is_floating_point() and values.element_size() > 1 and values.dtype != torch.bfloat16
        rounded += int(_weighted_sum(_bits(values.bfloat16()), positions)) if wide else share
    return exact % MODULUS, rounded % MODULUS


def _bits(values: torch.Tensor) -> torch.Tensor:
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    words = byte_view(values).view(kinds.get(values.element_size(), torch.int64))
    return words if len(words) == len(values) else words[::2] * _ODD + words[1::2]


def _positions(shape: tuple[int, ...], region: Region, device: torch.device) -> torch.Tensor:
    if region.box is None:
        return torch.arange(region.start, region.stop, device=device)
    parts = []
    for box, _ in boxes(shape, region):
        index = torch.zeros((), dtype=torch.int64, device=device)
        for at, size, step in zip(*box, strides(shape), strict=True):
            index = index.unsqueeze(-1) + torch.arange(at, at + size, device=device) * step
        parts.append(index.reshape(math.prod(box.sizes)))
    return torch.cat(parts)


def _weighted_sum(bits: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Integers wrap around. Each weight is odd, so a change of any one element changes the sum."""
    weights = (positions + 1) * _ODD
    weights ^= weights >> 29
    return (weights.bitwise_or_(1).mul_(bits)).sum()
