"""`data_parallel`: the ranks of one *domain* have a single writer of replicated data among them."""

from __future__ import annotations

import os
import socket
from pathlib import Path


def domain_of(data_parallel: str, rank: int) -> str:
    if data_parallel == "replica":
        return str(rank)
    # Launchers that put several nodes on one host, as tests do, tell them apart by this.
    machine = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
    return machine if data_parallel == "machine" else f"{machine}/{_socket()}"


def _socket() -> str:
    """The CPU socket that this rank is bound to. Ranks that may run anywhere are dealt out evenly."""
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/physical_package_id"
        sockets = sorted({Path(topology.format(cpu)).read_text().strip() for cpu in os.sched_getaffinity(0)})
    except (OSError, AttributeError):
        return ""
    place, count = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    return sockets[place * len(sockets) // count if place < count else place % len(sockets)]
