"""Evidence that a rank on another machine has died.

In a job that spans machines, each rank listens on a port, and reads nothing from it. The kernel takes
connections for a process that is paused or busy, and refuses them once it is gone. Silence can tell neither.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import socket
import threading
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from engines.runtime.workers import Workers

_CONNECT_SECONDS = 0.25
_FIRST_CONNECT_SECONDS = 1.5
_THREADS = 64

_listeners: list[socket.socket] = []
_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_reachable: dict[str, bool] = {}
_lock = threading.Lock()


class Lifeline(NamedTuple):
    host: str
    port: int
    network: str
    """A loopback address means something only under the same kernel, and in the same namespace."""

    def answers(self, seconds: float = _CONNECT_SECONDS) -> bool | None:
        """`False` if the process has gone, and `None` if its machine says nothing."""
        try:
            socket.create_connection((self.host, self.port), seconds).close()
        except ConnectionRefusedError:
            return False
        except OSError:
            return None
        return True


def own(store_host: str | None) -> Lifeline | None:
    """This process's, on the interface by which it reaches the ranks' store, and otherwise on loopback."""
    with _lock, contextlib.suppress(OSError):
        if not _listeners:
            family, *_, address = socket.getaddrinfo(store_host or "127.0.0.1", 1)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(address)  # Sends nothing.
                listener = socket.create_server((route.getsockname()[0], 0), family=family, backlog=4096)
            listener.settimeout(None)
            _listeners.append(not_inherited(listener))
            threading.Thread(
                target=_hang_up, args=(listener,), name="zero-ckpt-lifeline", daemon=True
            ).start()
        host, port, *_ = _listeners[0].getsockname()
        return Lifeline(host, port, _network())
    return None


def usable(lifelines: Mapping[int, Lifeline]) -> dict[int, Lifeline]:
    """Those on hosts that have answered once. A firewall's refusal must not pass for a death."""
    near = {
        rank: line
        for rank, line in lifelines.items()
        if line.network == _network() != "" or not ipaddress.ip_address(line.host).is_loopback
    }

    def try_host(line: Lifeline, _: int) -> None:
        _reachable[line.host] = bool(line.answers(_FIRST_CONNECT_SECONDS))

    if untried := {line.host: line for line in near.values() if line.host not in _reachable}:
        with Workers(min(len(untried), _THREADS), "lifeline") as workers:
            workers.each(try_host, untried.values())
    return {rank: line for rank, line in near.items() if _reachable[line.host]}


def descriptors() -> list[int]:
    return [listener.fileno() for listener in _listeners]


def not_inherited(connection: socket.socket) -> socket.socket:
    """A forked data-loader worker that kept it open would hide this process's death."""
    _private.add(connection)
    return connection


def _hang_up(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            with contextlib.suppress(ConnectionError):
                listener.accept()[0].close()


@functools.cache
def _network() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()}/{os.readlink('/proc/self/ns/net')}"
    return ""


def _close_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _listeners.clear()
    _network.cache_clear()
    for connection in tuple(_private):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
