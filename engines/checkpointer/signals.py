"""`save_on_signal`: noting that the process was told to stop."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from types import FrameType
from typing import Any

from engines.checkpointer.loader_workers import SIGNALS, shield_while
from engines.errors import ConfigError

_listening: weakref.WeakSet[SignalListener] = weakref.WeakSet()
os.register_at_fork(after_in_child=_listening.clear)


class _Handler:
    def __init__(self, earlier: Any) -> None:
        self.earlier = signal.SIG_DFL if earlier is None else earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for listener in tuple(_listening):
            listener.signalled = True
        if callable(self.earlier):
            self.earlier(number, frame)
        elif not _listening:  # A forked child, or a dropped Checkpointer: as easy to stop as it was.
            signal.signal(number, self.earlier)
            signal.raise_signal(number)


def _is_anyone_listening() -> bool:
    return bool(_listening)


class SignalListener:
    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError("checkpoint.save_on_signal needs a Checkpointer made on the main thread.")
        self.signalled = False
        _listening.add(self)
        shield_while(_is_anyone_listening)
        for number in SIGNALS:
            if not isinstance(earlier := signal.getsignal(number), _Handler):
                signal.signal(number, _Handler(earlier))

    def close(self) -> None:
        _listening.discard(self)
        if not _listening and threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if isinstance(handler := signal.getsignal(number), _Handler):
                    signal.signal(number, handler.earlier)
