"""Detects a foreign checkpoint's format, and streams it into a checkpoint of ours."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engines.catalog.entries import Entry, list_entries
from engines.checkpointer.front import Checkpointer
from engines.convert.containers.files import local_path, parsing
from engines.convert.containers.lazy import Lazy, Meter, Progress, held, leaves, replaced
from engines.convert.containers.values import without_records
from engines.convert.errors import ConversionError
from engines.convert.formats.interface import (
    Imported,
    Importer,
    Source,
    is_optimizer,
    is_state_dict,
)
from engines.convert.formats.saved_dicts import renamed_optimizer
from engines.convert.registry import detects, importers
from engines.errors import (
    CheckpointError,
    CheckpointNotFound,
    ConfigError,
    SaveFailed,
    printable,
    warn,
)
from engines.format.names import MANIFEST, parse
from engines.reader.checkpoint import Checkpoint
from engines.state import tokenizers
from engines.state.sharded import Computed
from engines.storage.location import Location
from engines.storage.resolve import resolve
from engines.torch_private import WRAPPER_KEY_PARTS

_LARGE_TENSOR = 160 << 20
_UNUSED = "unused_weights"


@dataclass(frozen=True)
class ImportResult:
    """What `import_checkpoint` made, and what the source lacked."""

    path: str
    """The new checkpoint's folder."""
    format: str
    step: int
    nbytes: int
    lacks: tuple[str, ...]
    """What a resume will leave as it is."""
    remarks: tuple[str, ...]


