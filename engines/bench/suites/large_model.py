"""The pieces of a 70B-parameter Llama and its Adam state that each rank holds, with no data behind them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from engines.format.regions import Box, region_of
from engines.staging.partition import Holding
from engines.state.paths import child_name
from engines.state.sharded import Piece, Sharded, Spread
from engines.state.tensors import DTYPE_NAMES

_WIDTH, _MLP, _KV, _VOCABULARY = 8192, 28672, 1024, 128256
_TENSOR_RANKS = _STAGES = 8
GROUP = _TENSOR_RANKS * _STAGES
Shape = tuple[int, ...]
# Each weight's shape, and the dimension that tensor parallelism cuts.
_LAYER: dict[str, tuple[Shape, int]] = {
    "q_proj": ((_WIDTH, _WIDTH), 0),
    "k_proj": ((_KV, _WIDTH), 0),
    "v_proj": ((_KV, _WIDTH), 0),
    "o_proj": ((_WIDTH, _WIDTH), 1),
    "gate_proj": ((_MLP, _WIDTH), 0),
    "up_proj": ((_MLP, _WIDTH), 0),
    "down_proj": ((_WIDTH, _MLP), 1),
    "input_layernorm": ((_WIDTH,), 0),
    "post_attention_layernorm": ((_WIDTH,), 0),
}
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class JobLayout:
    """ZeRO-3 over all ranks, or `hybrid`: 8 pipeline stages of 8 tensor ranks, sharded over the rest."""

    world: int
    layers: int
    hybrid: bool

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for _, shape, _ in JobLayout(1, self.layers, False).weights(0, False))

    def place(self, rank: int) -> int:
        """Among the ranks of its pipeline stage."""
        return rank % (self.world // _STAGES) if self.hybrid else rank

    def state(self, rank: int) -> dict[str, Any]:
        """As ZeRO describes it. All pieces are views of one buffer that is never touched."""
        parts = list(self._parts(rank, False))
        memory, scalar = torch.empty(max(count for *_, count in parts)), torch.zeros(())
        model, moments = Spread(), Spread()
        for name, shape, box, start, count in parts:
            pieces = [Piece(memory[:count], box, start)] if count else []
            model[name] = Sharded(shape, torch.float32, pieces)
            moments[name] = {key: Sharded(shape, torch.float32, pieces) for key in _MOMENTS}
            moments[name]["step"] = Sharded((), torch.float32, [Piece(scalar)])
        return {"model": model, "optimizer": {"state": moments}}

    def sample(self, rank: int) -> list[Holding]:
        """The holdings of the state's first layer and outer weights. The rest repeat their regions."""
        dtype = DTYPE_NAMES[torch.float32]
        weights = [
            Holding(name, dtype, shape, False, (region_of(shape, box, start, count),) if count else ())
            for name, shape, box, start, count in self._parts(rank, True)
        ]
        # Regions are numbered as they first appear: the weights' and then the step counters'.
        step = Holding(child_name(weights[0].name, "step"), dtype, (), False, (region_of((), None, 0, 1),))
        return [*weights, step]

    def _parts(self, rank: int, sample: bool) -> Iterator[tuple[str, Shape, Box | None, int, int]]:
        shards, shard = self.world, rank
        if self.hybrid:
            shards, (shard, column) = self.world // GROUP, divmod(self.place(rank), _TENSOR_RANKS)
        for name, shape, cut in self.weights(rank, sample):
            box, sizes = None, shape
            if self.hybrid:
                sizes = tuple(size // _TENSOR_RANKS if dim == cut else size for dim, size in enumerate(shape))
                box = Box(tuple(column * size * (dim == cut) for dim, size in enumerate(sizes)), sizes)
            rows, row = -(-sizes[0] // shards), math.prod(sizes[1:])
            first, last = (min(sizes[0], rows * index) for index in (shard, shard + 1))
            yield name, shape, box, first * row, (last - first) * row

    def weights(self, rank: int, sample: bool) -> Iterator[tuple[str, Shape, int]]:
        stages = _STAGES if self.hybrid else 1
        stage = rank * stages // self.world
        layers = range(stage * self.layers // stages, (stage + 1) * self.layers // stages)
        if stage == 0:
            yield "embed_tokens.weight", (_VOCABULARY, _WIDTH), 0
        for layer in layers[:1] if sample else layers:
            for name, (shape, cut) in _LAYER.items():
                yield f"layers.{layer}.{name}.weight", shape, cut
        if stage == stages - 1:
            yield "norm.weight", (_WIDTH,), 0
            yield "lm_head.weight", (_VOCABULARY, _WIDTH), 0
