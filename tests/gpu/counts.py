"""What a block of code asked of the simulated device. Tests that use this are marked `simulation`."""

import contextlib
from dataclasses import dataclass, field


@dataclass
class Counts:
    """The work of all threads of this process."""

    waits: dict[str, int] = field(default_factory=dict)
    """How often the host waited for the device, by cause. A query of an event or stream is not a wait."""
    kernels: int = 0
    """Operators run on the device, without views and copies. A `_foreach_` on like tensors is one."""
    pinned_copies: int = 0
    pageable_copies: int = 0
    blocking_copies: int = 0
    """Copies between host and device that were pageable, or lacked `non_blocking=True`."""
    peak_copies_in_flight: int = 0
    """The most asynchronous copies that were queued and not yet waited for."""
    bytes_to_host: int = 0
    bytes_to_device: int = 0
    pinnings: int = 0
    """Pinned allocations and registrations. Unlike torch's allocator, the simulation caches none."""
    kept_device_bytes: int = 0
    """Device memory at the end of the block, above what it was at the start."""
    peak_device_bytes: int = 0
    """The most device memory during the block, above what it was at the start."""
    collectives: list[str] = field(default_factory=list)
    """The names of the NCCL calls, in order."""
    host_collectives: list[str] = field(default_factory=list)
    """The names of the collectives on CPU tensors, in order."""
    blocking_host_collectives: int = 0

    @property
    def host_waits(self):
        return sum(self.waits.values())


@contextlib.contextmanager
def counting():
    """Gives a `Counts` that is filled in when the block ends. Blocks may not be nested."""
    import simcuda
    from simcuda import gloo, nccl

    counts = Counts()
    simcuda.reset_peaks()
    before, first_call = simcuda.counts(), len(nccl.calls)
    with gloo.recording() as host_calls:
        yield counts
    after = simcuda.counts()
    grown = after - before
    counts.waits = {key.removeprefix("wait "): n for key, n in grown.items() if key.startswith("wait ")}
    counts.kernels = grown["kernels"]
    counts.pinned_copies = grown["D2H pinned copies"] + grown["H2D pinned copies"]
    counts.pageable_copies = grown["D2H pageable copies"] + grown["H2D pageable copies"]
    counts.blocking_copies = grown["blocking copies"]
    counts.peak_copies_in_flight = after["peak copies in flight"]
    counts.bytes_to_host = grown["D2H pinned bytes"] + grown["D2H pageable bytes"]
    counts.bytes_to_device = grown["H2D pinned bytes"] + grown["H2D pageable bytes"]
    counts.pinnings = grown["pinned allocations"] + grown["registrations"]
    counts.kept_device_bytes = after["device bytes"] - before["device bytes"]
    counts.peak_device_bytes = after["peak device bytes"] - before["device bytes"]
    counts.collectives = nccl.calls[first_call:]
    counts.host_collectives = [call.name for call in host_calls]
    counts.blocking_host_collectives = sum(call.blocking for call in host_calls)
