"""Copies between an accelerator and the host that leave the training stream alone."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator

import torch

from engines.runtime.memory import address_of, allocate

log = logging.getLogger("engines")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Copies:
    """Copies that have been queued. Their host memory must be left alone until `wait()` has returned."""

    def __init__(self) -> None:
        self._ends: list[torch.cuda.Event] = []

    @property
    def in_flight(self) -> bool:
        return bool(self._ends)

    def mark(self, stream: torch.cuda.Stream) -> None:
        """Include all that has been queued on the stream."""
        # A blocking event sleeps, where the default would spin on a core that training needs.
        event = torch.cuda.Event(blocking=True)
        event.record(stream)
        self._ends.append(event)

    def wait(self) -> None:
        while self._ends:
            self._ends[-1].synchronize()
            self._ends.pop()


class SideStreams:
    """Made on the caller's thread. Work on them follows all that the caller had queued by then."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = []
        for device in set(devices):
            if device.type == "cuda":
                self._streams.append(_side_stream(device))
                self._streams[-1].wait_event(torch.cuda.current_stream(device).record_event())
            elif device.type != "cpu":
                torch.accelerator.synchronize(device)

    @property
    def cuda(self) -> bool:
        return bool(self._streams)

    @contextlib.contextmanager
    def queue(self) -> Iterator[Copies]:
        """Queue copies on the side streams. Unless the block raises, they may outlast it."""
        copies = Copies()
        try:
            with contextlib.ExitStack() as stack:
                # Tensors made in inference mode can be written only there, and it suits all others.
                stack.enter_context(torch.inference_mode())
                for stream in self._streams:
                    # A new thread's device is 0, and touching it would start a context on another rank's GPU.
                    torch.cuda.set_device(stream.device)
                    stack.enter_context(torch.cuda.stream(stream))
                    stack.callback(copies.mark, stream)
                yield copies
        except BaseException:
            copies.wait()
            raise

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """As `queue`, but the copies have all ended when the block has."""
        with self.queue() as copies:
            yield
        copies.wait()

    def pin(self, buffer: HostBuffer) -> None:
        if self._streams:
            buffer.pin(self._streams[0].device)


class HostBuffer:
    """Aligned host memory, which CUDA can copy to and from in the background once it is pinned.

    It is registered, not taken from torch's pinned allocator, which rounds sizes up to a power of two and
    cannot give huge or shared pages.
    """

    def __init__(self, memory: int | memoryview) -> None:
        self.view = allocate(memory) if isinstance(memory, int) else memory
        self._pinned_on: torch.device | None = None
        self._tried = False

    def __len__(self) -> int:
        return len(self.view)

    def pin(self, device: torch.device) -> None:
        if self._tried or not len(self):
            return
        self._tried = True
        portable = 1  # Pinned for every device of this process.
        with torch.cuda.device(device):
            status = torch.cuda.cudart().cudaHostRegister(address_of(self.view), len(self), portable)
            if int(status) == 0:
                self._pinned_on = device
                return
            log.warning("CUDA cannot pin %d bytes (%s), so copies will be slower.", len(self), status)
            # The failure stays on record for this thread, and the next launch there would report it.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=device).add_(1)

    def close(self) -> None:
        device, self._pinned_on = self._pinned_on, None
        if device is not None:
            with torch.cuda.device(device):
                torch.cuda.cudart().cudaHostUnregister(address_of(self.view))
        self.view = memoryview(b"")

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # Memory that is unmapped while registered would poison whatever is mapped there next. At the exit
        # nothing will be, and this module's names may be gone, so the test comes in as an argument.
        if not exiting():
            with contextlib.suppress(Exception):
                self.close()
