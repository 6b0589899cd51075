"""Working out the mean of open checkpoints, and writing it.

It has the newest one's tree, cut down to the chosen entries, so ties, notes and left-out frozen weights carry
over as they are. Tensors are read by flat ranges, whichever ranks wrote them, and written as they are read.
"""

from __future__ import annotations

import math
import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from engines.catalog import index
from engines.catalog.entries import list_entries, look_at
from engines.catalog.lease import has_live_owner
from engines.catalog.leftovers import sweep_folder
from engines.commit.spec import FolderGroup, SaveSpec
from engines.commit.transaction import Transaction
from engines.convert.containers.lazy import Progress, raw_bytes
from engines.convert.errors import ConversionError
from engines.errors import CheckpointError, printable
from engines.format import features, manifest, names, table
from engines.format.documents import dump
from engines.format.manifest import Manifest, Summary
from engines.format.regions import Region
from engines.format.tree import children, mapping, tensor_names
from engines.reader.checkpoint import Checkpoint
from engines.runs.copying import Target
from engines.runtime.control import Abandoned
from engines.saving.tickets import writer_details
from engines.staging.layout import FileEntry, FileLayout, lay_out
from engines.state import tokenizers
from engines.state.stored import Stored
from engines.state.tensors import DTYPE_NAMES
from engines.storage.retry import DEFAULT_TIMEOUT
from engines.torch_private import EXTRA_STATE_KEY

_ELEMENTS = 1 << 21
"""Of each tensor, this many are in memory at a time."""
_MODEL_KEY = re.compile(r"model(_[0-9]+)?|state_dict|module")
_NOTE = "average"


class _Tensor(NamedTuple):
    entry: FileEntry
    dtype: torch.dtype
    copies: list[tuple[Checkpoint, Stored]]
    """Oldest first. Of a tensor that is only kept, the newest alone."""


