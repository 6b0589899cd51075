"""Reads the folders that accelerate's `save_state` writes."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from engines.convert.containers.everyday import read_with_values
from engines.convert.containers.pickles import RefusedClass
from engines.convert.errors import ConversionError
from engines.convert.formats import colossalai, dcp, huggingface, huggingface_names, peft
from engines.convert.formats.interface import Format, Imported, Importer, Source, is_state_dict
from engines.convert.formats.saved_dicts import from_grad_scaler, numbered_key
from engines.errors import printable

RANK_0_FILE = "random_states_0.pkl"
_NUMBER = r"(?:_([0-9]+))?"
_KINDS = {
    "model": rf"(?:model|pytorch_model(?:_fsdp)?){_NUMBER}\.(?:safetensors|bin)|pytorch_model_fsdp_([0-9]+)",
    "optimizer": rf"optimizer{_NUMBER}\.bin|optimizer_([0-9]+)",
    "scheduler": rf"scheduler{_NUMBER}\.bin",
    "scaler": r"scaler\.pt",
    "custom": r"custom_checkpoint_([0-9]+)\.pkl",
}
_RANDOM = r"random_states_[0-9]+\.pkl"
_LOADERS = rf"(?:sampler|dl_state_dict){_NUMBER}\.bin"
_OF_A_PRETRAINED_MODEL = re.compile(r"(adapter_|generation_)?config\.json|adapter_model\..*|.*-of-[0-9]+\..*")
_OWN = re.compile("|".join([*_KINDS.values(), _RANDOM, _LOADERS]))


def own_files(folder: Path) -> list[Path]:
    """accelerate's own files and folders, if it wrote here. A hook's files are not among them."""
    if not (any(folder.glob("random_states_*.pkl")) or {"optimizer.bin", "scheduler.bin"} <= _names(folder)):
        return []
    return [file for file in sorted(folder.iterdir()) if _OWN.fullmatch(file.name)]


def has_file_of(folder: Path, kind: str) -> bool:
    return any(re.fullmatch(_KINDS[kind], name) for name in _names(folder))


def saved_processes(folder: Path) -> int:
    return sum(bool(re.fullmatch(_RANDOM, name)) for name in _names(folder))


def _names(folder: Path) -> set[str]:
    return {file.name for file in folder.glob("*")}


def detect(source: Source) -> bool:
    path = source.path
    # Without the random states, only a file that ColossalAI never writes tells the two apart.
    is_telling = has_file_of(path, "optimizer") and any(has_file_of(path, x) for x in ("scaler", "custom"))
    # Under DeepSpeed it adds its random states to what is DeepSpeed's checkpoint. It uses no prefixes.
    return (
        (saved_processes(path) > 0 or (is_telling and not (path / "trainer_state.json").exists()))
        and source.prefix is None
        and not any(path.glob("*/*_model_states.pt"))
    )


def read(source: Source) -> Imported:
    files, unknown = _sorted_out(source.path)
    for role in ("model", "optimizer"):
        if getattr(source, role) is not None:
            _put_first(files, role, source)
    imported = Imported({})
    if "model" not in files:  # A hook has saved it, in its own way.
        if peft.detect(source):
            imported = peft.read(source)
        elif (model := colossalai.find_part(source, "model")) is not None:
            files = {"model": model} | files
        else:
            raise ConversionError(
                f"{source.path} holds accelerate's state, but no model. Name its file with model= (--model)."
            )
    for key, file in files.items():
        if key != "model" and source.weights_only:
            continue
        try:
            imported.state[key] = _read_part(file, key, source, imported)
        except RefusedClass as refusal:
            if not key.startswith("custom"):
                raise
            imported.remarks.append(f"{key} is left out. {refusal}")
    if "model" in files:
        if not is_state_dict(imported.state["model"]):
            raise ConversionError(
                f"{files['model']} is no state dict. Name the model's with model= (--model)."
            )
        if configs := huggingface.read_configs(files["model"].parent):  # From a hook's `save_pretrained`.
            imported.notes = configs
            imported.state["model"] = huggingface_names.live_weights(imported.state["model"], imported)
    if imported.state.get("scaler"):  # A scaler that is switched off has an empty state.
        imported.state["loss_scale"] = from_grad_scaler(imported.state["scaler"])
    used = {*files.values(), *(file.parent for file in files.values())}
    is_models = _OF_A_PRETRAINED_MODEL.fullmatch if imported.notes else lambda _: False
    if unread := [file.name for file in unknown if file not in used and not is_models(file.name)]:
        imported.remarks.append(f"These files are left out: {printable(', '.join(unread), 1000)}.")
    if (processes := saved_processes(source.path)) > 1 and "scheduler" in imported.state:
        imported.remarks.append(
            f"Unless it split batches, accelerate stepped the scheduler {processes} times for each step of "
            "the optimizer, and the scheduler's state counts those."
        )
    return imported


def _sorted_out(folder: Path) -> tuple[dict[str, Path], list[Path]]:
    """The file for each key of the state, and the other files."""
    files: dict[str, Path] = {}
    others = []
    # Of two for one model, accelerate loads the safetensors file.
    for file in sorted(folder.iterdir(), key=lambda file: (file.suffix != ".safetensors", file.name)):
        keys = [
            numbered_key(kind, int(next(filter(None, match.groups()), 0)))
            for kind, pattern in _KINDS.items()
            if (match := re.fullmatch(pattern, file.name))
        ]
        if keys and keys[0] not in files:
            files[keys[0]] = file
        elif not re.fullmatch(_RANDOM, file.name):  # Every import says that it lacks those.
            others.append(file)
    return files, others


def _put_first(files: dict[str, Path], role: str, source: Source) -> None:
    """The chosen file takes the plain key, and the one that had it takes another."""
    chosen = source.path / getattr(source, role)
    if chosen not in files.values():
        chosen = colossalai.find_part(source, role)
    vacated = next((key for key, file in files.items() if file == chosen), f"source_{role}")
    if role in files:
        files[vacated] = files[role]
    else:
        files.pop(vacated, None)
    files[role] = chosen


def _read_part(file: Path, key: str, source: Source, imported: Imported) -> Any:
    if file.is_dir():  # FSDP's sharded state, which DCP holds under one key.
        tree, remarks = dcp.read_tree(replace(source, path=file))
        imported.remarks += remarks
        return next(iter(tree.values())) if len(tree) == 1 else tree
    return read_with_values(file, source.ignore_classes)


FORMAT = Format(
    importer=Importer(
        what="a state of accelerate's", detect=detect, read=read, options=("model", "optimizer"), order=15
    )
)
