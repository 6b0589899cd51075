"""Streams a checkpoint of ours into another library's format."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import torch

from engines.catalog.entries import list_entries, look_at
from engines.config import Size
from engines.convert.containers.files import local_path, read_json
from engines.convert.containers.lazy import Lazy, Meter, Progress, from_ranges, replaced
from engines.convert.containers.pickles import RefusedClass
from engines.convert.errors import ConversionError
from engines.convert.formats import colossalai, dcp, deepspeed, huggingface, peft, torch_file
from engines.convert.formats.interface import Export
from engines.convert.formats.saved_dicts import Source, is_optimizer, is_state_dict
from engines.convert.importing import read_source
from engines.convert.publish import publishing
from engines.errors import CheckpointWarning, ConfigError, printable
from engines.format.names import MANIFEST, parse
from engines.reader.checkpoint import Checkpoint, open_checkpoint
from engines.state.stored import Stored
from engines.storage.resolve import resolve

_WRITERS = {"hf": huggingface, "peft": peft, "torch": torch_file, "colossalai": colossalai, "dcp": dcp}
EXPORT_FORMATS = tuple(_WRITERS)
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


@dataclass(frozen=True)
class Options:
    to: str
    dtype: torch.dtype | None
    max_shard_size: int | None
    prefix: str | None
    notes: dict[str, Any]
    safetensors: bool
    sharded: bool


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    to: str,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    prefix: str | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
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
            `dcp` for the whole state.
        dtype: Cast the model's floating-point tensors, such as to `"bf16"`. By default they are as stored.
        max_shard_size: Such as `"2GB"`. By default the reading library's own.
        prefix: ColossalAI's file prefix, or Hugging Face's variant.
        config: A Hugging Face or PEFT config (a file, its folder or a dict), in place of the stored one.
        model: The top-level key of the model, where it is not `model`.
        safetensors, sharded: ColossalAI's kinds of file. By default it is given shards of `.bin`.
        storage_options: For a `checkpoint` that is a URL.
        progress: Called with the bytes done and the bytes in all.
    """
    options = checked_options(to, dtype, max_shard_size, prefix, config, safetensors, sharded)
    return export(checkpoint, local_path(out, "The output"), options, model, storage_options, progress)


