"""Finishing saves when the interpreter exits, and failing the process if one failed unnoticed."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (so that its exit hook is registered first, and runs after ours)
import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable

from engines.errors import warn

_closers: dict[Callable[[bool], None], None] = {}
_hooked = _failed = _interrupted = _over = False


def at_exit(close: Callable[[bool], None]) -> None:
    """Call `close` early in the exit and again at its end, with whether it is the end.

    If it raises, the error is printed and the exit status is not zero.
    """
    global _hooked
    _closers[close] = None
    if not _hooked:
        _hooked = True
        # This private hook runs while thread pools still take work, which fsspec's drivers need. It also
        # runs in multiprocessing's forked children, where `atexit` does not.
        with contextlib.suppress(RuntimeError):
            threading._register_atexit(_finish)  # type: ignore[attr-defined]  # noqa: SLF001
        if (3, 12) <= sys.version_info < (3, 12, 3):
            message = (
                "Python 3.12.0 to 3.12.2 cannot start a thread while exiting, so a save that is in flight "
                "when the script ends can fail. Call close() or use a with block, or move to Python 3.12.3."
            )
            warn(message)


def not_at_exit(close: Callable[[bool], None]) -> None:
    _closers.pop(close, None)


def is_over() -> bool:
    """Whether the last flush is past, as in an exit handler that was registered before this module's."""
    return _over


def _close_all(final: bool) -> None:
    global _failed, _interrupted
    pending = list(_closers)
    while pending:
        try:
            pending[0](final)
        except Exception as error:
            _failed = True
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
        except (KeyboardInterrupt, SystemExit):
            if not _interrupted:
                _interrupted = True
                print("Finishing the checkpoints in flight. Press Ctrl-C again to give up.", file=sys.stderr)
                continue
            _failed = True
            print("The exit was interrupted, so the last checkpoint may be lost.", file=sys.stderr)
            _closers.clear()
            return
        del pending[0]


def _finish() -> None:
    if multiprocessing.parent_process() is None:
        _close_all(final=False)
        if _failed:
            atexit.register(_end_last)
    else:
        _end()


def _end_last() -> None:
    """Registered last, so it runs first. It runs the other handlers itself, which `os._exit` would skip."""
    atexit.unregister(_end_last)
    atexit.unregister(_end)
    atexit._run_exitfuncs()  # noqa: SLF001
    _end()


def _end() -> None:
    global _over
    _close_all(final=True)
    _over = True
    if _failed:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # Nothing else can change the status by now.
        os._exit(1)


def _forget_in_child() -> None:
    global _failed, _interrupted
    _closers.clear()
    _failed = _interrupted = False


os.register_at_fork(after_in_child=_forget_in_child)
atexit.register(_end)
