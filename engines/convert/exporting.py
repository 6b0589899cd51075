"""Streams a checkpoint of ours into another library's format."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import pydantic
import torch

from engines.catalog.entries import look_at
from engines.config import Size
from engines.convert.containers.lazy import Lazy, Meter, Progress, from_ranges, held, raw_bytes
from engines.convert.errors import ConversionError
from engines.convert.export_source import opened
from engines.convert.formats.interface import (
    Export,
    Exporter,
    ExportOptions,
    GivenConfig,
    is_state_dict,
    refuse_subclasses,
)
from engines.convert.formats.peft import CONFIG as ADAPTER_CONFIG
from engines.convert.merging import merge
from engines.convert.publish import publishing, uploading
from engines.convert.registry import exporters, load_exporter
from engines.errors import ConfigError, printable, warn
from engines.format.names import MANIFEST, parse
from engines.state import tokenizers
from engines.storage.location import Location
from engines.storage.resolve import is_url, resolve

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
    """What `export_checkpoint` wrote."""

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
    keys: Literal["live", "original"] | None = None,
    tokenizer: Any = None,
    merge_lora: bool = False,
    base: str | os.PathLike[str] | None = None,
    follow_links: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    """Write a checkpoint, or the newest of a directory or a Trainer's run, at the path or URL `out`.

    A DeepSpeed, DCP, Hugging Face or PEFT folder serves as the checkpoint too, with no import first.

    Args:
        to: `hf` or `peft` for the weights, `colossalai` for weights and optimizer, `torch` (one file) or
            `dcp` for the whole state, or a format that an add-on has installed.
        dtype: Cast the model's floating-point tensors, such as to `"bf16"`. By default they are as stored.
        max_shard_size: Such as `"2GB"`. By default the reading library's own.
        prefix: ColossalAI's file prefix, or Hugging Face's variant.
        config: A Hugging Face or PEFT config (a file, its folder or a dict), in place of the stored one.
        model: The top-level key of the model, where it is not `model`.
        safetensors, sharded: ColossalAI's kinds of file. By default it is given shards of `.bin`.
        keys: For `hf`: `"original"` writes what `save_pretrained` would. The default is the live model's
            keys, with a warning where those differ, which `"live"` leaves out.
        tokenizer: A tokenizer or processor, its folder, a chat template, or a list of those. A template
            joins the stored tokenizer, and anything else takes its place.
        merge_lora: Merge a PEFT model's active adapters into its weights.
        base: The base model's folder, for a merge of a checkpoint that lacks it. By default the one that the
            adapter's config names.
        follow_links: Read a checkpoint whose files are symbolic links.
        storage_options: For whichever of `checkpoint` and `out` is a URL.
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
        keys=keys,
        tokenizer=tokenizer,
        merge_lora=merge_lora,
        base=base,
    )
    # With no URL at all, `resolve` refuses the options.
    source = resolve(
        checkpoint,
        storage_options if is_url(checkpoint) or not is_url(out) else None,
        follow_links=follow_links,
    )
    target = os.fspath(out) if is_url(out) else Path(os.fspath(out).removeprefix("file://")).expanduser()
    return export(source, target, options, model=model, storage_options=storage_options, progress=progress)