def export(
    checkpoint: str | os.PathLike[str],
    out: Path,
    options: Options,
    model: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    writer, meter = _WRITERS[options.to], Meter(progress)
    whole_state = options.to in ("torch", "dcp")
    _refuse_to_damage(out)
    with _opened(checkpoint, storage_options, options.to, model) as (state, all_notes, omitted, step):
        key = _model_key(state, model)
        if options.to in ("colossalai", "peft"):
            _find_optimizer(state, options.to)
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
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        owned = colossalai.owned_unsharded if writer is colossalai and not options.sharded else writer.owned
        with publishing(out, owned(options.prefix)) as staged:
            shape = (options.max_shard_size, options.prefix, options.safetensors, options.sharded)
            writer.write(Export(state, notes, omitted.get(key, {}), staged, meter, *shape))
            files = sorted(file for file in [staged, *staged.rglob("*")] if file.is_file())
            names = tuple(out.name if file == staged else str(file.relative_to(staged)) for file in files)
            nbytes = sum(file.stat().st_size for file in files)
        meter.finish()
        return ExportResult(str(out), options.to, step, nbytes, names)


def _refuse_to_damage(out: Path) -> None:
    if (out.name == MANIFEST or parse(out.name)) and look_at(resolve(out.parent)):
        raise ConfigError(f"{out} is the name of a checkpoint's own file. Choose another path.")


def _find_optimizer(state: dict[Any, Any], to: str) -> None:
    """Put a lone optimizer under the usual key."""
    found = [key for key, value in state.items() if is_optimizer(value)]
    if "optimizer" in found:
        return
    if len(found) == 1:
        state["optimizer"] = state[found[0]]
    elif found and to == "colossalai":
        message = (
            f"The export has no optimizer: there are several, {printable(found)}, and none is 'optimizer'."
        )
        warnings.warn(message, CheckpointWarning, stacklevel=4)


class _Opened(NamedTuple):
    state: dict[Any, Any]
    notes: Mapping[str, Mapping[str, Any]]
    omitted: dict[Any, dict[str, Stored]]
    """By top-level key, the weights that `trainable_only` left out."""
    step: int | None


@contextmanager
def _opened(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None, to: str, model: str | None
) -> Iterator[_Opened]:
    location = resolve(path, storage_options)
    if not location.remote and os.path.isfile(location.path()):
        raise ConversionError(f"{location.path()} is a file. Import it, and export the result.")
    entries = [] if look_at(location) else list_entries(location)
    # Damage is an error here: an export of an older checkpoint would pass for the newest.
    if entries and entries[-1].problem is not None:
        raise entries[-1].problem
    folder = Path(location.path())
    if entries or location.remote or not (deepspeed.detect(folder) or dcp.detect(folder)):
        if not (entries or location.remote or look_at(location)):
            _refuse_named_folders(folder)
        with Checkpoint(entries[-1].folder) if entries else open_checkpoint(path, storage_options) as opened:
            yield _as_lazy(opened)
        return
    moved = model if dcp.detect(folder) and model != "model" else None
    try:
        _, imported = read_source(Source(folder, moved, None, None, to == "hf", ()))
    except RefusedClass as error:
        raise ConversionError(
            f"{error} That is an option of import: import first, and export the result."
        ) from None
    if to != "peft" and (lost := [part for part in imported.lacks if "weights" in part]):
        warnings.warn(f"{folder} lacks {'; '.join(lost)}.", CheckpointWarning, stacklevel=5)
    state = imported.state
    if moved is not None:
        # The reader has put the chosen model under the usual key.
        state[moved] = state.pop("model")
        if "source_model" in state:
            state["model"] = state.pop("source_model")
    yield _Opened(state, {"model": imported.notes}, {}, imported.step)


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
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    prefix: str | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    safetensors: bool | None = None,
    sharded: bool = True,
) -> Options:
    if to not in _WRITERS:
        raise ConfigError(f"Cannot export to {to!r}. The formats are {', '.join(_WRITERS)}.")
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
    for name, given, formats in (
        ("prefix", prefix is not None, ("hf", "colossalai")),
        ("config", config is not None, ("hf", "peft", "colossalai")),
        ("safetensors", safetensors is True, ("hf", "peft", "colossalai")),
        ("safetensors=False", safetensors is False, ("torch", "colossalai", "dcp")),
        ("sharded=False", not sharded, ("torch", "peft", "colossalai")),
    ):
        if given and to not in formats:
            raise ConfigError(f"{name} applies to {', '.join(formats)}, and not to {to}.")
    if limit is not None and (to in ("torch", "peft") or not sharded):
        message = f"max_shard_size has no effect: this export to {to} is not sharded."
        warnings.warn(message, CheckpointWarning, stacklevel=3)
    return Options(to, cast, limit, prefix, _given_notes(config, to), bool(safetensors), sharded)


def _given_notes(config: str | os.PathLike[str] | Mapping[str, Any] | None, to: str) -> dict[str, Any]:
    if config is None:
        return {}
    name, field = (peft.CONFIG, "peft_type") if to == "peft" else ("config.json", "model_type")
    beside = {}
    if not isinstance(config, Mapping):
        path = local_path(config, "config")
        if path.is_dir():
            path, beside = path / name, huggingface.read_configs(path)
        if not path.is_file():
            raise ConfigError(f"config is {path}, which does not exist.")
        config = read_json(path)
    if field not in config:
        raise ConfigError(f"config has no {field}, so it is not the {name} of a model.")
    return (
        {"peft_config": {"default": dict(config)}} if to == "peft" else {**beside, "hf_config": dict(config)}
    )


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
        if isinstance(tensor, Lazy) and huggingface.is_plain_float(tensor) and not scale:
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
            warnings.warn(f"{message} bf16 would hold them.", CheckpointWarning, stacklevel=1)

    return from_ranges(tensor.shape, dtype, read_range, in_parts=tensor.read_range is not None)
