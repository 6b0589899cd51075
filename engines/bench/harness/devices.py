"""The device that a benchmark runs on: `cpu`, or `cuda` with a GPU for each rank."""

from __future__ import annotations

import os
import time

import torch

from engines.bench.harness.settings import BenchError


def default() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def check(device: str, ranks: int) -> None:
    if device == "cpu":
        return
    if not torch.cuda.is_available():
        raise BenchError(f"--device cuda needs a GPU, and torch {torch.__version__} sees none.")
    if ranks > (count := torch.cuda.device_count()):
        raise BenchError(
            f"Each of the {ranks} ranks needs a GPU of its own, and torch sees only {count}. "
            "Lower --ranks, or pass --device cpu."
        )


def name(device: str) -> str:
    return "CPU" if device == "cpu" else torch.cuda.get_device_name()


def simulated(device: str) -> bool:
    """The tests' simulated GPU says so in its name."""
    return name(device).startswith("Simulated")


def gpu_memory() -> int:
    """Of the first GPU, so that all ranks size their work alike."""
    return int(torch.cuda.get_device_properties(0).total_memory)


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def clock(device: str) -> float:
    """The time at which the work queued so far has ended.

    It waits for the caller's stream only. A wait for the whole GPU would also count the copies that a
    background save has in flight on streams of its own.
    """
    if device == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()
