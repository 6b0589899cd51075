"""The ranks of a benchmark, and the little that they tell each other."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

from engines.bench.harness import devices
from engines.bench.harness.settings import BenchError, Settings
from engines.testing.ranks import RankError, run_ranks

T = TypeVar("T")
_DAY = 86400.0


def launch(function: Callable[[Settings], T], settings: Settings) -> T:
    """Rank 0's result. A single rank runs in this process, where a profiler can see it."""
    device, ranks = settings.device, settings.ranks
    devices.check(device, ranks)
    # With both back ends, the harness's own messages never wait for a GPU.
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    # DCP's writer process makes a group of its own, by default on the machine's public address.
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for_deepspeed = {"DS_ACCELERATOR": device, "LOCAL_RANK": "0"}  # Each of several ranks sets its own.
    # DeepSpeed, and the gloo of some releases, log to stdout, where the JSON goes.
    with mock.patch.dict(os.environ, loopback | for_deepspeed), redirected(1, to=2):
        if ranks > 1:
            try:
                result: T = run_ranks(_rank, ranks, function, settings, timeout=_DAY, backend=backend)[0]
            except RankError as error:
                raise BenchError(str(error)) from None
            return result
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
        threads = torch.get_num_threads()
        try:
            return _rank(function, settings)
        finally:
            torch.set_num_threads(threads)
            dist.destroy_process_group()


def gather(value: T) -> list[T]:
    values: list[Any] = [value] * dist.get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def together(work: Callable[[], T]) -> list[T]:
    """Start `work` on all ranks at once. If it fails on one, it is a `BenchError` on all."""
    dist.barrier()
    outcome: tuple[Any, str | None]
    try:
        outcome = work(), None
    except BenchError as error:
        outcome = None, str(error)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # DCP's errors are no Exceptions.
        outcome = None, f"{type(error).__name__}: {error}"
    outcomes: list[tuple[Any, str | None]] = gather(outcome)
    if errors := [message for _, message in outcomes if message is not None]:
        raise BenchError(errors[0])
    return [value for value, _ in outcomes]


def worst(figures: list[dict[str, float]]) -> dict[str, float]:
    """The highest of the ranks' figures under each key."""
    return {key: max(own[key] for own in figures) for key in figures[0]}


@contextlib.contextmanager
def redirected(descriptor: int, *, to: int) -> Iterator[None]:
    """Unlike `contextlib.redirect_stdout`, this holds for child processes and C code too."""
    sys.stdout.flush()
    original = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, descriptor)
        os.close(original)


def progress(text: str) -> None:
    """On a terminal each line replaces the last. No thread animates it, since that would be timed too."""
    if dist.is_initialized() and dist.get_rank():
        return
    if sys.stderr.isatty():
        print(
            f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True
        )
    elif text:
        print(text, file=sys.stderr, flush=True)


def _rank(function: Callable[[Settings], T], settings: Settings) -> T:
    if settings.device == "cuda":
        torch.cuda.set_device(dist.get_rank())
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // dist.get_world_size()))
    # DCP's shared-memory stager keeps a descriptor for each tensor.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        return function(settings)
    except torch.OutOfMemoryError as error:
        raise BenchError(
            f"The run does not fit the GPU. Make it smaller, or pass --device cpu. {error}"
        ) from None
    finally:
        progress("")
