"""Fingerprints of tensors' values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import torch
import xxhash

from engines.format.regions import Region, boxes, strides
from engines.state.sharded import Piece
from engines.state.tensors import byte_view, host_bytes, is_packed, packed_range

_STEP = 1 << 20  # Elements. A few vectors of as many 64-bit integers are all the memory that this takes.
_RUNS, _RUN = 64, 64
_ODD = 0x2545F4914F6CDD1D
MODULUS = 1 << 64


def quick_fingerprints(tensors: Iterable[torch.Tensor]) -> list[int]:
    """As fast as the memory can be read. Comparable only between tensors of one dtype and kind of device."""
    found: list[int | torch.Tensor] = []
    weights: dict[torch.device, torch.Tensor] = {}
    for tensor in tensors:
        if tensor.is_cpu:
            hashed = xxhash.xxh3_64()
            for _, part in _parts(tensor):
                hashed.update(host_bytes(part))
            found.append(hashed.intdigest())
            continue
        if tensor.device not in weights:
            weights[tensor.device] = _weights(torch.arange(_STEP, device=tensor.device))
        total = torch.zeros((), dtype=torch.int64, device=tensor.device)
        for _, part in _parts(tensor):
            total.mul_(_ODD).add_((weights[tensor.device][: len(part)] * _bits(part)).sum())
        found.append(total)
    return _fetch(found)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A few thousand elements, from all over the tensor if it is packed. A small tensor is its own sample."""
    count = tensor.numel()
    if count <= _RUNS * _RUN:
        return tensor
    if not is_packed(tensor):
        return packed_range(tensor, 0, _RUNS * _RUN)
    return tensor.as_strided((_RUNS, _RUN), ((count - _RUN) // (_RUNS - 1), 1))


def additive_fingerprints(pieces: Iterable[tuple[tuple[int, ...], Piece]]) -> list[tuple[int, int]]:
    """Each piece's share of the fingerprints of its tensor, whose shape is given with it.

    One is of the values as they are, and one of the values rounded to bfloat16. However a tensor is cut, the
    shares add up to the same numbers, modulo `MODULUS`.
    """
    found: list[int | torch.Tensor] = []
    for shape, (data, box, first) in pieces:
        wide = data.is_floating_point() and data.element_size() > 1 and data.dtype != torch.bfloat16
        exact, rounded = torch.zeros(2, dtype=torch.int64, device=data.device)
        for start, values in _parts(data):
            region = Region(first + start, first + start + len(values), box)
            weights = _weights(_positions(shape, region, data.device))
            exact.add_((weights * _bits(values)).sum())
            if wide:
                rounded.add_((weights * _bits(values.bfloat16())).sum())
        found += [exact, rounded if wide else exact]
    numbers = _fetch(found)
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _parts(tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    count = tensor.numel()
    for start in range(0, count, _STEP):
        yield start, packed_range(tensor, start, min(start + _STEP, count))


def _fetch(values: list[int | torch.Tensor]) -> list[int]:
    """The host waits once for each device, however many values are on it."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for value in values:
        if isinstance(value, torch.Tensor):
            by_device.setdefault(value.device, []).append(value)
    fetched = {device: iter(torch.stack(own).cpu().tolist()) for device, own in by_device.items()}
    return [value if isinstance(value, int) else next(fetched[value.device]) % MODULUS for value in values]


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


def _weights(positions: torch.Tensor) -> torch.Tensor:
    """In place. Integers wrap around. Each weight is odd, so a change of any one element changes a sum."""
    weights = positions.add_(1).mul_(_ODD)
    weights ^= weights >> 29
    return weights.bitwise_or_(1)
