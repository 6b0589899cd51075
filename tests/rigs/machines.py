"""Ranks of one machine that take each other for ranks of several."""

import socket

from engines.builtin.decoupled import engine as decoupled
from engines.catalog import liveness


def become_machine(name):
    """Give this process and its writers a host name of their own, so that no process table helps them.

    Call it in a new rank, before its first Checkpointer.
    """
    socket.gethostname = lambda: name
    liveness._machine.cache_clear()
    decoupled._START = f"import socket; socket.gethostname = lambda: {name!r}\n{decoupled._START}"
