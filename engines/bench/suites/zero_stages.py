"""The ZeRO stages beside DDP, FSDP2 and DeepSpeed: a step's time, its traffic and its memory."""

from __future__ import annotations

import importlib.util
import math
import statistics
import time

import torch
import torch.distributed as dist

from engines.bench.contenders.data_parallel import CONTENDERS, Wrapped
from engines.bench.harness import devices
from engines.bench.harness.job import gather, together, worst
from engines.bench.harness.meters import Meters
from engines.bench.harness.model import POSITIONS, Gpt, batch_shape
from engines.bench.harness.report import Column, Report, Row, counted, ratio
from engines.bench.harness.rounds import Entrant, run_rounds
from engines.bench.harness.settings import BenchError, Settings
from engines.bench.harness.suite import Suite
from engines.bench.harness.traffic import bytes_sent
from engines.config import ZeroConfig, load_config

OPTIONS = ("reduce_bucket_size", "overlap_communication", "reshard_after_forward")
"""Any other key of `zero` changes the results or the memory formula, and so what is being compared."""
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


class _Steps(Entrant):
    _wrapped: Wrapped

    def __init__(self, name: str, settings: Settings) -> None:
        ours = name.removeprefix("zero-").isdecimal()
        options = settings.options_of("", name) if ours else {}
        super().__init__(Row(name, "engine" if ours else "peer", options=options))
        self._settings, self._device = settings, settings.device

    def warm_up(self) -> None:
        def start() -> None:
            model = _model(self._settings).to(self._device)
            self._wrapped = CONTENDERS[self.row.name](model, self.row.options)
            # Dropped too, or each contender's model would count in the memory of those after it.
            self.opened.callback(delattr, self, "_wrapped")
            self.opened.callback(self._wrapped.close)

        self._batches = torch.Generator(self._device).manual_seed(dist.get_rank())
        together(start)
        for _ in range(_WARM_UP_STEPS):
            together(self._step)

    def measure(self) -> dict[str, float]:
        before = bytes_sent()
        seconds, losses = zip(*together(self._step), strict=True)
        # NCCL does not send over TCP.
        sent = {"sent": max(gather(bytes_sent() - before))} if self._device == "cpu" else {}
        return {"step": max(seconds), "loss": statistics.fmean(losses), **sent}

    def weigh(self, meters: Meters) -> dict[str, float]:
        """On a CPU, by what the process really has, so that buffers which no tensor accounts for count."""
        key = "memory" if self._device == "cpu" else "gpu_memory"
        before = meters.restart()[key]
        self.warm_up()
        meters.restart()
        together(lambda: self._backward().item())
        peak, held = meters.peak()[key], meters.restart()[key]
        together(self._wrapped.update)
        peak = max(peak, meters.peak()[key])
        return worst(gather({"peak_memory": peak - before, "held_memory": held - before}))

    def _backward(self) -> torch.Tensor:
        uniform = torch.rand(_batch(self._settings), generator=self._batches, device=self._device)
        # Skewed, so that there is something to learn and a wrong update shows in the loss.
        loss = self._wrapped.forward((uniform**8 * self._settings.vocabulary).long())
        self._wrapped.backward(loss)
        return loss.detach()

    def _step(self) -> tuple[float, float]:
        """Its seconds and its loss."""
        started = time.perf_counter()
        loss = self._backward()
        self._wrapped.update()
        if self._device == "cuda":
            # On every stream: what a contender leaves running is part of its step.
            torch.cuda.synchronize()
        return time.perf_counter() - started, loss.item()


def _model(settings: Settings) -> Gpt:
    torch.manual_seed(0)
    return Gpt(settings.layers, settings.width, settings.vocabulary)


def _batch(settings: Settings) -> tuple[int, int]:
    return batch_shape(settings.tokens, _CPU_SEQUENCE if settings.device == "cpu" else POSITIONS)


def _installed() -> list[str]:
    has_deepspeed = importlib.util.find_spec("deepspeed") is not None
    return [name for name in CONTENDERS if has_deepspeed or not name.startswith("deepspeed")]