class AverageWriter:
    def __init__(self, opened: list[Checkpoint], newest: Manifest, model: list[str], keep: list[str]) -> None:
        self._opened, self._newest, self._where = opened, newest, opened[-1].path
        top = children(newest.tree, ())
        usual = [key for key in top if _MODEL_KEY.fullmatch(key)]
        self._keys = model or usual
        self.left_out: list[str] = []
        if absent := [key for key in (*model, *keep) if key not in top]:
            raise ConversionError(f'{self._where} has no "{absent[0]}". It has: {printable(", ".join(top))}.')
        if self._keys:
            tokenizer = [key for key in top if newest.notes.get(key, {}).get(tokenizers.KEY) is True]
            nodes = {key: top[key] for key in top if key in (*self._keys, *keep, *tokenizer)}
            self.left_out = [key for key in top if key not in nodes]
            self._tree, weights = mapping([*nodes.items()]), [top[key] for key in self._keys]
        elif all(type(node) is dict and len([*tensor_names(node)]) == 1 for node in top.values()):
            self._tree, weights = newest.tree, [newest.tree]  # It is one state dict.
        else:
            raise ConversionError(
                f"Say which entries of {self._where} are weights, with model= (--model). It has: "
                f"{printable(', '.join(top))}."
            )
        if b'{"per_rank":' in dump(self._tree):
            raise ConversionError(
                f"What is to be averaged or kept of {self._where} has PerRank state, which belongs to no "
                "one model. Choose other keys."
            )
        self._weights = set(tensor_names(weights))
        if not self._weights:
            raise ConversionError(f"{self._where} has no tensor under {', '.join(self._keys) or 'any key'}.")
        self._used = set(tensor_names(self._tree))
        self._tensors = self._match()
        self.nbytes = sum(tensor.entry.size for tensor in self._tensors.values())
        self.from_newest: list[str] = []
        self.not_finite: list[str] = []

    def _match(self) -> dict[str, _Tensor]:
        newest, known = self._opened[-1], list(map(_by_any_name, self._opened))
        for checkpoint, own in zip(self._opened, known, strict=True):
            theirs = {name for name in own if not self._keys or name.partition("/")[0] in self._keys}
            if odd := sorted((theirs - known[-1].keys()) | (self._weights - own.keys())):
                raise ConversionError(
                    f"{checkpoint.path} and {self._where} are not of one model: only one of them has "
                    f"{printable(', '.join(odd))}."
                )
            for name in sorted(theirs | self._weights):
                if problem := _misfit(own[name], known[-1][name], tied=own[known[-1][name].name]):
                    raise ConversionError(
                        f"{checkpoint.path} and {self._where} cannot be averaged: "
                        f"{printable(name)} {problem}."
                    )
        tensors = {}
        for name, stored in newest.tensors.items():
            if name in self._used:
                copies = [(checkpoint, own[name]) for checkpoint, own in zip(self._opened, known, strict=True)
                          if name in self._weights or checkpoint is newest]  # fmt: skip
                dtype = stored.dtype
                for _, other in copies:
                    dtype = torch.promote_types(dtype, other.dtype) if other.dtype != dtype else dtype
                region = Region(0, math.prod(stored.shape))
                entry = FileEntry(
                    name,
                    DTYPE_NAMES[dtype],
                    stored.shape,
                    region,
                    source=0,
                    skip=0,
                    deferred=False,
                    frozen=False,
                )
                tensors[name] = _Tensor(entry, dtype, copies)
        return tensors

    def write(self, target: Target, progress: Progress | None) -> None:
        layouts = lay_out([tensor.entry for tensor in self._tensors.values()], incremental=False)
        spec, done = self._spec(target, layouts), 0
        try:
            with Transaction(spec) as transaction:
                for layout in layouts:
                    with transaction.create(layout.spec).stream() as file:
                        file.write(layout.header)
                        for entry in layout.entries:
                            for part in self._parts(self._tensors[entry.name]):
                                done += file.write(raw_bytes(part))
                                if progress is not None:
                                    progress(done, self.nbytes)
                transaction.commit()
        except Abandoned as error:
            # A transaction reports whatever goes wrong as its own failure.
            if isinstance(error.__cause__, CheckpointError) or not isinstance(
                error.__cause__, Exception | None
            ):
                raise error.__cause__ from None
            raise error.failure.error("the average") from error.__cause__

    def _parts(self, tensor: _Tensor) -> Iterator[torch.Tensor]:
        name, count = tensor.entry.name, tensor.entry.region.stop
        for start in range(0, count, _ELEMENTS):
            stop = min(start + _ELEMENTS, count)
            parts = (source.read_range(stored, start, stop) for source, stored in reversed(tensor.copies))
            newest = next(parts)
            if len(tensor.copies) > 1 and _is_continuous(tensor.dtype):
                total = newest.to(torch.complex128 if tensor.dtype.is_complex else torch.float64)
                for part in parts:
                    total += part
                newest = total.div_(len(tensor.copies)).to(tensor.dtype)
                if name not in self.not_finite and _is_spoiled(total, tensor, start):
                    self.not_finite.append(name)
            elif name not in self.from_newest and any(raw_bytes(p) != raw_bytes(newest) for p in parts):
                if _is_quantized(name, tensor.dtype):
                    raise ConversionError(
                        f"{printable(name)} is {tensor.dtype} and differs between the checkpoints. Quantized "
                        "weights cannot be averaged. Average the checkpoints from before the quantization."
                    )
                self.from_newest.append(name)
            yield newest

    def _spec(self, target: Target, layouts: list[FileLayout]) -> SaveSpec:
        newest, used = self._newest, self._used
        kept = children(self._tree, ()).keys()
        notes = {key: dict(note) for key, note in newest.notes.items() if key in kept or not self._keys}
        notes[_NOTE] = notes.get(_NOTE, {}) | {"of": [checkpoint.path for checkpoint in self._opened]}
        # As with an import, a resume then goes on without an optimizer, but not without a weight.
        if partial := "model" in self._keys:
            earlier = notes.get("model", {})
            notes["model"] = {"lacks_weights": False, **earlier, "imported_from": _NOTE}
        entries = [tensor.entry for tensor in self._tensors.values()]
        body = manifest.encode_body(
            manifest.encode_index(
                tensors=[(entry.name, entry.dtype, entry.shape, at) for at, entry in enumerate(entries)],
                spans=[[(0, 0, entry.region.stop)] for entry in entries],
                aliases={
                    name: [other for other in others if other.partition("/")[0] in kept]
                    for name, others in newest.aliases.items()
                    if name in used
                },
            ),
            omitted=[each for each in newest.omitted if each[0] in used],
            notes=notes,
            tree=self._tree,
        )
        summary = Summary(
            id=names.save_id(_make_room(target), secrets.token_hex(4)),
            step=newest.summary.step if target.step is None else target.step,
            created=time.time(),
            engine=_NOTE,
            world_size=1,
            tensor_bytes=self.nbytes,
            writer=writer_details(),
            partial=partial,
        )
        if features.OBJECTS in newest.summary.requires and re.search(
            rb'\{"(object":|codec":\["builtin)', body
        ):
            summary = replace(summary, requires=(features.OBJECTS,))
        return SaveSpec(
            id=summary.id,
            rank=0,
            site=FolderGroup(target.folder, coordinator=0, size=1, peers={}, shared_by_all=True, job=None),
            folder_name="",
            files=[layout.spec for layout in layouts],
            per_rank=table.encode_per_rank(tensors=[], values={}),
            summary=summary,
            body=body,
            timeout=DEFAULT_TIMEOUT,
        )


