"""When `maybe_save` saves."""

from __future__ import annotations

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from engines.checkpointer.loader_workers import SIGNALS, shield_while
from engines.config import CheckpointConfig
from engines.errors import ConfigError
from engines.ranks.team import Team

_listening: weakref.WeakSet[Triggers] = weakref.WeakSet()
os.register_at_fork(after_in_child=_listening.clear)


class _Due(NamedTuple):
    signalled: bool
    late: bool


def _decide(ranks: list[_Due]) -> _Due:
    """A signal to any rank counts, and only rank 0's clock."""
    return _Due(any(rank.signalled for rank in ranks), ranks[0].late)


class _Handler:
    def __init__(self, earlier: Any) -> None:
        self.earlier = signal.SIG_DFL if earlier is None else earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for triggers in tuple(_listening):
            triggers.signalled = True
        if callable(self.earlier):
            self.earlier(number, frame)
        elif not _listening:  # A forked child, or a dropped Checkpointer: as easy to stop as it was.
            signal.signal(number, self.earlier)
            signal.raise_signal(number)


def _is_anyone_listening() -> bool:
    return bool(_listening)


class Triggers:
    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self._saved_at = time.monotonic()
        self.signalled = False
        if config.save_on_signal:
            if threading.current_thread() is not threading.main_thread():
                raise ConfigError("checkpoint.save_on_signal needs a Checkpointer made on the main thread.")
            _listening.add(self)
            shield_while(_is_anyone_listening)
            for number in SIGNALS:
                if not isinstance(earlier := signal.getsignal(number), _Handler):
                    signal.signal(number, _Handler(earlier))

    def due(self, step: int, team: Callable[[], Team]) -> tuple[bool, bool]:
        """Whether to save, and whether for a signal. Ranks talk only if clocks or signals are involved."""
        config = self._config
        if not (config.every_steps or config.every_seconds or config.save_on_signal):
            raise ConfigError(
                "maybe_save would never save. Set every_steps, every_seconds or save_on_signal."
            )
        signalled = late = False
        if config.every_seconds or config.save_on_signal:
            elapsed = time.monotonic() - self._saved_at
            late = config.every_seconds is not None and elapsed >= config.every_seconds
            signalled, late = team().agree(
                f"maybe_save(step={step})", _Due(self.signalled, late), _decide, _Due
            )
        return signalled or late or bool(config.every_steps and step % config.every_steps == 0), signalled

    def saved(self, *, for_signal: bool = False) -> None:
        self._saved_at = time.monotonic()
        if for_signal:
            self.signalled = False

    def close(self) -> None:
        _listening.discard(self)
        if not _listening and threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if isinstance(handler := signal.getsignal(number), _Handler):
                    signal.signal(number, handler.earlier)
