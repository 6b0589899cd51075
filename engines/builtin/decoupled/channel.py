"""Messages between a trainer and its own writer process, over a socket pair that nobody else can reach."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import socket
import struct
import threading
import weakref
from typing import Any

_LENGTH = struct.Struct("<Q")
_open: weakref.WeakSet[Channel] = weakref.WeakSet()


class Channel:
    """The other side's death is an `EOFError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._sending = connection, threading.Lock()
        _open.add(self)

    def send(self, *message: Any, descriptor: int | None = None) -> None:
        data = pickle.dumps(message)
        try:
            with self._sending:
                socket.send_fds(
                    self._socket, [_LENGTH.pack(len(data))], [] if descriptor is None else [descriptor]
                )
                self._socket.sendall(data)
        except OSError as error:
            raise EOFError from error

    def receive(self) -> tuple[Any, ...]:
        """A descriptor that came with the message is added to its end."""
        try:
            head, descriptors, _, _ = socket.recv_fds(self._socket, _LENGTH.size, 1)
            (length,) = _LENGTH.unpack(head + self._exactly(_LENGTH.size - len(head)))
            return (*pickle.loads(self._exactly(length)), *descriptors)
        except OSError as error:
            raise EOFError from error

    def _exactly(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (part := self._socket.recv(min(count - len(data), 1 << 20))):
                raise EOFError
            data += part
        return data

    def ready(self, seconds: float) -> bool:
        watcher = select.poll()
        watcher.register(self._socket, select.POLLIN)
        return bool(watcher.poll(seconds * 1000))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.close()


def _close_in_child() -> None:
    # A forked data-loader worker that kept its copy open would hide the trainer's death from the writer.
    if not _open:
        return
    for channel in tuple(_open):
        channel.close()
    _open.clear()
    # Nor may it keep a dead trainer's arena allocated. Only /proc shows the descriptor that `mmap` keeps.
    with contextlib.suppress(OSError), open(os.devnull) as nothing:
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{name}").startswith("/memfd:zero-ckpt-arena"):
                    os.dup2(nothing.fileno(), int(name), inheritable=False)


os.register_at_fork(after_in_child=_close_in_child)
