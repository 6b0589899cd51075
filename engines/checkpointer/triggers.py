"""When `maybe_save` saves."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from engines.config import CheckpointConfig
from engines.errors import ConfigError
from engines.team import Team

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Triggers:
    def __init__(self, config: CheckpointConfig) -> None:
        self._config, self._pid = config, os.getpid()
        self._saved_at = time.monotonic()
        self._signalled = False
        self._earlier: dict[int, Any] = {}
        if config.save_on_signal:
            if threading.current_thread() is not threading.main_thread():
                raise ConfigError("checkpoint.save_on_signal needs a Checkpointer made on the main thread.")
            self._earlier = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier.get(number, signal.SIG_DFL)
        if os.getpid() != self._pid:  # A forked worker, which must stay as easy to stop as it was.
            signal.signal(number, earlier)
            signal.raise_signal(number)
            return
        self._signalled = True
        if callable(earlier):
            earlier(number, frame)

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
                f"maybe_save(step={step})",
                config.timeout,
                lambda: (self._signalled, late),
                lambda ranks: (any(rank[0] for rank in ranks), ranks[0][1]),
            )
        return signalled or late or bool(config.every_steps and step % config.every_steps == 0), signalled

    def saved(self, *, for_signal: bool = False) -> None:
        self._saved_at = time.monotonic()
        if for_signal:
            self._signalled = False

    def close(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, earlier in self._earlier.items():
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
