"""The `zero` and `checkpoint` settings, from a file, a dict or keywords. Imports no torch."""

from engines.config.checkpoint import CheckpointConfig, KeepBest, WriterConfig
from engines.config.fields import Seconds, Size
from engines.config.loading import Config, ConfigSource, load_config
from engines.config.printing import json_schema, resolved
from engines.config.zero import ZeroConfig

__all__ = [
    "CheckpointConfig",
    "Config",
    "ConfigSource",
    "KeepBest",
    "Seconds",
    "Size",
    "WriterConfig",
    "ZeroConfig",
    "json_schema",
    "load_config",
    "resolved",
]
