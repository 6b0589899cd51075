"""Finding the elements of a weight that the user has edited, which are those that are not the rounded master.

Only contents can tell: a write through `.data` moves no version counter. To *merge* is to put those elements
into the master, or into a copy of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from zero_core import torch_private
from zero_core.sharding.slot import Slot

# In elements, to fit the host's caches.
_RUN = 2**18
# In bytes of master weights. Work on a block takes up to 11/4 of this in temporary device memory, or 46 MB.
_BLOCK = 16 * 2**20


def merge_on_host(master: torch.Tensor, weight: torch.Tensor) -> None:
    for run, edited in _edited_runs(master, weight):
        torch.where(edited, weight[run].to(master.dtype), master[run], out=master[run])


def merged_on_host(master: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The master itself if nothing was edited, or else a merged copy."""
    if next(_edited_runs(master, weight), None) is None:
        return master
    merge_on_host(merged := master.clone(), weight)
    return merged


def _edited_runs(master: torch.Tensor, weight: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    for start in range(0, master.numel(), _RUN):
        run = slice(start, start + _RUN)
        rounded, narrow = master[run].to(weight.dtype), weight[run]
        # NumPy compares several times faster than torch.equal does, and words faster than bytes.
        unit = "u1" if rounded.nbytes % 8 else "u8"
        if (
            rounded.view(torch.uint8).numpy().view(unit) != narrow.view(torch.uint8).numpy().view(unit)
        ).any():
            yield run, rounded != narrow


def merge_on_device(slots: Sequence[Slot]) -> None:
    """Merges whether or not there is any edit, since to ask would make the host wait."""
    for block in _blocks(slots):
        merged = block.merged(in_place=True)
        if len(block.pieces) > 1:
            torch_private.foreach_copy([piece.master for piece in block.pieces], block.split(merged))


def edited_on_device(slots: Sequence[Slot]) -> list[Slot]:
    """Those that have an edit, or share a block with one. The host waits for the device once."""
    if not (blocks := _blocks(slots)):
        return []
    flags = torch.stack([block.has_edit() for block in blocks]).tolist()
    edited = {piece.slot for block, flag in zip(blocks, flags, strict=True) if flag for piece in block.pieces}
    return [slot for slot in slots if slot in edited]


def copy_merged_from_device(targets: Mapping[Slot, torch.Tensor]) -> None:
    """Queue copies to pinned `targets`, and leave the masters alone."""

    def copy(block: _Block) -> None:
        for piece, merged in zip(block.pieces, block.split(block.merged(in_place=False)), strict=True):
            targets[piece.slot][piece.start :][: len(merged)].copy_(merged, non_blocking=True)

    for block in _blocks(list(targets)):
        copy(block)


class _Piece(NamedTuple):
    slot: Slot
    start: int
    master: torch.Tensor
    weight: torch.Tensor


class _Block(NamedTuple):
    """Pieces that are laid end to end, so that the kernels do not grow in number with the parameters."""

    pieces: list[_Piece]

    def has_edit(self) -> torch.Tensor:
        rounded = self._masters().to(self.pieces[0].weight.dtype)
        return (rounded != self._weights()).any()

    def merged(self, *, in_place: bool) -> torch.Tensor:
        """With `in_place`, a lone piece's master is written."""
        masters, weights = self._masters(), self._weights()
        edited = masters.to(weights.dtype) != weights
        out = masters if in_place or len(self.pieces) > 1 else None
        return torch.where(edited, weights.to(masters.dtype), masters, out=out)

    def split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return list(flat.split_with_sizes([len(piece.master) for piece in self.pieces]))

    def _masters(self) -> torch.Tensor:
        return _joined([piece.master for piece in self.pieces])

    def _weights(self) -> torch.Tensor:
        return _joined([piece.weight for piece in self.pieces])


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _blocks(slots: Sequence[Slot]) -> list[_Block]:
    blocks: list[_Block] = []
    filling: dict[Hashable, _Block] = {}
    room: dict[Hashable, int] = defaultdict(int)
    for piece in _pieces(slots):
        size, kind = piece.master.nbytes, (piece.master.dtype, piece.weight.dtype)
        if size >= _BLOCK // 2:
            # Joining it would cost more in memory traffic than it saves in launches.
            blocks.append(_Block([piece]))
            continue
        if size > room[kind]:
            filling[kind], room[kind] = _Block([]), _BLOCK
            blocks.append(filling[kind])
        filling[kind].pieces.append(piece)
        room[kind] -= size
    return blocks


def _pieces(slots: Sequence[Slot]) -> Iterator[_Piece]:
    for slot in slots:
        master, weight = slot.values, slot.weight
        most = _BLOCK // master.itemsize
        if 0 < len(master) <= most:
            yield _Piece(slot, 0, master, weight)
            continue
        for start in range(0, len(master), most):
            yield _Piece(slot, start, master[start : start + most], weight[start : start + most])
