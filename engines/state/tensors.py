"""Reaching a tensor's elements and bytes, whatever its dtype and strides."""

from __future__ import annotations

import ctypes
import math

import torch

from engines.format.dtypes import DTYPES
from engines.format.regions import Box, split_range

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
NO_MEMORY = "it has no memory of its own: its storage was freed, or it is a subclass that wraps other tensors"
UNINITIALISED = "a lazy module has not made its tensors yet; run one forward pass first"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is simply its elements in row-major order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def lacks_memory(tensor: torch.Tensor) -> bool:
    """True of a freed storage and of a subclass that wraps other tensors. A raw copy would crash on it."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a packed CPU tensor, which must outlive the view."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a packed tensor, on its own device."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def box_view(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))]


def copy_elements(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_`, also for dtypes that torch has no kernel for, and keeping every bit where the dtypes agree."""
    bits = _INTEGERS.get(source.element_size())
    lazy = source.is_conj() or source.is_neg() or target.is_conj() or target.is_neg()
    if bits is not None and target.dtype == source.dtype and not lazy:
        target, source = target.view(bits), source.view(bits)
    target.copy_(source, non_blocking=target.is_cuda or source.is_cuda)


def packed_range(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """Elements `start` to `stop` as a packed vector: a view if possible, else a copy of just those."""
    if is_packed(tensor):
        return tensor.as_strided((stop - start,), (1,), tensor.storage_offset() + start)
    vector, at = torch.empty(stop - start, dtype=tensor.dtype, device=tensor.device), 0
    for box in split_range(tensor.shape, start, stop):
        count = math.prod(box.sizes)
        copy_elements(vector[at : at + count].view(box.sizes), box_view(tensor, box))
        at += count
    return vector
