"""All that engines and compressors are written against. The built-in ones use nothing else of the core.

Names are imported on first use, so a writer process that needs no torch does not get it.
"""

from typing import TYPE_CHECKING

from engines.runtime.lazy import exports

if TYPE_CHECKING:
    from engines.commit.replica import Replica as Replica
    from engines.commit.sink import Sink as Sink
    from engines.commit.sink import SinkStream as SinkStream
    from engines.commit.spec import Commit as Commit
    from engines.commit.ticket import Ticket as Ticket
    from engines.commit.transaction import Transaction as Transaction
    from engines.compression.compressor import Compressor as Compressor
    from engines.config import CheckpointConfig as CheckpointConfig
    from engines.config import Seconds as Seconds
    from engines.config import Size as Size
    from engines.engine import API_VERSION as API_VERSION
    from engines.engine import Engine as Engine
    from engines.engine import EngineOptions as EngineOptions
    from engines.engine import Tier as Tier
    from engines.format.table import FileSpec as FileSpec
    from engines.runtime.control import Abandoned as Abandoned
    from engines.runtime.control import Control as Control
    from engines.runtime.control import Failure as Failure
    from engines.runtime.memory import map_shared as map_shared
    from engines.runtime.memory import touch as touch
    from engines.runtime.waiting import Ticker as Ticker
    from engines.runtime.watermark import Watermark as Watermark
    from engines.runtime.workers import Workers as Workers
    from engines.staging.arena import Arena as Arena
    from engines.staging.devices import HostBuffer as HostBuffer
    from engines.staging.ring import Ring as Ring
    from engines.staging.snapshot import PendingRead as PendingRead
    from engines.staging.snapshot import Snapshot as Snapshot
    from engines.staging.snapshot import SnapshotFile as SnapshotFile
    from engines.tuning import tuned as tuned
else:
    __all__, __getattr__, __dir__ = exports(__name__)
