"""This rank's data files, and where in a capture's data their bytes come from."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from engines.format.regions import Region
from engines.saving.inventory import Inventory
from engines.staging.layout import FileEntry, FileLayout, lay_out
from engines.staging.snapshot import Sources
from engines.state.fence import Fence
from engines.state.forms import Form

# Up to here it is quicker to clone what has no fence, such as buffers and generators, than to wait while the
# engine starts up and copies it. On a GPU a clone needs no wait at all.
_CLONED_BYTES, _CLONED_PIECES = 1 << 20, 512
# Not every dtype has a kernel for `clone`.
_CLONED_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}

Written = Sequence[Sequence[tuple[int, Region]]]
"""For each shared tensor: the index of a region that this rank holds, and the part of it that it writes."""


class _Traits(NamedTuple):
    deferred: bool
    frozen: bool
    pieces: Sequence[int]
    """Those that are not empty."""


class _Positions(NamedTuple):
    """As `Sources`, with positions for tensors."""

    pieces: list[int]
    watched: list[int]
    watching: list[int]
    computed: list[int]


class Files:
    def __init__(self, *, incremental: bool, defers: bool) -> None:
        self._incremental, self._defers = incremental, defers
        self._made_for: tuple[object, ...] = ()
        self._laid_out_for: object = None
        self._positions: list[_Positions] = []
        self._cloned: set[int] = set()
        self.layouts: list[FileLayout] = []
        self.fences: list[Fence] = []
        """Those that must wait for the deferred files."""

    def update(self, written: Written, shared: Inventory, own: Inventory) -> None:
        """This rank writes all of its `own`."""
        if (written, shared, own) == self._made_for:
            return
        self._made_for = ()
        forms = shared.forms | own.forms
        regions = [*written, *(list(enumerate(holding.regions)) for holding in own.holdings)]
        clones = self._defers and _worth_cloning(list(itertools.compress(forms.values(), regions)))
        traits = [
            _Traits(self._defers and (clones or form.fence is not None), form.frozen, _filled(form))
            for form in forms.values()
        ]
        holdings = [*shared.holdings, *own.holdings]
        if (regions, holdings, traits) != self._laid_out_for:
            entries = [
                FileEntry(
                    name=holding.name,
                    dtype=holding.dtype,
                    shape=holding.shape,
                    region=region,
                    source=pieces[index],
                    skip=region.start - holding.regions[index].start,
                    deferred=deferred,
                    frozen=frozen,
                )
                for holding, parts, (deferred, frozen, pieces) in zip(holdings, regions, traits, strict=True)
                for index, region in parts
            ]
            self.layouts = lay_out(entries, incremental=self._incremental)
            self._laid_out_for = regions, holdings, traits
        self._cloned = set()
        self._positions = [self._locate(layout, forms) for layout in self.layouts]
        fences = {form.fence for form in forms.values() if form.fence is not None}
        self.fences = list(fences) if any(layout.deferred for layout in self.layouts) else []
        self._made_for = written, shared, own

    def _locate(self, layout: FileLayout, forms: dict[str, Form]) -> _Positions:
        found = _Positions([], [], [], [])
        for index, entry in enumerate(layout.entries):
            form = forms[entry.name]
            if form.computed is not None:
                found.pieces.append(form.computed)
                found.computed.append(index)
                continue
            found.pieces.append(form.pieces[entry.source].position)
            if layout.deferred and form.fence is None:
                self._cloned.add(found.pieces[-1])
            elif layout.deferred and form.watch is not None:
                found.watched.append(form.watch)
                found.watching.append(index)
        return found

    def sources(self, data: list[Any]) -> list[Sources]:
        """For each file. Puts the clones into `data`."""
        with torch.no_grad():
            for position in self._cloned:
                data[position] = data[position].clone()
        at = data.__getitem__
        return [
            Sources(list(map(at, pieces)), list(map(at, watched)), watching, computed)
            for pieces, watched, watching, computed in self._positions
        ]


def _filled(form: Form) -> Sequence[int]:
    if len(form.pieces) <= 1:
        return (0,)
    return [index for index, piece in enumerate(form.pieces) if piece.elements]


def _worth_cloning(written: list[Form]) -> bool:
    """Only beside fenced tensors. Otherwise `save()` is to return with all of the state staged."""
    unfenced = [form for form in written if form.fence is None]
    sizes = [piece.elements * form.dtype.itemsize for form in unfenced for piece in form.pieces]
    return (
        len(unfenced) < len(written)
        and len(sizes) <= _CLONED_PIECES
        and sum(sizes) <= _CLONED_BYTES
        and all(form.computed is None and form.dtype in _CLONED_DTYPES for form in unfenced)
    )
