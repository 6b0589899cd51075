"""A pipeline step: PyTorch's 1F1B schedule over this rank's stage, and then the sums of tied gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from zero_core.errors import ZeroError
from zero_core.hybrid import batches
from zero_core.hybrid.stage import Outline, Stage
from zero_core.sharding.base import Sharding
from zero_core.sharding.slot import Slot
from zero_core.torch_private import tree_leaves

Losses = Sequence[Callable[[], torch.Tensor]]
_REMEMBERED_SHAPES = 1024


class Pipeline:
    def __init__(self, stage: Stage, sharding: Sharding) -> None:
        self._stage, self._sharding, self._topology = stage, sharding, sharding.topology
        self._probed: dict[Any, tuple[dict[str, Any], list[Outline]]] = {}
        # In the same order on every stage, so that no two wait for each other.
        tied = [slot for slot in sharding.slots if slot.param in sharding.layout.ties]
        self._tied = sorted(tied, key=lambda slot: slot.name)

    def step(self, micros: Sequence[Any], losses: Losses) -> torch.Tensor:
        """Run `losses`, one for each micro-batch, and return their mean. Collective."""
        sharding, training = self._sharding, torch.is_grad_enabled()
        # At every step, since stages that start from one seed drift apart as they draw.
        if not batches.is_shared(micros, self._topology):
            raise ZeroError(batches.SAME_BATCH)
        sharding.wait_for_weights()
        try:
            outputs = self._outputs(micros[0], losses[0])
            if not training:
                return self._agree(self._run(losses, outputs, training))[0]
            # What earlier steps left under no_sync has been summed over the stages already.
            sharding.collect()
            earlier = [slot.take_local(sharding.scale) for slot in self._tied]
            sharding.show()
            scaled = nullcontext() if sharding.loss_scale is None else sharding.loss_scale.applied()
            with sharding.no_sync(), scaled:
                own_loss = self._run(losses, outputs, training)
        finally:
            self._stage.incoming = None
        loss, reached = self._agree(own_loss)
        sharding.collect()
        for slot, before in zip(self._tied, earlier, strict=True):
            if slot.name in reached:
                self._sum_tie(slot)
            if before is not None:
                slot.add_local(before, sharding.scale)
        sharding.show()
        # A stage with nothing to train must take part in the next norm too.
        sharding.reductions += 1
        if sharding.syncing:
            sharding.settle()
        return loss

    def _outputs(self, micro: Any, loss: Callable[[], torch.Tensor]) -> list[Outline]:
        """What each stage gives for such a micro-batch. A new shape costs one forward pass."""
        topology, stage = self._topology, self._stage
        form = (self._sharding.module.training, *map(Outline.of, tree_leaves(micro)))
        if form not in self._probed:
            stage.outlines = {}
            outputs: list[Outline] = []
            for index in range(topology.pp_size):
                message: list[Any] = [None]
                failure = None
                if index == topology.pp_rank:
                    try:
                        stage.incoming = _blank(outputs[-1], topology.device) if outputs else None
                        message = [(stage.probe(loss), stage.outlines)]
                    except Exception as error:
                        failure, message = error, [f"{type(error).__name__}: {error}"]
                dist.broadcast_object_list(message, group=topology.pp_group, group_src=index)
                if isinstance(message[0], str):
                    raise failure or ZeroError(f"pipeline stage {index} failed with {message[0]}")
                outputs.append(message[0][0])
                if index < topology.pp_rank:
                    stage.outlines = message[0][1]
            if len(self._probed) >= _REMEMBERED_SHAPES:
                del self._probed[next(iter(self._probed))]
            self._probed[form] = stage.outlines, outputs
        stage.outlines, outputs = self._probed[form]
        return outputs

    def _run(self, losses: Losses, outputs: list[Outline], training: bool) -> torch.Tensor:
        topology, count = self._topology, len(losses)
        index, device = topology.pp_rank, topology.device
        # The micro-batches reach every stage through `losses`. The schedule only needs something to split.
        tickets = torch.zeros(count, device=device)
        runner = _Runner(self._stage, losses, outputs[index], first=index == 0)
        stage = _TorchStage(
            runner,
            index,
            topology.pp_size,
            device,
            input_args=_blank(outputs[index - 1], device) if index else tickets[:1],
            output_args=_blank(outputs[index], device),
            group=topology.pp_group,
        )
        # 1F1B needs a micro-batch for each stage. With fewer, or with no backward, GPipe is the same order.
        kind = Schedule1F1B if training and count >= topology.pp_size else ScheduleGPipe
        weigh = partial(_weigh, self._sharding.scale / count) if training else None
        kind(stage, count, weigh, scale_grads=False).step(
            *([] if index else [tickets]), target=tickets, return_outputs=False
        )
        last = index == topology.pp_size - 1
        return torch.stack(runner.results).mean() if last else _blank(outputs[-1], device).detach()

    def _agree(self, loss: torch.Tensor) -> tuple[torch.Tensor, set[str]]:
        """The last stage's loss, and the parameters that got a gradient on any stage."""
        trained = self._sharding.layout.trained
        own = {slot.name for slot in self._sharding.slots if slot.local is not None}
        flags = torch.tensor([name in own for name in trained], dtype=loss.dtype, device=loss.device)
        totals = torch.cat([loss[None], flags])
        dist.all_reduce(totals, group=self._topology.pp_group)
        reached = {name for name, count in zip(trained, totals[1:].tolist(), strict=True) if count}
        trained.update(dict.fromkeys(reached, True))
        return totals[0].clone(), reached

    @torch.no_grad()
    def _sum_tie(self, slot: Slot) -> None:
        """Add in the order of the stages, so that each ends with the same bits."""
        topology, scale = self._topology, self._sharding.scale
        local = slot.take_local(scale)
        own = torch.zeros_like(slot.param) if local is None else local.contiguous()
        stages = self._sharding.layout.ties[slot.param]
        parts = {stage: own if stage == topology.pp_rank else torch.empty_like(own) for stage in stages}
        operations = [
            dist.P2POp(operation, tensor, group=topology.pp_group, group_peer=stage)
            for stage in stages
            if stage != topology.pp_rank
            for operation, tensor in ((dist.isend, own), (dist.irecv, parts[stage]))
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for part in parts.values():
            slot.add_local(part, scale)


class _Runner(nn.Module):
    def __init__(self, stage: Stage, losses: Losses, output: Outline, first: bool) -> None:
        super().__init__()
        self.results: list[torch.Tensor] = []
        self._stage, self._losses, self._output, self._first = stage, losses, output, first
        self._incoming: list[torch.Tensor | None] = []

    def forward(self, activation: torch.Tensor) -> torch.Tensor:
        self._incoming.append(None if self._first else activation)
        self.turn_to(number := len(self._incoming) - 1)
        result = self._stage.run(self._losses[number])
        if Outline.of(result) != self._output:
            raise ZeroError(
                f"this stage gave {result.dtype} {tuple(result.shape)}, but {self._output.dtype} "
                f"{tuple(self._output.shape)} for an earlier batch of the same shapes. Split the pipeline "
                "where the activation's shape does not depend on the data."
            )
        if not result.ndim:
            self.results.append(result.detach())
        return result

    def turn_to(self, number: int) -> None:
        self._stage.incoming = self._incoming[number]


class _TorchStage(PipelineStage):
    submod: _Runner

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        self.submod.turn_to(bwd_chunk_id)
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)


def _blank(outline: Outline, device: torch.device) -> torch.Tensor:
    return torch.zeros(outline.shape, dtype=outline.dtype, device=device, requires_grad=True)


def _weigh(factor: float, loss: torch.Tensor, target: object) -> torch.Tensor:
    return loss * factor
