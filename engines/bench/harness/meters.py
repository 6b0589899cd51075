"""A rank's memory in use and its peak, on the host and on its GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from engines.bench.harness import memory
from engines.bench.harness.job import gather, worst

Reading = dict[str, float]
"""Bytes, under `memory` and, on a GPU, under `gpu_memory` for the tensors there."""


class Meters:
    def __init__(self, host: memory.Meter, device: str) -> None:
        self._host, self._on_gpu = host, device == "cuda"

    def restart(self) -> Reading:
        """Give back what is free, forget the peaks, and return what is in use."""
        self._host.restart()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        return self.peak()

    def peak(self) -> Reading:
        gpu = {"gpu_memory": torch.cuda.max_memory_allocated()} if self._on_gpu else {}
        return {"memory": self._host.peak(), **gpu}

    def peak_above(self, before: Reading, prefix: str = "") -> Reading:
        """Collective. The worst rank's figures."""
        return worst(gather({prefix + key: max(0, peak - before[key]) for key, peak in self.peak().items()}))


@contextlib.contextmanager
def metered(device: str) -> Iterator[Meters]:
    with memory.metered() as host:
        yield Meters(host, device)