def _gpu_defaults() -> dict[str, int]:
    sequences = max(1, devices.gpu_memory() // 10**10)
    return {"ranks": min(2, torch.cuda.device_count()), "tokens": sequences * POSITIONS}


def _check(settings: Settings) -> None:
    if (chosen := settings.contenders) is not None:
        if not chosen or not set(chosen) <= CONTENDERS.keys():
            raise BenchError(f"--contenders takes some of {', '.join(CONTENDERS)}.")
        if not set(chosen) <= set(_installed()):
            raise BenchError('DeepSpeed is not installed: pip install "zero-ckpt[deepspeed]".')
    if settings.ranks < 2 and settings.device == "cpu":
        raise BenchError("--ranks must be 2 or more: one rank has nothing to shard.")
    if any(name or not keys.keys() <= set(OPTIONS) for name, keys in settings.options.items()):
        raise BenchError(f"--option takes KEY=VALUE, with one of {', '.join(OPTIONS)}.")
    load_config(zero=dict(settings.options.get("", {})))


def _run(settings: Settings) -> Report:
    rows = run_rounds([_Steps(name, settings) for name in settings.contenders or _installed()], settings)
    report = _report(rows, settings)
    report.passed = not any(row.error and (row.kind == "engine" or settings.contenders) for row in rows)
    if not settings.contenders and len(rows) < len(CONTENDERS):
        report.notes.append("DeepSpeed is not installed, and so is left out.")
    return report


def check_losses(rows: list[Row]) -> str | None:
    """All saw the same batches. Fails those whose losses are not DDP's, or else the first row's."""
    sound = sorted((row for row in rows if not row.error), key=lambda row: row.name != "ddp")
    for row in sound[1:]:
        for own, expected in zip(row.samples["loss"], sound[0].samples["loss"], strict=True):
            if not math.isclose(own, expected, rel_tol=_LOSS_TOLERANCE):
                row.error = f"its loss is {own:.5f} where {sound[0].name}'s is {expected:.5f}"
    return sound[0].name if sound[1:] else None


def _report(rows: list[Row], settings: Settings) -> Report:
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in _model(settings).parameters())
    sequences, length = _batch(settings)
    ranks = f"{counted(settings.ranks, 'gloo rank')} of {counted(torch.get_num_threads(), 'thread')}"
    title = (
        f"GPT-2 of {parameters / 1e6:.1f}M parameters, fp32, fused AdamW, batch {sequences} x {length}; "
        f"{ranks if settings.device == 'cpu' else counted(settings.ranks, 'NCCL rank')}; "
        f"median of {counted(settings.rounds, 'round')}"
    )
    report = Report("zero", title, _COLUMNS, rows, ("step", "sent", "peak_memory"))
    if reference := check_losses(report.rows):
        report.notes.append(f"Every round's loss was compared with {reference}'s.")
    for stage, peer, bound in ((1, "ddp", 1.05), (2, "ddp", 1.05), (3, "fsdp2", 0.85)):
        value = ratio(report.get(f"zero-{stage}", "step"), report.get(peer, "step"))
        report.at_most(f"zero-{stage}: step / {peer}'s", value, bound)
    bucket = ZeroConfig(**settings.options.get("", {})).reduce_bucket_size
    for row in rows:
        row.put("step_ratio", ratio(row.get("step"), report.get("ddp", "step")))
        if row.kind == "engine" and settings.memory:
            # Of fp32 Adam's 16 bytes a parameter: the moments, then the gradient, then the weight.
            shared = (0, 8, 12, 16)[int(row.name[-1])]
            formula = row.values["formula"] = parameters * (16 - shared + shared / settings.ranks)
            measure = f"{row.name}: held, within 10% and two buckets of the formula"
            report.at_most(measure, row.get("held_memory"), 1.1 * formula + 2 * bucket, "MB")
    whose = "the process's" if settings.device == "cpu" else "that of the tensors on the GPU"
    report.notes.append(f"Each figure is the worst rank's. Memory is {whose}, from a separate pass.")
    if settings.ranks == 1:
        report.notes.append("One rank has nothing to shard or send, so this shows only each one's overhead.")
    return report


ZERO = Suite(
    _run,
    "each ZeRO stage beside DDP, FSDP2 and DeepSpeed",
    "contenders layers width vocabulary tokens device ranks options memory",
    defaults={"ranks": 2, "tokens": 128},
    gpu_defaults=_gpu_defaults,
    check=_check,
)
