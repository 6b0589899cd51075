"""Checkpoints for PyTorch: one format, one commit protocol, and engines that decide how bytes are written."""

import sys
from typing import TYPE_CHECKING

from engines.runtime.lazy import exports

if sys.platform == "win32":
    raise ImportError("zero-ckpt needs POSIX files and processes, so on Windows it runs only inside WSL 2.")

if TYPE_CHECKING:
    from engines.catalog.history import HistoryEvent as HistoryEvent
    from engines.checkpointer.folders import FolderWriter as FolderWriter
    from engines.checkpointer.folders import save as save
    from engines.checkpointer.front import Checkpointer as Checkpointer
    from engines.convert.averaging import AverageResult as AverageResult
    from engines.convert.averaging import average_checkpoints as average_checkpoints
    from engines.engine import Engine as Engine
    from engines.engine import EngineOptions as EngineOptions
    from engines.errors import CheckpointError as CheckpointError
    from engines.errors import CheckpointNotFound as CheckpointNotFound
    from engines.errors import CheckpointWarning as CheckpointWarning
    from engines.errors import CompressorError as CompressorError
    from engines.errors import ConfigError as ConfigError
    from engines.errors import CorruptCheckpoint as CorruptCheckpoint
    from engines.errors import DirectoryInUse as DirectoryInUse
    from engines.errors import EngineNotFound as EngineNotFound
    from engines.errors import LinkRefused as LinkRefused
    from engines.errors import RankMismatch as RankMismatch
    from engines.errors import SaveFailed as SaveFailed
    from engines.errors import StateMismatch as StateMismatch
    from engines.errors import StorageError as StorageError
    from engines.errors import UnsupportedVersion as UnsupportedVersion
    from engines.format.regions import Box as Box
    from engines.loading.loader import LoadResult as LoadResult
    from engines.reader.checkpoint import Checkpoint as Checkpoint
    from engines.reader.checkpoint import load as load
    from engines.reader.checkpoint import open_checkpoint as open_checkpoint
    from engines.runs.copying import CopyResult as CopyResult
    from engines.runs.copying import copy_checkpoint as copy_checkpoint
    from engines.runs.history import History as History
    from engines.runs.history import read_history as read_history
    from engines.runs.pinning import pin as pin
    from engines.runs.pinning import unpin as unpin
    from engines.runs.recording import record as record
    from engines.saving.handle import SaveHandle as SaveHandle
    from engines.state.codecs import register_codec as register_codec
    from engines.state.fence import Fence as Fence
    from engines.state.protocol import SaveContext as SaveContext
    from engines.state.restore import LoadContext as LoadContext
    from engines.state.rng import RngState as RngState
    from engines.state.sharded import Computed as Computed
    from engines.state.sharded import PerRank as PerRank
    from engines.state.sharded import Piece as Piece
    from engines.state.sharded import Sharded as Sharded
    from engines.state.sharded import Spread as Spread
    from engines.state.stored import Stored as Stored
else:
    __all__, __getattr__, __dir__ = exports(__name__)
