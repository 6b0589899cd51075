"""Reads DeepSpeed checkpoints, at ZeRO stages 0 to 3, without DeepSpeed."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch

from engines.convert.containers.files import missing, named_by, read_json
from engines.convert.containers.lazy import Lazy, held
from engines.convert.containers.own_checkpoint import lazy_tree
from engines.convert.containers.pickles import Record
from engines.convert.containers.torch_archive import read_archive
from engines.convert.errors import ConversionError
from engines.convert.formats import deepspeed_partitions as partitions
from engines.convert.formats import peft
from engines.convert.formats.huggingface import name_the_rest, read_configs
from engines.convert.formats.interface import (
    Format,
    Imported,
    Importer,
    Source,
)
from engines.convert.formats.saved_dicts import RESERVED_KEYS
from engines.errors import CorruptCheckpoint, printable
from engines.reader.checkpoint import open_checkpoint

_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
_UNSUPPORTED = {
    r"mp_rank_0*[1-9]": "tensor or pipeline parallelism",
    r"^layer_\d+-model": "pipeline parallelism",
    r"expert_\d+|^expp_rank_": "expert parallelism",
    r"^offloaded_tensors$": "NVMe offload",
    r"_states\.pt-\d+\.\d+$": "the fast writer's parallel pieces",
    r"^zero$": "the universal format",
}
# Whatever else is in a model file is the user's client state.
_OWN_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "shared_params"),
    *("frozen_param_fragments", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names"),
    *("csr_tensor_module_names", "skipped_steps", "global_steps", "global_samples", "dp_world_size"),
    *(
        "mp_world_size",
        "checkpoint_parallel_dimensions",
        "ds_config",
        "ds_version",
        "universal_checkpoint_info",
    ),
}
_NOT_IMPORTED = ("data_sampler", "random_ltd", "skipped_steps", "global_samples")
_WHOLE_MODEL = "mp_rank_00_model_states.pt"


def detect(source: Source) -> bool:
    path = source.path
    return (path / "latest").is_file() or _is_tag(path) or any(map(_is_tag, path.glob("*/")))


def _is_tag(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*_states.pt*"))


def read(source: Source) -> Imported:
    folder = _tag_folder(source.path)
    names = sorted(file.name for file in folder.iterdir())
    for pattern, feature in _UNSUPPORTED.items():
        if found := next((name for name in names if re.search(pattern, name)), None):
            raise _unsupported(folder / found, feature)
    stage3 = any(re.fullmatch(r"zero_pp_rank_\d+_" + _WHOLE_MODEL, name) for name in names)
    first = _read_file(folder / (f"zero_pp_rank_0_{_WHOLE_MODEL}" if stage3 else _WHOLE_MODEL), source)
    if first.get("mp_world_size", 1) != 1 or first["module"] is None:
        raise _unsupported(folder, "tensor or pipeline parallelism")

    imported = Imported({}, first["global_steps"], read_configs(source.path))
    if (source.path / peft.CONFIG).is_file():
        imported.notes["peft_config"] = {"default": read_json(source.path / peft.CONFIG)}
    model = dict(first["module"])
    if first.get("param_shapes") is None:
        wrapper = first["optimizer"]
        merged = partitions.stage0(first, imported.remarks)
    else:
        ranks = _optimizer_files(folder, names, first["dp_world_size"], source)
        wrapper = ranks[0]
        merge = partitions.stage3 if stage3 else partitions.stage1_or_2
        merged = merge(first, ranks, not source.weights_only, imported.remarks)
    whole = dict(merged.masters)
    if stage3:
        whole |= _frozen_weights(folder, first, len(ranks), source)
    imported.state["model"] = _with_whole_weights(model, whole, first, stage3, imported.lacks)
    if _stage(first) >= 2 and first.get("frozen_param_shapes", {}) is None:
        imported.lacks.append("frozen weights (it was saved with exclude_frozen_parameters)")

    if merged.optimizer is not None:
        imported.state["optimizer"] = _with_tensor_steps(merged.optimizer)
    scheduler = first.get("lr_scheduler")
    if scheduler is None and (source.path / "scheduler.pt").is_file():
        # Hugging Face's Trainer keeps a scheduler of its own outside DeepSpeed.
        scheduler = read_archive(source.path / "scheduler.pt", source.ignore_classes)
    if scheduler is not None:
        imported.state["scheduler"] = _scheduler(scheduler, imported.remarks)
    if (loss_scale := _loss_scale(wrapper or {})) is not None:
        imported.state["loss_scale"] = loss_scale
    for key in [key for key in first if key not in _OWN_KEYS]:
        imported.state[f"source_{key}" if key in RESERVED_KEYS else key] = first[key]
    if dropped := [key for key in _NOT_IMPORTED if first.get(key)]:
        imported.remarks.append(f"DeepSpeed's {', '.join(dropped)} are not imported.")
    if folder != source.path:
        tags = [tag.name for tag in source.path.glob("*/") if _is_tag(tag)]
        name_the_rest(source, imported, {"latest", "zero_to_fp32.py", peft.CONFIG, *tags})
    return imported


def _read_file(path: Path, source: Source) -> Any:
    if not path.is_dir():
        return read_archive(path, (*_CLASSES, *source.ignore_classes))
    # From `engines.hosts.deepspeed`. Every rank's is open at once, so each gets few buffers.
    return lazy_tree(source.resources.enter_context(open_checkpoint(path, read_threads=1)))


def _unsupported(path: Path, feature: str) -> ConversionError:
    return ConversionError(
        f"{path} was written by DeepSpeed with {feature}, which cannot be imported. Load the checkpoint in "
        "DeepSpeed and save it again with data parallelism and ZeRO alone, or import its merged weights."
    )


def _tag_folder(path: Path) -> Path:
    if _is_tag(path):
        return path
    if (path / "latest").is_file():
        return named_by(path / "latest", (path / "latest").read_text().strip())
    tags = sorted(filter(_is_tag, path.glob("*/")))
    if len(tags) > 1:
        raise ConversionError(
            f"{path} has several DeepSpeed checkpoints and no `latest` file. "
            f"Give one of these folders as the source: {printable(', '.join(tag.name for tag in tags))}."
        )
    return tags[0]


def _stage(first: dict[str, Any]) -> int:
    config = first.get("ds_config")
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    return int(zero.get("stage", 0)) if isinstance(zero, dict) else 0


def _optimizer_files(folder: Path, names: list[str], world_size: int, source: Source) -> list[Any]:
    start = "bf16_" if any(name.startswith("bf16_zero_pp_rank_") for name in names) else ""
    ranks = []
    for rank in range(world_size):
        path = folder / f"{start}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        if not path.exists():
            raise missing(path)
        saved = _read_file(path, source)["optimizer_state_dict"]
        counts = saved["partition_count"]
        if "ds_zero_partition_groups" in saved:
            raise _unsupported(path, "expert parallelism")
        if set(counts if isinstance(counts, list) else [counts]) != {world_size}:
            raise _unsupported(path, f"{counts} partitions on {world_size} ranks")
        ranks.append(saved)
        if partitions.step_counts(saved) != partitions.step_counts(ranks[0]):
            raise CorruptCheckpoint(f"{path} is from another step than the file of rank 0.", str(path))
    return ranks


def _frozen_weights(folder: Path, first: Any, world_size: int, source: Source) -> dict[str, Lazy]:
    files = [first]
    files += [_read_file(folder / f"zero_pp_rank_{r}_{_WHOLE_MODEL}", source) for r in range(1, world_size)]
    return {
        name: partitions.interleaved(shape, [file["frozen_param_fragments"][name] for file in files], 0)
        for name, shape in (first.get("frozen_param_shapes") or {}).items()
    }


def _with_whole_weights(
    module: dict[str, Any], whole: dict[str, Lazy], first: Any, stage3: bool, lacks: list[str]
) -> dict[str, Any]:
    """Put masters and gathered weights in the place of half-precision copies and placeholders."""
    copies = {id(module[name]): weight for name, weight in whole.items() if name in module}
    model = {key: copies.get(id(value), value) for key, value in module.items()} | whole
    for alias, owner in dict(first.get("shared_params") or {}).items():
        # Before stage 3 DeepSpeed finds ties by address, which all empty tensors share.
        if alias in model and owner in whole and (stage3 or model[alias].shape == whole[owner].shape):
            model[alias] = whole[owner]
    if stage3:
        real = {id(model[key]) for key in (*whole, *first["buffer_names"]) if key in model}
        lost = [k for k, v in model.items() if isinstance(v, Lazy) and not v.numel and id(v) not in real]
        if lost:
            lacks.append(f"the weights {printable(', '.join(lost))}")
        model = {key: value for key, value in model.items() if key not in lost}
    return model


def _with_tensor_steps(optimizer: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed's own Adam counts in integers, some versions by group. torch's wants a tensor each."""
    for group in optimizer["param_groups"]:
        for name in group["params"]:
            state = optimizer["state"].get(name, {})
            step = state.get("step", group.get("step"))
            if state and isinstance(step, int):
                state["step"] = held(torch.tensor(float(step)))
    return optimizer


def _scheduler(saved: dict[str, Any], remarks: list[str]) -> dict[str, Any]:
    if set(saved) != {"last_batch_iteration"}:
        return saved
    remarks.append("Its scheduler is one of DeepSpeed's own, which saves its position and not its settings.")
    # torch's schedulers would ignore DeepSpeed's key, and start again.
    return {**saved, "last_epoch": saved["last_batch_iteration"] + 1}


def _loss_scale(wrapper: dict[str, Any]) -> dict[str, Any] | None:
    scaler = wrapper.get("loss_scaler") or wrapper
    if not isinstance(scaler, dict):  # It is a live object where DeepSpeed's host has registered its codecs.
        scaler = scaler.fields if isinstance(scaler, Record) else vars(scaler)
    if not wrapper.get("dynamic_loss_scale") or "last_overflow_iter" not in scaler:
        return None
    return {
        "scale": float(scaler["cur_scale"]),
        "good_steps": (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"],
        "hysteresis": scaler.get("cur_hysteresis", 1),
    }


# Before Hugging Face: its Trainer puts DeepSpeed's files beside its own, which have no masters.
FORMAT = Format(
    importer=Importer(what="a DeepSpeed checkpoint", detect=detect, read=read, order=20, exportable=True)
)
