"""Dynamic loss scaling for fp16."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from engines.sharding_api import ZeroConfig
from zero_core.errors import ZeroError, ZeroWarning

_log = logging.getLogger("zero_core")


class LossScale:
    """One scale for all of a plugin's models, since one backward pass may go through several."""

    def __init__(self, config: ZeroConfig, log: bool) -> None:
        self.scale = config.initial_scale
        self._config = config
        self._log = log
        self._good_steps = 0
        self._hysteresis = config.hysteresis
        self._applied = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Marks a backward pass whose loss has been scaled."""
        before, self._applied = self._applied, True
        try:
            yield
        finally:
            self._applied = before

    def check_applied(self) -> None:
        if not self._applied:
            raise ZeroError(
                "under fp16 the loss must be scaled: call optimizer.backward(loss), not loss.backward()."
            )

    def update(self, overflow: bool) -> None:
        config = self._config
        if overflow:
            before = self.scale
            self._good_steps = 0
            self._hysteresis = max(self._hysteresis - 1, 0)
            if not self._hysteresis:
                self.scale = max(self.scale * config.backoff_factor, config.min_scale)
            if before == config.min_scale:
                warnings.warn(
                    f"fp16 gradients overflow even at zero.min_scale ({before:g}), so steps are being "
                    "skipped. Look for an infinity or NaN in the loss, or use bf16.",
                    ZeroWarning,
                    stacklevel=2,
                )
            if self._log:
                _log.info("Overflow at loss scale %g: step skipped, the scale is now %g.", before, self.scale)
            return
        self._good_steps += 1
        if self._good_steps >= config.growth_interval:
            self._good_steps, self._hysteresis = 0, config.hysteresis
            self.scale = min(self.scale * config.growth_factor, config.max_scale)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps, "hysteresis": self._hysteresis}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        config = self._config
        self.scale = min(max(float(state["scale"]), config.min_scale), config.max_scale)
        self._good_steps = int(state.get("good_steps", 0))
        self._hysteresis = int(state.get("hysteresis", config.hysteresis))