def import_checkpoint(
    source: str | os.PathLike[str],
    directory: str | os.PathLike[str],
    *,
    step: int | None = None,
    model: str | os.PathLike[str] | None = None,
    optimizer: str | os.PathLike[str] | None = None,
    prefix: str | None = None,
    weights_only: bool = False,
    ignore_classes: Collection[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> ImportResult:
    """Write another library's checkpoint into `directory` as its newest, for `resume()` to pick up.

    No code from the source is run. What the source lacks is said in one warning.

    Args:
        step: The step to record. By default the source's, or else its optimizer's, or else 0.
        model, optimizer: Which file or folder (ColossalAI) or which key (torch.save, DCP) holds each.
        prefix: ColossalAI's file prefix, or Hugging Face's variant.
        weights_only: Import the model alone.
        ignore_classes: Dotted names of pickled classes whose values are left out in place of being refused.
        storage_options: For a `directory` that is a URL.
        progress: Called with the bytes done and the bytes in all.
    """
    if step is not None and (type(step) is not int or step < 0):
        raise ConfigError(f"step must be a whole number from 0 up, not {step!r}.")
    if weights_only and optimizer is not None:
        raise ConfigError("weights_only leaves the optimizer out, so it cannot go with optimizer=.")
    classes = [ignore_classes] if isinstance(ignore_classes, str) else list(ignore_classes)
    options = Source(
        path=local_path(source, "The source"),
        model=None if model is None else os.fspath(model),
        optimizer=None if optimizer is None else os.fspath(optimizer),
        prefix=prefix,
        weights_only=weights_only,
        ignore_classes=classes,
    )
    with options.resources:
        return _import(options, directory, step=step, storage_options=storage_options, progress=progress)


def _import(
    options: Source,
    directory: str | os.PathLike[str],
    *,
    step: int | None,
    storage_options: Mapping[str, Any] | None,
    progress: Progress | None,
) -> ImportResult:
    kind, imported = read_source(options)
    if imported.unused:
        imported.state[_UNUSED] = imported.unused
        imported.remarks.append(
            f"The model's class has no use for {printable(', '.join(imported.unused), 1000)}, "
            f'which are kept under "{_UNUSED}".'
        )
    step = (imported.step or 0) if step is None else step
    sizes = [tensor.nbytes for tensor in set(leaves(imported.state))]
    nbytes = sum(sizes)
    # Several threads have two or three tensors in memory at a time.
    writer = {"type": "fast", "io_threads": 1} if max(sizes, default=0) > _LARGE_TENSOR else "fast"
    # Whether a resume may leave weights as they are. An importer that knows which ones lists them itself.
    lacks_weights = any("weights" in part.replace("master weights", "") for part in imported.lacks)
    of_model = {"lacks_weights": lacks_weights, **imported.notes, "imported_from": kind}
    notes = imported.all_notes() | {"model": of_model}
    location = resolve(directory, storage_options)
    if not location.remote and os.path.isfile(location.path()):
        raise ConfigError(f"{location.path()} is a file, and an import writes into a directory.")
    _refuse_to_replace(location, step)
    meter = Meter(progress)
    meter.expect(nbytes)
    with (
        _removed_on_failure(location),
        _as_computed(imported.state, meter) as state,
        Checkpointer(
            directory, collective=False, writer=writer, storage_options=storage_options
        ) as checkpointer,
    ):
        path = checkpointer.save(step, state, notes=notes, partial=True).path
    meter.finish()
    said = f"{options.path} lacks: {'; '.join(imported.lacks)}. A resume leaves these as they are."
    warn(" ".join([said, *imported.remarks]))
    return ImportResult(path, kind, step, nbytes, tuple(imported.lacks), tuple(imported.remarks))


def _refuse_to_replace(directory: Location, step: int) -> None:
    for entry in list_entries(directory):
        if entry.step == step and not _is_import(entry):
            raise ConversionError(
                f"{entry.folder.path()} is a checkpoint of step {step} already, and the import would replace "
                "it. Choose another directory, or another step with step= (--step)."
            )


def _is_import(entry: Entry) -> bool:
    """Training may save with `partial=True` too."""
    if not (entry.summary and entry.summary.partial):
        return False
    with Checkpoint(entry.folder) as checkpoint:
        return "imported_from" in checkpoint.notes.get("model", {})


@contextmanager
def _removed_on_failure(directory: Location) -> Iterator[None]:
    path = Path(directory.path()).absolute()
    new = [] if directory.remote else [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for folder in new:
                folder.rmdir()
        raise


@contextmanager
def _as_computed(state: dict[Any, Any], meter: Meter) -> Iterator[dict[Any, Any]]:
    """A save reports whatever goes wrong as its own failure, but damage in the source is not that."""
    damage: list[CheckpointError] = []

    def read(tensor: Lazy) -> torch.Tensor:
        try:
            return meter.read(tensor)
        except CheckpointError as error:
            damage.append(error)
            raise

    try:
        yield replaced(state, Lazy, lambda t: Computed(t.shape, t.dtype, functools.partial(read, t)))
    except SaveFailed:
        if damage:
            raise damage[0] from None
        raise


def read_source(source: Source) -> tuple[str, Imported]:
    """The format's name, and the state in this library's layout. No large tensor is read yet."""
    if source.path.is_file() and source.optimizer is not None and source.model is None:
        # A model's file, with its optimizer in another.
        places = (source.path.parent / source.optimizer, Path(source.optimizer))
        if any(place.exists() for place in places):
            source = dataclasses.replace(source, path=source.path.parent, model=source.path.name)
    with parsing(source.path, "a checkpoint"):
        kind, importer = _detect(source)
    for option in ("model", "optimizer", "prefix"):
        if getattr(source, option) is not None and option not in importer.options:
            raise ConfigError(
                f"{source.path} is {importer.what}, to which the option {option} does not apply."
            )
    with parsing(source.path, f"a {kind} checkpoint"):
        imported = importer.read(source)
        if not isinstance(imported.state.get("model"), dict):
            raise ConversionError(
                f'The format "{kind}" gave no dict of weights under "model" for {source.path}.'
            )
        imported.state = replaced(imported.state, torch.Tensor | Computed, held)
        _name_plainly(imported.state)
        if imported.step is None:
            imported.step = _optimizer_step(imported.state.get("optimizer"))
        if source.weights_only:
            imported.state = {"model": imported.state["model"]}
        dropped: list[str] = []
        imported.state = without_records(imported.state, dropped)
        if files := tokenizers.files_in(source.path):
            imported.tokenizer_key = (
                "source_tokenizer" if tokenizers.KEY in imported.state else tokenizers.KEY
            )
            imported.state[imported.tokenizer_key] = replaced(files, torch.Tensor, held)
    if dropped:
        kinds = "Ignored classes, and NumPy values other than numbers,"
        imported.remarks.append(f"{kinds} are left out: {printable(', '.join(dropped))}.")
    if imported.step is None:
        imported.remarks.append("It records no step, so 0 stands in unless step= (--step) is given.")
    usual = {"optimizer": "an optimizer", "scheduler": "a scheduler"}
    imported.lacks += [text for key, text in usual.items() if key not in imported.state]
    imported.lacks += ["random generator state", "the loader's position"]
    return kind, imported


def _detect(source: Source) -> tuple[str, Importer]:
    path = source.path
    if not path.exists():
        raise CheckpointNotFound(f"{path} does not exist.")
    if any(path.glob(f"step-*/{MANIFEST}")) or any(parse(file.name) for file in path.glob("*")):
        raise ConversionError(f"{path} is in this library's format already. Resume from it, or export it.")
    known = importers()
    for name, importer in known.items():
        if detects(name, importer, source):
            return name, importer
    if runs := sorted(path.glob("checkpoint-*/")):
        raise ConversionError(
            f"{path} is a folder of checkpoints. Give one as the source, such as {runs[-1]}."
        )
    raise CheckpointNotFound(
        f"{path} holds no checkpoint of a known format ({', '.join(sorted(known))}). "
        f"It holds: {printable(', '.join(sorted(os.listdir(path)))) or 'nothing'}."
    )


def _name_plainly(state: dict[Any, Any]) -> None:
    """Use the keys of the unwrapped models, and parameters' names wherever an optimizer has them."""
    outer = {}
    for key, model in state.items():
        if key == "model" or (re.fullmatch(r"model_[0-9]+", str(key)) and is_state_dict(model)):
            outer[key] = "module." if all(_unwrapped(name).startswith("module.") for name in model) else ""
            state[key] = {_unwrapped(name).removeprefix(outer[key]): value for name, value in model.items()}
            if len(state[key]) != len(model):
                raise ConversionError(
                    f"Two of the {key}'s keys are the same once the names of wrappers are removed."
                )
    for key, optimizer in state.items():
        if (match := re.fullmatch(r"optimizer(_[0-9]+|)", str(key))) and is_optimizer(optimizer):
            owner = f"model{match[1]}" if f"model{match[1]}" in outer else "model"
            state[key] = _by_plain_names(optimizer, state[owner], outer[owner])


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPER_KEY_PARTS)


def _by_plain_names(optimizer: dict[str, Any], model: dict[str, Any], outer: str) -> dict[str, Any]:
    groups, names = optimizer["param_groups"], {}
    if all("param_names" in group for group in groups):
        names = {
            n: name for group in groups for n, name in zip(group["params"], group["param_names"], strict=True)
        }
        plain = {_unwrapped(name).removeprefix(outer) for name in names.values()}
        # Groups made from submodules' named_parameters() have names that are not the model's.
        if len(plain & model.keys()) != len(names):
            names = {}

    def rename(key: Any) -> Any:
        key = names.get(key, key)
        return _unwrapped(key).removeprefix(outer) if isinstance(key, str) else key

    return renamed_optimizer(optimizer, rename)


def _optimizer_step(optimizer: Any) -> int | None:
    if not is_optimizer(optimizer):
        return None
    holders = [*optimizer["state"].values(), *optimizer["param_groups"]]
    steps = [holder["step"] for holder in holders if isinstance(holder, dict) and "step" in holder]
    counts = [step.compute().max() if isinstance(step, Lazy) else step for step in steps if step is not None]
    return max(map(int, counts), default=None)
