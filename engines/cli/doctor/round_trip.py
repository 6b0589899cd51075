"""A save and a load through one engine, compared with what was saved. It runs in the worker."""

from __future__ import annotations

import time
from typing import Any

from engines.cli.doctor.report import Finding
from engines.cli.doctor.scratch import Scratch
from engines.cli.output import size
from engines.config import WriterConfig
from engines.errors import CheckpointError
from engines.registry import load_engine

_STEP = 1


def round_trip(writer: WriterConfig, scratch: Scratch, *, tiers: str, device: str, nbytes: int) -> Finding:
    """An engine with a `local_path` is given `tiers`, so that it writes nowhere else."""
    import torch

    from engines.checkpointer.front import Checkpointer

    name, options = writer.type, writer.options
    fields = load_engine(name).Options.model_fields
    if "local_path" in fields:
        options["local_path"] = tiers
    if lacking := [key for key, option in fields.items() if option.is_required() and key not in options]:
        detail = f"It was not tried, since it needs {', '.join(lacking)}. Give a --config that chooses it."
        return Finding("engines", name, "warning", detail)
    keys: dict[str, Any] = {"storage_options": scratch.options, "collective": False}
    directory, expected = scratch.address(f"engine-{name}"), _state(nbytes, "cpu")
    state = _state(nbytes, device)
    with Checkpointer(directory, writer={"type": name, **options}, **keys) as checkpointer:
        started = time.perf_counter()
        handle = checkpointer.save(_STEP, state)
        # As training would. An engine that still reads them now saves zeros.
        for tensor in state["tensors"].values():
            tensor.zero_()
        state["plain"] = None
        handle.wait()
        saved = time.perf_counter() - started
    # Without the engine, so that what is read is in the directory and not in a tier.
    with Checkpointer(directory, **keys) as checkpointer:
        started = time.perf_counter()
        checkpointer.load(state, _STEP)
        loaded = time.perf_counter() - started
    wrong = [
        key
        for key, tensor in state["tensors"].items()
        if not torch.equal(tensor.cpu(), expected["tensors"][key])
    ]
    if wrong or state["plain"] != expected["plain"]:
        raise CheckpointError(f"What was loaded is not what was saved: {', '.join(wrong or ['plain'])}.")
    nbytes = sum(tensor.nbytes for tensor in expected["tensors"].values())
    figures = {"bytes": nbytes, "device": device, "save_seconds": saved, "load_seconds": loaded}
    detail = f"{size(nbytes)} on {device}, saved in {saved:.2f} s, loaded in {loaded:.2f} s, and equal."
    return Finding("engines", name, "ok", detail, figures)


def _state(nbytes: int, device: str) -> dict[str, Any]:
    import torch

    generator = torch.Generator().manual_seed(0)
    tensors = {
        "float32": torch.rand(nbytes // 8, generator=generator),
        "bfloat16": torch.rand(nbytes // 4 + 1, generator=generator).bfloat16(),
        "transposed": torch.rand(37, 41, generator=generator).t(),
        "count": torch.tensor(7),
    }
    return {"tensors": {key: tensor.to(device) for key, tensor in tensors.items()}, "plain": [1, "two", 3.0]}
