"""Time training steps in interleaved rounds, then weigh each contender in a pass of its own."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from engines.bench.contenders.data_parallel import CONTENDERS, Wrapped
from engines.bench.harness import devices, memory
from engines.bench.harness.job import gather, together
from engines.bench.harness.model import POSITIONS, Gpt, batch_shape
from engines.bench.harness.report import Column, Report, Row, counted, ratio
from engines.bench.harness.rounds import each, noting_failure, old_objects_frozen, shuffled
from engines.bench.harness.traffic import bytes_sent
from engines.config import ZeroConfig

_CPU_SEQUENCE = 64
_WARM_UP_STEPS = 2
_LOSS_TOLERANCE = 1e-4
_COLUMNS = [
    Column("step", "Step", "s"),
    Column("step_ratio", "Step\n/ DDP's", "x"),
    Column("sent", "Sent\na step", "MB"),
    Column("peak_memory", "Peak\nmemory", "MB"),
    Column("held_memory", "Held after\nbackward", "MB"),
    Column("formula", "ZeRO's\nformula", "MB"),
]


@dataclass(frozen=True)
class Settings:
    contenders: list[str]
    device: str
    tokens: int
    ranks: int
    rounds: int
    layers: int
    width: int
    vocabulary: int
    options: dict[str, Any]
    """Keys of the `zero` section."""
    memory: bool

    @property
    def batch(self) -> tuple[int, int]:
        return batch_shape(self.tokens, _CPU_SEQUENCE if self.device == "cpu" else POSITIONS)

    def model(self) -> Gpt:
        torch.manual_seed(0)
        return Gpt(self.layers, self.width, self.vocabulary)


class _Entry:
    def __init__(self, name: str, settings: Settings) -> None:
        ours = name.removeprefix("zero-").isdecimal()
        self.stage = int(name[-1]) if ours else None
        self.row = Row(name, "engine" if ours else "peer", options=dict(settings.options) if ours else {})
        self._settings = settings
        self._open: list[Wrapped] = []

    def warm_up(self) -> None:
        self._batches = torch.Generator(self._settings.device).manual_seed(dist.get_rank())
        make = CONTENDERS[self.row.name]
        together(
            lambda: self._open.append(
                make(self._settings.model().to(self._settings.device), self.row.options)
            )
        )
        for _ in range(_WARM_UP_STEPS):
            together(lambda: self._step().item())

    def measure(self) -> None:
        def timed() -> tuple[float, float]:
            started = time.perf_counter()
            loss = self._step()
            return time.perf_counter() - started, loss.item()

        gc.collect()
        before = bytes_sent()
        seconds, losses = zip(*together(timed), strict=True)
        sent = max(gather(bytes_sent() - before))
        self.row.add({"step": max(seconds), "loss": sum(losses) / len(losses)})
        if self._settings.device == "cpu":  # NCCL does not send over TCP.
            self.row.add({"sent": sent})

    def weigh(self, meter: memory.Meter | devices.GpuMeter) -> None:
        """By what the process really has, so that buffers which no tensor accounts for count too."""
        before = meter.restart()
        try:
            self.warm_up()
            meter.restart()
            together(lambda: self._backward().item())
            peak, held = meter.peak(), meter.restart()
            together(self._open[0].update)
            self.row.values["peak_memory"] = max(gather(max(peak, meter.peak()) - before))
            self.row.values["held_memory"] = max(gather(held - before))
        finally:
            self.close()

    def close(self) -> None:
        def close() -> None:
            while self._open:
                self._open.pop().close()

        with noting_failure(self.row):
            together(close)

    def _backward(self) -> torch.Tensor:
        wrapped = self._open[0]
        # Skewed, so that there is something to learn and a wrong update shows in the loss.
        uniform = torch.rand(self._settings.batch, generator=self._batches, device=self._settings.device)
        loss = wrapped.forward((uniform**8 * self._settings.vocabulary).long())
        wrapped.backward(loss)
        return loss.detach()

    def _step(self) -> torch.Tensor:
        loss = self._backward()
        self._open[0].update()
        if self._settings.device == "cuda":
            # On every stream: what a contender leaves running is part of its step.
            torch.cuda.synchronize()
        return loss


def compare_steps(settings: Settings) -> Report:
    entries = [_Entry(name, settings) for name in settings.contenders]
    with _stdout_to_stderr(), old_objects_frozen():
        try:
            each("warm-up", _Entry.warm_up, entries)
            for number in range(1, settings.rounds + 1):
                each(f"round {number} of {settings.rounds}", _Entry.measure, shuffled(entries, number))
        finally:
            for entry in entries:
                entry.close()
        if settings.memory and settings.device == "cuda":
            each("memory", partial(_Entry.weigh, meter=devices.GpuMeter()), entries)
        elif settings.memory:
            with memory.metered() as meter:
                each("memory", partial(_Entry.weigh, meter=meter), entries)
    return _report(entries, settings)


def check_losses(rows: list[Row]) -> str | None:
    """All saw the same batches. Fails those whose losses are not DDP's, or else the first row's."""
    sound = sorted((row for row in rows if not row.error), key=lambda row: row.name != "ddp")
    for row in sound[1:]:
        for own, expected in zip(row.samples["loss"], sound[0].samples["loss"], strict=True):
            if not math.isclose(own, expected, rel_tol=_LOSS_TOLERANCE):
                row.error = f"its loss is {own:.5f} where {sound[0].name}'s is {expected:.5f}"
    return sound[0].name if sound[1:] else None


def _report(entries: list[_Entry], settings: Settings) -> Report:
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in settings.model().parameters())
    sequences, length = settings.batch
    ranks = f"{counted(settings.ranks, 'gloo rank')} of {counted(torch.get_num_threads(), 'thread')}"
    title = (
        f"GPT-2 of {parameters / 1e6:.1f}M parameters, fp32, fused AdamW, batch {sequences} x {length}; "
        f"{ranks if settings.device == 'cpu' else counted(settings.ranks, 'NCCL rank')}; "
        f"median of {counted(settings.rounds, 'round')}"
    )
    report = Report(
        "zero", title, _COLUMNS, [entry.row for entry in entries], ("step", "sent", "peak_memory")
    )
    if reference := check_losses(report.rows):
        report.notes.append(f"Every round's loss was compared with {reference}'s.")
    for stage, peer, bound in ((1, "ddp", 1.05), (2, "ddp", 1.05), (3, "fsdp2", 0.85)):
        value = ratio(report.get(f"zero-{stage}", "step"), report.get(peer, "step"))
        report.at_most(f"zero-{stage}: step / {peer}'s", value, bound)
    bucket = ZeroConfig(**settings.options).reduce_bucket_size
    for entry in entries:
        row = entry.row
        if (value := ratio(row.get("step"), report.get("ddp", "step"))) is not None:
            row.values["step_ratio"] = value
        if entry.stage is not None and settings.memory:
            # Of fp32 Adam's 16 bytes a parameter: the moments, then the gradient, then the weight.
            shared = (0, 8, 12, 16)[entry.stage]
            formula = row.values["formula"] = parameters * (16 - shared + shared / settings.ranks)
            measure = f"{row.name}: held, within 10% and two buckets of the formula"
            report.at_most(measure, row.get("held_memory"), 1.1 * formula + 2 * bucket, "MB")
    whose = "the process's" if settings.device == "cpu" else "that of the tensors on the GPU"
    report.notes.append(f"Each figure is the worst rank's. Memory is {whose}, from a separate pass.")
    if settings.ranks == 1:
        report.notes.append("One rank has nothing to shard or send, so this shows only each one's overhead.")
    return report


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """DeepSpeed logs to stdout, where the JSON goes."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
