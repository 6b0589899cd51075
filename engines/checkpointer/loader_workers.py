"""Keeping data-loader workers alive until the last save.

Launchers signal a rank's whole process group, and torch raises in the rank if a worker dies. So a worker is
started with the signals blocked, which lasts through fork and exec, and heeds SIGTERM only from its own rank,
which is how a loader stops it. multiprocessing has no hook around a start, so `Process.start` is wrapped.
All the private names of multiprocessing that this takes are in this file.
"""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_shielded_server: int | None = None
"""The fork server that was started with the signals blocked. A worker counts as dead once its server is."""


@functools.cache
def shield_while(wanted: Callable[[], bool]) -> None:
    """From now on, shield each worker that is started while `wanted()` holds."""
    plain_start = BaseProcess.start

    @functools.wraps(plain_start)
    def start(process: BaseProcess) -> None:
        if wanted() and getattr(vars(process).get("_target"), "__name__", "") == "_worker_loop":
            _start_shielded(process, plain_start)
            return
        if _shielded_server is not None and _uses_server(process):
            vars(process)["_zero_ckpt_signals"] = _Unblock()
        plain_start(process)

    if sys.platform == "linux":
        BaseProcess.start = start  # type: ignore[method-assign, assignment]


def _uses_server(process: BaseProcess) -> bool:
    return (getattr(process, "_start_method", None) or multiprocessing.get_start_method()) == "forkserver"


def _start_shielded(process: BaseProcess, start: Callable[[BaseProcess], None]) -> None:
    global _shielded_server
    vars(process)["_target"] = functools.partial(_work, os.getpid(), vars(process)["_target"])
    server = vars(multiprocessing.forkserver._forkserver)  # noqa: SLF001
    if (served := _uses_server(process)) and server["_forkserver_pid"] != _shielded_server:
        server["_forkserver_pid"] = None  # Starts another. The earlier one goes on serving its children.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        start(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
        if served:
            _shielded_server = server["_forkserver_pid"]


class _Unblock:
    """Unpickled in the shielded server's other children, which must stay as easy to stop as they were."""

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, SIGNALS)


def _work(rank: int, loop: Callable[..., None], *args: Any, **keywords: Any) -> None:
    parent, starter = os.getppid(), multiprocessing.parent_process()

    def watch() -> None:
        # Under a fork server torch does not notice that the rank has gone, since the server stays.
        while os.getppid() == parent and (starter is None or starter.is_alive()):
            if (sent := signal.sigtimedwait([signal.SIGTERM], 1)) and sent.si_pid == rank:
                break
        os._exit(0)

    threading.Thread(target=watch, name="zero-ckpt-signals", daemon=True).start()
    loop(*args, **keywords)
