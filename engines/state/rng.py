"""The state of the global random generators."""

from __future__ import annotations

import array
import random
from typing import Any

import numpy as np
import torch
import xxhash

from engines.errors import warn
from engines.state.protocol import SaveContext
from engines.state.restore import ELSEWHERE, LoadContext
from engines.state.sharded import PerRank
from engines.state.tensors import host_bytes
from engines.torch_private import has_cuda_context


class RngState:
    """Put one in a state to save each rank's generators: Python's, numpy's, torch's, and its GPUs'.

    At another world size they are reseeded from the saved state and the rank. Ranks that must draw the same
    numbers, as in tensor parallelism, pass one `stream` in place of their ranks, and a `layout` that
    describes the grouping: another layout reseeds too.
    """

    def __init__(self, *, stream: int | None = None, layout: str = "") -> None:
        self._stream, self._layout = stream, layout

    def checkpoint_state(self, context: SaveContext) -> PerRank:
        version, words, gaussian = random.getstate()
        python = torch.frombuffer(array.array("q", words), dtype=torch.int64)
        generators = {"torch": torch.get_rng_state()}
        if (device := _device_module()) is not None:
            generators["device"] = device.get_rng_state()
        state: dict[str, Any] = {
            "python": (version, python, gaussian),
            "numpy": np.random.get_state(legacy=False),
            **generators,
        }
        gpus = {index: torch.cuda.get_rng_state(index) for index in _gpus_in_use()}
        if gpus:
            state |= {"gpus": gpus, "current_gpu": torch.cuda.current_device()}
        seed = xxhash.xxh3_64()
        for tensor in (python, *generators.values(), *gpus.values()):
            seed.update(host_bytes(tensor))
        context.notes["rng"] = {"seed": seed.hexdigest(), "layout": self._layout}
        return PerRank(state)

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        value = saved.value if isinstance(saved, PerRank) else saved
        noted = context.notes.get("rng")
        if isinstance(noted, dict) and (value is ELSEWHERE or noted.get("layout") != self._layout):
            stream = context.rank if self._stream is None else self._stream
            context.after(lambda: _reseed(xxhash.xxh3_64_intdigest(f"{noted.get('seed')}/{stream}".encode())))
        elif isinstance(value, dict) and {"python", "numpy", "torch"} <= value.keys():
            state = context.fetch(value)
            context.after(lambda: _restore(state))
        else:
            context.mismatch("random generators here, but something else in the checkpoint")


def _device_module(*, start: bool = False) -> Any:
    """The accelerator, if this process uses one. Asking an unused one for its state would start it."""
    device = torch.accelerator.current_accelerator()
    module = None if device is None else torch.get_device_module(device)
    if module is None or getattr(module, "is_initialized", lambda: True)():
        return module
    if not start or not module.is_available():
        return None
    # A state that is set before the start would lose to any earlier manual_seed, which torch replays last.
    module.init()
    return module


def _restore(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "device" in state and (device := _device_module(start=True)) is not None:
        device.set_rng_state(state["device"])
        if "gpus" in state and device is torch.cuda:
            _restore_gpus(state["gpus"], state["current_gpu"])


def _gpus_in_use() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if has_cuda_context(index)]


def _restore_gpus(saved: dict[int, torch.Tensor], was_current: int) -> None:
    """GPUs keep their place relative to the current one. A generator is host memory, and needs no context."""
    targets = [index - was_current + torch.cuda.current_device() for index in saved]
    if was_current not in saved and len(in_use := _gpus_in_use()) == len(saved):
        targets = in_use  # The job never called set_device, so the current GPU says nothing.
    for target, (index, state) in zip(targets, saved.items(), strict=True):
        if 0 <= target < torch.cuda.device_count():
            torch.cuda.set_rng_state(state, target)
        else:
            warn(
                f"The checkpoint has the random generator of cuda:{index}, and this process has no GPU in "
                "that place. What was drawn there will be drawn differently."
            )


def _reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    torch.manual_seed(seed)
