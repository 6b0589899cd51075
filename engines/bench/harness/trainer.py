"""A ZeRO training run for the benchmarks that save from inside a loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from engines.bench.harness.model import Gpt
from engines.bench.harness.settings import Settings
from engines.bench.harness.states import check_equal
from engines.reader.checkpoint import open_checkpoint
from engines.state.capture import Capture
from engines.state.sharded import Sharded
from zero_core import ZeroPlugin

_SEQUENCE = 128

Pieces = Mapping[tuple[str, int], torch.Tensor]


class Trainer:
    """GPT-2 in bf16 with fused AdamW. It has taken one step, so the optimizer has its state."""

    def __init__(self, settings: Settings, *, lora: bool = False) -> None:
        torch.manual_seed(0)
        model = Gpt.of_size(settings.size)
        if lora:
            model.add_lora()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.trained_bytes = 12 * sum(parameter.numel() for parameter in trained)
        """Of fp32 master weights and two moments."""
        self._vocabulary = model.vocabulary
        self._batch = -(-settings.tokens // _SEQUENCE), min(settings.tokens, _SEQUENCE)
        self._generator = torch.Generator().manual_seed(dist.get_rank())
        self._plugin = ZeroPlugin(stage=settings.stage, precision="bf16")
        optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
        self._model, self._optimizer = self._plugin.configure(model, optimizer)
        self.state = {"model": self._model, "optimizer": self._optimizer}
        self.step()

    def step(self, before_update: Callable[[], None] = lambda: None) -> None:
        ids = torch.randint(self._vocabulary, self._batch, generator=self._generator)
        self._optimizer.backward(self._model(ids.to(self._plugin.device)))
        before_update()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def pieces(self) -> Pieces:
        """The live tensors that a save takes from this rank, by name and first element."""
        return {
            (name, piece.start): piece.data
            for name, leaf in Capture(self.state, rank=dist.get_rank()).tensors.items()
            if isinstance(leaf, Sharded)
            for piece in leaf.pieces
            if piece.data.numel()
        }

    def close(self) -> None:
        self._plugin.close()


def check_checkpoint(folder: str, expected: Pieces) -> None:
    with open_checkpoint(folder) as checkpoint:
        for (name, start), piece in expected.items():
            stored = checkpoint.read_range(checkpoint.tensors[name], start, start + piece.numel())
            check_equal({name: piece.reshape(-1).cpu()}, {name: stored.reshape(-1)})
