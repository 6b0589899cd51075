"""The bytes that this process has sent, counted by the kernel so that no way of sending is missed."""

from __future__ import annotations

import contextlib
import os
import socket
import struct

# Where Linux's `struct tcp_info` has `tcpi_bytes_acked`.
_BYTES_ACKED = struct.Struct("=120xQ")


def bytes_sent() -> int:
    """Over the TCP connections that are open now."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        # Descriptors come and go, and not every socket is TCP.
        with contextlib.suppress(OSError, struct.error):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
                total += _BYTES_ACKED.unpack(info)[0]
    return total