def export(
    source: Location,
    out: Path | str,
    options: ExportOptions,
    *,
    model: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> ExportResult:
    """`out` is a local path, or a URL as text."""
    exporter, meter = load_exporter(options.to), Meter(progress)
    owned = None if exporter.one_file else exporter.owned(options) if exporter.owned else ""
    if isinstance(out, Path):
        shown, own_name = str(out), out.name
        folder = resolve(out)  # It refuses a URL that has been through `Path`.
        _refuse_to_damage(resolve(out.parent), own_name)
        publisher = publishing(out, owned)
    else:
        shown = resolve(out, storage_options).path()
        parent, _, own_name = out.rstrip("/").rpartition("/")
        folder = resolve(parent if exporter.one_file else out, storage_options)
        _refuse_to_damage(folder, own_name)
        publisher = uploading(folder, own_name, owned)
    with opened(source, exporter, model) as (state, all_notes, omitted, step):
        stored = {
            k: state[k] for k, note in all_notes.items() if note.get(tokenizers.KEY) is True and k in state
        }
        tokenizer = {name: data for files in stored.values() for name, data in files.items()}
        key = _model_key({key: value for key, value in state.items() if key not in stored}, model)
        if key is None and is_state_dict(state) and exporter.holds != "whole state":
            state, key = {"model": state}, "model"
        notes, lacking = {**all_notes.get(key, {}), **options.notes}, omitted.get(key, {})
        if options.merge_lora:
            refuse_subclasses(state.get(key, {}))
            state[key], notes, of_base = merge(state.get(key, {}), notes, lacking, options)
            tokenizer, lacking = _joined(of_base, tokenizer), {}
        state = _with_cast_model(state, key, options.dtype, whole=exporter.holds == "whole state")
        if exporter.holds == "whole state" and (
            lost := [name for names in omitted.values() for name in names]
        ):
            warn(f"The checkpoint was saved with trainable_only, and lacks {printable(', '.join(lost))}.")
        with publisher as staged:
            exporter.write(
                Export(
                    state=state,
                    notes=notes,
                    omitted=lacking,
                    out=staged,
                    options=options,
                    meter=meter,
                    step=step,
                )
            )
            if "tokenizer" in exporter.options:
                _write_tokenizer(staged, _joined(tokenizer, options.tokenizer))
            files = sorted(file for file in [staged, *staged.rglob("*")] if file.is_file())
            names = tuple(own_name if file == staged else str(file.relative_to(staged)) for file in files)
            nbytes = sum(file.stat().st_size for file in files)
        if "tokenizer" in exporter.options and not exporter.one_file:
            _warn_of_leftovers(folder, names)
        meter.finish()
        return ExportResult(shown, options.to, step, nbytes, names)


def _refuse_to_damage(folder: Location, name: str) -> None:
    if (name == MANIFEST or parse(name)) and look_at(folder):
        raise ConfigError(f"{folder.path(name)} is the name of a checkpoint's own file. Choose another path.")


def _joined(older: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """Files of two tokenizers must not mix, but a chat template goes with either."""
    return tokenizers.overlaid(older if all(name.endswith(".jinja") for name in newer) else {}, newer)


def _warn_of_leftovers(folder: Location, written: Collection[str]) -> None:
    """transformers would read these files of an earlier export together with the new ones."""
    has_tokenizer, is_whole = any(map(tokenizers.is_tokenizer_file, written)), "config.json" in written
    if left := [
        name
        for name in sorted(set(folder.names()) - set(written))
        if (has_tokenizer and tokenizers.is_tokenizer_file(name)) or (is_whole and name == ADAPTER_CONFIG)
    ]:
        warn(
            f"{folder.path()} also has {printable(', '.join(left))}, which this export did not write, and "
            "which from_pretrained would use with it. Remove what belongs to an earlier export."
        )


def _write_tokenizer(folder: Path, files: Mapping[str, Any]) -> None:
    for name, data in files.items():
        parts = PurePosixPath(name).parts
        if not parts or parts[0] == "/" or ".." in parts or (folder / name).exists():
            raise ConversionError(f"The tokenizer's file {printable(name)} has no place in the export.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(raw_bytes(held(data).compute()))


def _with_cast_model(
    state: dict[Any, Any], key: Any, dtype: torch.dtype | None, *, whole: bool
) -> dict[Any, Any]:
    if key is not None:
        return state | {key if whole else "model": _cast(state[key], dtype)}
    if is_state_dict(state):
        return _cast(state, dtype)
    if dtype is not None:
        raise ConfigError("dtype applies to the model, and none was found. Name it with model= (--model).")
    return state


def checked_options(
    to: str,
    *,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    prefix: str | None = None,
    config: GivenConfig | None = None,
    safetensors: bool | None = None,
    sharded: bool = True,
    keys: Literal["live", "original"] | None = None,
    tokenizer: Any = None,
    merge_lora: bool = False,
    base: str | os.PathLike[str] | None = None,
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
    if keys not in (None, "live", "original"):
        raise ConfigError(f'keys is {keys!r}, but must be "live" or "original".')
    if base is not None and not merge_lora:
        raise ConfigError(
            "base (--base) is the model to merge into, so it goes with merge_lora (--merge-lora)."
        )
    given = {
        "prefix": prefix is not None,
        "config": config is not None,
        "safetensors": safetensors is True,
        "safetensors=False": safetensors is False,
        "sharded=False": not sharded,
        "keys": keys is not None,
        "tokenizer": tokenizer is not None,
        "merge_lora": merge_lora,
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
        keys=keys,
        tokenizer={} if tokenizer is None else tokenizers.GivenTokenizer(tokenizer).files(),
        merge_lora=bool(merge_lora),
        base=None if base is None else os.fspath(base),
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
