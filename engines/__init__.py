"""Checkpoints for PyTorch: one format, one commit protocol, and engines that decide how bytes are written."""

import sys
from typing import TYPE_CHECKING

from engines.lazy import exports

if sys.platform == "win32":
    raise ImportError("zero-ckpt needs POSIX files and processes, so on Windows it runs only inside WSL 2.")

if TYPE_CHECKING:
    from engines.checkpointer.folders import FolderWriter, save
    from engines.checkpointer.front import Checkpointer
    from engines.engine import Engine, EngineOptions
    from engines.errors import (
        CheckpointError,
        CheckpointNotFound,
        CheckpointWarning,
        ConfigError,
        CorruptCheckpoint,
        DirectoryInUse,
        EngineNotFound,
        RankMismatch,
        SaveFailed,
        StateMismatch,
        StorageError,
        UnsupportedVersion,
    )
    from engines.format.regions import Box
    from engines.loading.loader import LoadResult
    from engines.reader.checkpoint import Checkpoint, load, open_checkpoint
    from engines.saving.handle import SaveHandle
    from engines.state.codecs import register_codec
    from engines.state.fence import Fence
    from engines.state.protocol import SaveContext
    from engines.state.restore import LoadContext
    from engines.state.rng import RngState
    from engines.state.sharded import Computed, PerRank, Piece, Sharded, Spread
    from engines.state.stored import Stored
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "engines.checkpointer.folders": ["FolderWriter", "save"],
            "engines.checkpointer.front": ["Checkpointer"],
            "engines.saving.handle": ["SaveHandle"],
            "engines.loading.loader": ["LoadResult"],
            "engines.engine": ["Engine", "EngineOptions"],
            "engines.errors": [
                "CheckpointError",
                "CheckpointNotFound",
                "CheckpointWarning",
                "ConfigError",
                "CorruptCheckpoint",
                "DirectoryInUse",
                "EngineNotFound",
                "RankMismatch",
                "SaveFailed",
                "StateMismatch",
                "StorageError",
                "UnsupportedVersion",
            ],
            "engines.format.regions": ["Box"],
            "engines.reader.checkpoint": ["Checkpoint", "load", "open_checkpoint"],
            "engines.state.codecs": ["register_codec"],
            "engines.state.fence": ["Fence"],
            "engines.state.protocol": ["SaveContext"],
            "engines.state.restore": ["LoadContext"],
            "engines.state.rng": ["RngState"],
            "engines.state.sharded": ["Computed", "PerRank", "Piece", "Sharded", "Spread"],
            "engines.state.stored": ["Stored"],
        },
    )

__all__ = [
    "Box",
    "Checkpoint",
    "CheckpointError",
    "CheckpointNotFound",
    "CheckpointWarning",
    "Checkpointer",
    "Computed",
    "ConfigError",
    "CorruptCheckpoint",
    "DirectoryInUse",
    "Engine",
    "EngineNotFound",
    "EngineOptions",
    "Fence",
    "FolderWriter",
    "LoadContext",
    "LoadResult",
    "PerRank",
    "Piece",
    "RankMismatch",
    "RngState",
    "SaveContext",
    "SaveFailed",
    "SaveHandle",
    "Sharded",
    "Spread",
    "StateMismatch",
    "StorageError",
    "Stored",
    "UnsupportedVersion",
    "load",
    "open_checkpoint",
    "register_codec",
    "save",
]
