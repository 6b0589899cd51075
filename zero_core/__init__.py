"""ZeRO stages 0 to 3 for an ordinary training loop, with checkpoints that resume on any number of ranks."""

import engines.sharding_api  # noqa: F401  (first, since it refuses an unsupported system)
from zero_core.errors import ZeroError, ZeroWarning
from zero_core.interface import Plugin, Support
from zero_core.model import ZeroModel
from zero_core.optimizer import ZeroOptimizer
from zero_core.plugin import ZeroPlugin

__all__ = ["Plugin", "Support", "ZeroError", "ZeroModel", "ZeroOptimizer", "ZeroPlugin", "ZeroWarning"]
