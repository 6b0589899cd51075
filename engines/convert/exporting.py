"""Streams a checkpoint of ours into another library's format."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import torch

from engines.catalog.entries import list_entries, look_at
from engines.config import Size
from engines.convert.containers.files import local_path
from engines.convert.containers.lazy import Lazy, Meter, Progress, from_ranges, replaced
from engines.convert.containers.pickles import RefusedClass
from engines.convert.errors import ConversionError
from engines.convert.formats.interface import (
    Export,
    Exporter,
    ExportOptions,
    GivenConfig,
    Source,
    is_state_dict,
)
from engines.convert.importing import read_source
from engines.convert.publish import publishing
from engines.convert.registry import detects, exporters, importers, load_exporter
from engines.errors import ConfigError, printable, warn
from engines.format.names import MANIFEST, parse
from engines.reader.checkpoint import Checkpoint, open_checkpoint
from engines.state.stored import Stored
from engines.storage.resolve import resolve

_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.float32: ("float32", "fp32", "float"),
        torch.bfloat16: ("bfloat16", "bf16"),
        torch.float16: ("float16", "fp16", "half"),
        torch.float64: ("float64", "fp64", "double"),
    }.items()
    for name in names
}


@dataclass(frozen=True)
class ExportResult:
    path: str
    format: str
    step: int | None
    nbytes: int
    files: tuple[str, ...]
    """The files that were written, relative to `path`, or its own name where it is one file."""


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    to: str,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    prefix: str | None = None,
    config: GivenConfig | None = None,
    model: str | None = None,
    safetensors: bool | None = None,
    sharded: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    """Write a checkpoint, or a directory's newest, at the local path `out`, where it appears whole.

    A DeepSpeed or DCP folder serves as the checkpoint too, with no import first.

    Args:
        to: `hf` or `peft` for the weights, `colossalai` for weights and optimizer, `torch` (one file) or
            `dcp` for the whole state, or a format that an add-on has installed.
        dtype: Cast the model's floating-point tensors, such as to `"bf16"`. By default they are as stored.
        max_shard_size: Such as `"2GB"`. By default the reading library's own.
        prefix: ColossalAI's file prefix, or Hugging Face's variant.
        config: A Hugging Face or PEFT config (a file, its folder or a dict), in place of the stored one.
        model: The top-level key of the model, where it is not `model`.
        safetensors, sharded: ColossalAI's kinds of file. By default it is given shards of `.bin`.
        storage_options: For a `checkpoint` that is a URL.
        progress: Called with the bytes done and the bytes in all.
    """
    options = checked_options(
        to,
        dtype=dtype,
        max_shard_size=max_shard_size,
        prefix=prefix,
        config=config,
        safetensors=safetensors,
        sharded=sharded,
    )
    path = local_path(out, "The output")
    return export(checkpoint, path, options, model=model, storage_options=storage_options, progress=progress)


def export(
    checkpoint: str | os.PathLike[str],
    out: Path,
    options: ExportOptions,
    *,
    model: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    exporter, meter = load_exporter(options.to), Meter(progress)
    whole_state = exporter.holds == "whole state"
    _refuse_to_damage(out)
    with _opened(checkpoint, storage_options, exporter, model) as (state, all_notes, omitted, step):
        key = _model_key(state, model)
        notes = {**all_notes.get(key, {}), **options.notes}
        if key is not None:
            state[key if whole_state else "model"] = _cast(state[key], options.dtype)
        elif is_state_dict(state):
            state = _cast(state, options.dtype) if whole_state else {"model": _cast(state, options.dtype)}
        elif options.dtype is not None:
            raise ConfigError(
                "dtype applies to the model, and none was found. Name it with model= (--model)."
            )
        if whole_state and (lacking := [name for names in omitted.values() for name in names]):
            message = (
                f"The checkpoint was saved with trainable_only, and lacks {printable(', '.join(lacking))}."
            )
            warn(message)
        owned = exporter.owned(options) if exporter.owned else ""
        with publishing(out, None if exporter.one_file else owned) as staged:
            exporter.write(
                Export(
                    state=state,
                    notes=notes,
                    omitted=omitted.get(key, {}),
                    out=staged,
                    options=options,
                    meter=meter,
                )
            )
            files = sorted(file for file in [staged, *staged.rglob("*")] if file.is_file())
            names = tuple(out.name if file == staged else str(file.relative_to(staged)) for file in files)
            nbytes = sum(file.stat().st_size for file in files)
        meter.finish()
        return ExportResult(str(out), options.to, step, nbytes, names)


def _refuse_to_damage(out: Path) -> None:
    if (out.name == MANIFEST or parse(out.name)) and look_at(resolve(out.parent)):
        raise ConfigError(f"{out} is the name of a checkpoint's own file. Choose another path.")


class _Opened(NamedTuple):
    state: dict[Any, Any]
    notes: Mapping[str, Mapping[str, Any]]
    omitted: dict[Any, dict[str, Stored]]
    """By top-level key, the weights that `trainable_only` left out."""
    step: int | None


@contextmanager
def _opened(
    path: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None,
    exporter: Exporter,
    model: str | None,
) -> Iterator[_Opened]:
    location = resolve(path, storage_options)
    if not location.remote and os.path.isfile(location.path()):
        raise ConversionError(f"{location.path()} is a file. Import it, and export the result.")
    entries = [] if (own := look_at(location)) else list_entries(location)
    # Damage is an error here: an export of an older checkpoint would pass for the newest.
    if entries and entries[-1].problem is not None:
        raise entries[-1].problem
    folder = Path(location.path())
    if not (entries or own or location.remote):
        for name, importer in importers().items():
            if importer.exportable and detects(name, importer, Source(path=folder)):
                yield _foreign(
                    folder, exporter, model if "model" in importer.options and model != "model" else None
                )
                return
        _refuse_named_folders(folder)
    with Checkpoint(entries[-1].folder) if entries else open_checkpoint(path, storage_options) as opened:
        yield _as_lazy(opened)


def _foreign(folder: Path, exporter: Exporter, moved: str | None) -> _Opened:
    try:
        _, imported = read_source(Source(path=folder, model=moved, weights_only=exporter.holds == "weights"))
    except RefusedClass as error:
        raise ConversionError(
            f"{error} That is an option of import: import first, and export the result."
        ) from None
    if exporter.holds != "adapters" and (lost := [part for part in imported.lacks if "weights" in part]):
        warn(f"{folder} lacks {'; '.join(lost)}.")
    state = imported.state
    if moved is not None:
        # The reader has put the chosen model under the usual key.
        state[moved] = state.pop("model")
        if "source_model" in state:
            state["model"] = state.pop("source_model")
    return _Opened(state, {"model": imported.notes}, {}, imported.step)


def _refuse_named_folders(directory: Path) -> None:
    """A trainer names its checkpoints itself, and the one to release may be the best and not the last."""
    if found := sorted(directory.glob(f"*/{MANIFEST}"), key=os.path.getmtime):
        newest = printable(found[-1].parent)
        raise ConversionError(f"{directory} is a folder of checkpoints. Give one of them, such as {newest}.")


def _as_lazy(opened: Checkpoint) -> _Opened:
    tree, tensors = opened.tree(), dict[tuple[str, int | None], Lazy]()
    if not isinstance(tree, dict):
        raise ConversionError(f"The checkpoint holds a {type(tree).__name__}, not a dict of state.")
    omitted: dict[Any, dict[str, Stored]] = {}
    for name, stored in opened.omitted.items():
        key, _, rest = name.partition("/")
        omitted.setdefault(key, {})[rest] = stored

    def lazy(stored: Stored) -> Lazy:
        def read_range(start: int, out: torch.Tensor) -> None:
            out.copy_(opened.read_range(stored, start, start + len(out)))

        made = Lazy(stored.shape, stored.dtype, lambda: opened.read(stored).detach(), read_range)
        return tensors.setdefault((stored.name, stored.owner), made)

    return _Opened(replaced(tree, Stored, lazy), opened.notes, omitted, opened.summary.step)


def checked_options(
    to: str,
    *,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    prefix: str | None = None,
    config: GivenConfig | None = None,
    safetensors: bool | None = None,
    sharded: bool = True,
) -> ExportOptions:
    exporter = load_exporter(to)
    cast = None if dtype is None else _DTYPES.get(str(dtype).lower().removeprefix("torch."))
    if dtype is not None and cast is None:
        raise ConfigError(f"dtype is {dtype!r}, but must be one of fp32, bf16, fp16 and fp64.")
    try:
        limit = None if max_shard_size is None else pydantic.TypeAdapter(Size).validate_python(max_shard_size)
    except pydantic.ValidationError:
        raise ConfigError(
            f'max_shard_size is {max_shard_size!r}, but must be a size such as "2GB".'
        ) from None
    if prefix is not None and not re.fullmatch(r"[\w-]+(\.[\w-]+)*", prefix):
        raise ConfigError(f"prefix is {prefix!r}, but must be part of a file name, such as ema.")
    given = {
        "prefix": prefix is not None,
        "config": config is not None,
        "safetensors": safetensors is True,
        "safetensors=False": safetensors is False,
        "sharded=False": not sharded,
    }
    for option in given:
        if given[option] and not _heeds(exporter, option):
            others = [name for name, other in exporters().items() if _heeds(other, option)]
            raise ConfigError(f"{option} applies to {', '.join(others)}, and not to {to}.")
    if limit is not None and not (sharded and _heeds(exporter, "max_shard_size")):
        message = f"max_shard_size has no effect: this export to {to} is not sharded."
        warn(message)
    notes = exporter.read_config(config) if config is not None and exporter.read_config else {}
    return ExportOptions(
        to=to,
        dtype=cast,
        max_shard_size=limit,
        prefix=prefix,
        notes=notes,
        safetensors=bool(safetensors),
        sharded=sharded,
    )


def _heeds(exporter: Exporter, option: str) -> bool:
    return exporter.read_config is not None if option == "config" else option in exporter.options


def _model_key(state: dict[Any, Any], chosen: str | None) -> Any:
    found = [key for key, value in state.items() if is_state_dict(value) and key != "rng"]
    if chosen is not None and chosen not in found:
        raise ConfigError(
            f"The checkpoint has no model under {chosen!r}. Its keys are {printable(list(state))}."
        )
    return chosen or ("model" if "model" in found else found[0] if len(found) == 1 else None)


def _cast(model: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    casts: dict[int, Lazy] = {}
    for key, tensor in model.items():
        # bitsandbytes keeps its fp32 scales under the quantized weight's key, or as SCB.
        scale = key.rpartition(".")[0] in model or key.endswith(".SCB")
        if isinstance(tensor, Lazy) and tensor.is_plain_float and not scale:
            casts.setdefault(id(tensor), tensor if dtype in (None, tensor.dtype) else _as(dtype, key, tensor))
    return {key: casts.get(id(value), value) for key, value in model.items()}


def _as(dtype: Any, key: str, tensor: Lazy) -> Lazy:
    def read_range(start: int, out: torch.Tensor) -> None:
        stored = torch.empty(len(out), dtype=tensor.dtype)
        tensor.fill(start, stored)
        out.copy_(stored)
        risky = dtype == torch.float16 and len(out) and max(map(abs, out.aminmax())) == torch.inf
        if risky and (out.isinf() & stored.isfinite()).any():
            message = f"{printable(key)} has values beyond the range of fp16, which become infinite."
            warn(f"{message} bf16 would hold them.")

    return from_ranges(tensor.shape, dtype, read_range, in_parts=tensor.read_range is not None)
