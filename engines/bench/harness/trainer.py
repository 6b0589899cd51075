"""A ZeRO training run for the benchmarks that save from inside a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from engines.bench.harness import devices
from engines.bench.harness.model import POSITIONS, Gpt, batch_shape
from engines.bench.harness.settings import Settings
from engines.bench.harness.states import State, Tensors, check_equal
from engines.reader.checkpoint import open_checkpoint
from engines.state.capture import Capture
from engines.state.sharded import Sharded
from zero_core import ZeroPlugin

_CPU_SEQUENCE = 128
# What a pass keeps for each token and each unit of the model's width. Most of it is the logits.
_ACTIVATION_BYTES = 1400

Pieces = Mapping[tuple[str, int], torch.Tensor]


def sized_for_gpu() -> dict[str, int]:
    """Defaults that make a step real work on a large GPU, and that fit a small one.

    On 80 GB that is 220M parameters and 135,000 tokens. Each asynchronous contender keeps a copy of the
    state in host memory throughout the run, so that limits the size too.
    """
    memory = devices.gpu_memory()
    return {
        "size": min(memory // 32, devices.host_memory() // 20),
        "tokens": POSITIONS * max(1, memory // 640_000_000),
    }


class Trainer:
    """GPT-2 in bf16 with fused AdamW. If `stepped`, it has taken a step, so the optimizer has its state."""

    def __init__(self, settings: Settings, *, lora: bool = False, stepped: bool = True) -> None:
        torch.manual_seed(0)
        self.device = settings.device
        with torch.device(self.device):
            model = Gpt.of_size(settings.size, self.device)
            if lora:
                model.add_lora()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.trained_bytes = 12 * sum(parameter.numel() for parameter in trained)
        """Of fp32 master weights and two moments."""
        self._vocabulary = model.vocabulary
        self._batch = batch_shape(settings.tokens, _CPU_SEQUENCE if self.device == "cpu" else POSITIONS)
        self._sequences_a_pass = self._batch[0]
        if self.device == "cuda":
            # Gradients accumulate over passes that each take about an eighth of the GPU.
            sequence_bytes = _ACTIVATION_BYTES * model.width * self._batch[1]
            self._sequences_a_pass = max(1, devices.gpu_memory() // 8 // sequence_bytes)
        self._generator = torch.Generator(self.device).manual_seed(dist.get_rank())
        self._plugin = ZeroPlugin(stage=settings.stage, precision="bf16")
        optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
        self._model, self._optimizer = self._plugin.configure(model, optimizer)
        self.objects = {"model": self._model, "optimizer": self._optimizer}
        if stepped:
            self.step()

    @functools.cached_property
    def state(self) -> State:
        """Peers get the same tensors as the engines, as a flat dict that they do not have to build anew."""
        flat = by_name(self.pieces())
        return State(flat, flat, self.objects)

    def step(self, before_update: Callable[[], None] = lambda: None) -> None:
        """Nothing here makes the host wait for a GPU."""
        ids = torch.randint(self._vocabulary, self._batch, generator=self._generator, device=self.device)
        for part in ids.split(self._sequences_a_pass):
            self._optimizer.backward(self._model(part))
        before_update()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def pieces(self) -> Pieces:
        """The live tensors that a save takes from this rank, by name and first element."""
        return {
            (name, piece.start): piece.data
            for name, leaf in Capture(self.objects, rank=dist.get_rank()).tensors.items()
            if isinstance(leaf, Sharded)
            for piece in leaf.pieces
            if piece.data.numel()
        }

    def close(self) -> None:
        self._plugin.close()


def by_name(pieces: Pieces) -> Tensors:
    return {f"{name}@{start}": piece for (name, start), piece in pieces.items()}


def check_checkpoint(folder: str, expected: Pieces) -> None:
    with open_checkpoint(folder) as checkpoint:
        for (name, start), piece in expected.items():
            stored = checkpoint.read_range(checkpoint.tensors[name], start, start + piece.numel())
            check_equal({name: piece.reshape(-1)}, {name: stored.reshape(-1)})
