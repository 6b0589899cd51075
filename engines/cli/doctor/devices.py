"""Probes of torch and the GPUs. They run in the worker, so each imports torch for itself."""

from __future__ import annotations

import glob
import os
import time
import warnings
from dataclasses import dataclass

from engines.cli.doctor.report import Finding
from engines.cli.output import counted, rate, size
from engines.errors import CheckpointError

_COPY_BYTES = 64 << 20
_COPIES = 4


@dataclass(frozen=True)
class Devices:
    chosen: str
    """Where the round trips keep their tensors."""
    gpus: int = 0
    simulated: bool = False
    detail: str = ""


def start_torch() -> Finding:
    """Import all that a round trip needs, so that the first engine's time does not pay for it."""
    import torch

    import engines.checkpointer.front  # noqa: F401

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
    build = build if torch.version.cuda or torch.version.hip else "the CPU"
    figures = {"version": str(torch.__version__), "cuda": torch.version.cuda, "hip": torch.version.hip}
    return Finding("devices", "torch", "ok", f"{torch.__version__}, built for {build}.", figures)


def start_device(wanted: str | None) -> Devices:
    """Raises if there is a GPU that torch cannot use. Only the chosen one gets a context."""
    import torch

    if wanted == "cpu":
        return Devices("cpu", detail="No GPU is checked, as asked.")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if wanted is None and (hidden or not (warned or glob.glob("/dev/nvidia[0-9]*"))):
            return Devices(
                "cpu", detail="CUDA_VISIBLE_DEVICES hides the GPUs." if hidden else "There is no GPU."
            )
        if warned:
            raise CheckpointError(f"torch cannot use the GPU: {warned[0].message}")
        torch.cuda.init()  # Its error says why.
        raise CheckpointError("torch finds no GPU that it can use.")
    device, count = torch.device(wanted or "cuda"), torch.cuda.device_count()
    device = torch.device("cuda", device.index or 0)
    if device.index >= count:
        raise CheckpointError(f"There is no {device}: torch finds {counted(count, 'GPU')}.")
    torch.cuda.set_device(device)
    if (total := torch.ones(8, device=device).add(1).sum().item()) != 16:
        raise CheckpointError(f"{device} adds eight twos up to {total}.")
    models = [torch.cuda.get_device_properties(index) for index in range(count)]
    names = [f"{model.name} ({size(model.total_memory)})" for model in models]
    detail = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    # A torch that was built for no GPU has one only if something stands in for it.
    simulated = not (torch.version.cuda or torch.version.hip)
    note = ", simulated" if simulated else ""
    return Devices(str(device), count, simulated, f"{detail}{note}. The checks use {device}.")


def check_copies(devices: Devices) -> list[Finding]:
    """Pin a buffer and copy into it, as a save does."""
    import torch

    from engines.staging.devices import HostBuffer, SideStreams

    source = torch.arange(_COPY_BYTES // 4, dtype=torch.int32, device=devices.chosen)
    streams, buffer = SideStreams([source.device]), HostBuffer(_COPY_BYTES)
    host = torch.frombuffer(buffer.view, dtype=torch.int32).zero_()
    streams.pin(buffer)
    pinned, times = host.is_pinned(), []
    for _ in range(_COPIES):
        started = time.perf_counter()
        with streams.use():
            host.copy_(source, non_blocking=True)
        times.append(time.perf_counter() - started)
    if not torch.equal(host, torch.arange(len(host), dtype=torch.int32)):
        raise CheckpointError(f"A copy from {devices.chosen} to the host arrived with wrong values.")
    buffer.close()
    speed = None if devices.simulated else _COPY_BYTES / min(times)
    measured = (
        "A simulated device has no rate." if speed is None else f"{rate(speed)} for {size(_COPY_BYTES)}."
    )
    refused = "CUDA refuses to pin host memory, so copies are slower. Check the limit on locked memory."
    return [
        Finding("devices", "pinning", "ok" if pinned else "warning", "It works." if pinned else refused),
        Finding("devices", "device to host", "ok", measured, {"bytes_per_second": speed, "pinned": pinned}),
    ]