def _by_any_name(checkpoint: Checkpoint) -> dict[str, Stored]:
    return {
        name: stored
        for first, stored in (*checkpoint.tensors.items(), *checkpoint.omitted.items())
        for name in (first, *checkpoint.aliases.get(first, ()))
    }


def _misfit(one: Stored, newest: Stored, *, tied: Stored) -> str | None:
    """`tied` is what the older checkpoint has under the name that the newest stores this tensor by."""
    if one.shape != newest.shape:
        return f"has the shapes {list(one.shape)} and {list(newest.shape)}"
    if one.dtype != newest.dtype and not (_is_continuous(one.dtype) and _is_continuous(newest.dtype)):
        return f"is {one.dtype} in one and {newest.dtype} in the other"
    if one is not tied:
        return "is tied in only one of them"
    if (one.omitted is None) != (newest.omitted is None):
        return "was left out of only one of them by trainable_only"
    if (
        one.omitted
        and newest.omitted
        and one.omitted[one.dtype != newest.dtype] != (newest.omitted[one.dtype != newest.dtype])
    ):
        return "is a frozen weight that trainable_only left out, and is not the same in both"
    return None


def _is_spoiled(mean: torch.Tensor, tensor: _Tensor, start: int) -> bool:
    """An inf that all the sources have, as in a mask, is by design."""
    if mean.sum().isfinite():
        return False
    parts = (source.read_range(stored, start, start + len(mean)) for source, stored in tensor.copies)
    return bool(mean.isnan().any()) or any(not part.isinf().equal(mean.isinf()) for part in parts)


def _is_continuous(dtype: torch.dtype) -> bool:
    """One-byte floats are quantized, and mean nothing without their scales."""
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def _is_quantized(name: str, dtype: torch.dtype) -> bool:
    if dtype == torch.bool or EXTRA_STATE_KEY in name:
        return False
    return dtype.itemsize == 1 or "weight" in name.rpartition(".")[2]


def _make_room(target: Target) -> int:
    """The average's sequence number. It replaces nothing, and is never what a run would resume from."""
    directory, folder = target.directory, target.folder
    if look_at(folder) is not None:
        raise ConversionError(
            f"{folder.path()} holds a checkpoint already. Choose another place, or remove it."
        )
    entries = [] if target.step is None else list_entries(directory)
    if any(not entry.summary or entry.summary.engine != _NOTE for entry in entries) or (
        target.step is not None and has_live_owner(directory)
    ):
        raise ConversionError(
            f"{directory.path()} is a run's directory, and the run would resume from the average, which has "
            "no optimizer. Give the average a directory of its own."
        )
    sweep_folder(folder, owned=False)
    if entries:
        index.forget(directory)
    return max((entry.sequence for entry in entries), default=0) + 1
