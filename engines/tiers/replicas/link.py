"""Bytes from one node to another, on a gloo group of those two ranks that nothing else uses.

The group is built directly on the ranks' store. `new_group` would need every rank to call it, in one order
with the user's own groups. And as a dead peer or a timeout ruins a group, each pair has one of its own.

No thread of ours blocks in a transfer: one that came back while Python was exiting would abort the process.
So this uses broadcasts, which run on gloo's threads and can be polled, and not `send` and `recv`.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from engines.format import documents
from engines.runtime.control import Control
from engines.runtime.waiting import polls

_CONNECT = timedelta(seconds=30)
_LOOK = timedelta(seconds=0.1)

_links: set[Link] = set()
_lock = threading.Lock()
# Destroying a group waits for its transfers, so Python's exit must never get to destroy these.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_links))


class Link:
    """Both ends make it with one `name`, which no earlier link has had, and then make the same calls."""

    def __init__(self, store: Store, name: str, *, sending: bool, timeout: float, control: Control) -> None:
        _let_go()
        self.closed = False
        self._transfers: deque[tuple[Any, torch.Tensor]] = deque()
        self._timeout = timedelta(seconds=timeout)
        rank = 0 if sending else 1
        # Connecting cannot be called off, so it starts only once the other end is there.
        store.set(f"{name}/ready{rank}", "")
        for _ in polls(0.001, 0.05):
            if store.check([f"{name}/ready{1 - rank}"]):
                break
            control.check()
        store.delete_key(f"{name}/ready{1 - rank}")
        own = PrefixStore(name, _own_connection(store))
        try:
            self._group: Any = dist.ProcessGroupGloo(own, rank, 2, _CONNECT)
        except RuntimeError as error:
            raise ConnectionError(
                f"gloo cannot connect to the peer. If that is alive, set GLOO_SOCKET_IFNAME. {error}"
            ) from error
        with _lock:
            _links.add(self)

    @property
    def busy(self) -> bool:
        return not all(work.is_completed() for work, _ in tuple(self._transfers))

    def start(self, buffer: memoryview, *, back: bool = False) -> None:
        """Begin to send the buffer, or to fill it. With `back` it goes from the receiver to the sender."""
        tensor, options = torch.frombuffer(buffer, dtype=torch.uint8), dist.BroadcastOptions()
        options.rootRank, options.timeout = int(back), self._timeout
        self._transfers.append((self._group.broadcast([tensor], options), tensor))

    def finish(self, control: Control, leave: int = 0) -> None:
        """Wait until no more than `leave` transfers are under way."""
        while len(self._transfers) > leave:
            work = self._transfers[0][0]
            while not work.is_completed():
                control.check()
                with contextlib.suppress(RuntimeError):  # Its own error is raised below.
                    work.wait(_LOOK)
            work.wait()
            self._transfers.popleft()
            control.advance()

    def send(self, data: bytes, control: Control) -> None:
        for message in (len(data).to_bytes(8, "little"), data):
            self.start(memoryview(bytearray(message)))
        self.finish(control)

    def receive(self, control: Control) -> bytes:
        size = int.from_bytes(self._fill(8, control), "little")
        if reason := documents.excess(size):
            raise ValueError(f"a message was refused: {reason}")
        return self._fill(size, control)

    def close(self) -> None:
        """The group goes once its transfers have ended, which the other end's going brings about."""
        self.closed = True
        _let_go()

    def drop_group(self) -> None:
        del self._group
        self._transfers.clear()

    def _fill(self, size: int, control: Control) -> bytes:
        data = bytearray(size)
        self.start(memoryview(data))
        self.finish(control)
        return bytes(data)


def forget_link(store: Store, name: str, *, sending: bool) -> None:
    """Remove the keys of a link that this end is done with, but none that the other may still wait for."""
    rank = 0 if sending else 1
    for key in (f"ready{rank}", f"0/{1 - rank}"):  # The second is where gloo has put the peer's address.
        store.delete_key(f"{name}/{key}")


def _let_go() -> None:
    with _lock:
        idle = [link for link in _links if link.closed and not link.busy]
        _links.difference_update(idle)
    for link in idle:
        link.drop_group()


def _own_connection(store: Store) -> Store:
    """gloo blocks in the store, and a TCP client makes one call at a time, which would hold up the saves."""
    inner = store
    while isinstance(inner, PrefixStore):
        inner = inner.underlying_store
    return store.clone() if isinstance(inner, TCPStore) else store  # type: ignore[attr-defined]
