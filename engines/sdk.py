"""Everything that an engine is written against. The built-in engines use nothing else of the core.

Names are imported on first use, so a writer process that needs no torch does not get it.
"""

from typing import TYPE_CHECKING

from engines.lazy import exports

if TYPE_CHECKING:
    from engines.catalog.control import Abandoned, Control, Failure
    from engines.catalog.liveness import Ticker
    from engines.catalog.sink import Sink, SinkStream
    from engines.catalog.ticket import Commit, Ticket
    from engines.catalog.transaction import Transaction
    from engines.config import CheckpointConfig, Seconds, Size
    from engines.engine import API_VERSION, Engine, EngineOptions, Tier
    from engines.format.table import FileSpec
    from engines.staging.arena import Arena
    from engines.staging.devices import HostBuffer
    from engines.staging.ring import Ring
    from engines.staging.snapshot import Snapshot, SnapshotFile
    from engines.storage.memory import map_shared, touch
    from engines.storage.watermark import Watermark
    from engines.tiers.replica import Replica
    from engines.workers import Workers
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "engines.catalog.control": ["Abandoned", "Control", "Failure"],
            "engines.tiers.replica": ["Replica"],
            "engines.catalog.sink": ["Sink", "SinkStream"],
            "engines.catalog.ticket": ["Commit", "Ticket"],
            "engines.catalog.transaction": ["Transaction"],
            "engines.config": ["CheckpointConfig", "Seconds", "Size"],
            "engines.engine": ["API_VERSION", "Engine", "EngineOptions", "Tier"],
            "engines.format.table": ["FileSpec"],
            "engines.staging.arena": ["Arena"],
            "engines.staging.devices": ["HostBuffer"],
            "engines.staging.ring": ["Ring"],
            "engines.staging.snapshot": ["Snapshot", "SnapshotFile"],
            "engines.storage.memory": ["map_shared", "touch"],
            "engines.storage.watermark": ["Watermark"],
            "engines.workers": ["Workers"],
            "engines.catalog.liveness": ["Ticker"],
        },
    )

__all__ = [
    "API_VERSION",
    "Abandoned",
    "Arena",
    "CheckpointConfig",
    "Commit",
    "Control",
    "Engine",
    "EngineOptions",
    "Failure",
    "FileSpec",
    "HostBuffer",
    "Replica",
    "Ring",
    "Seconds",
    "Sink",
    "SinkStream",
    "Size",
    "Snapshot",
    "SnapshotFile",
    "Ticker",
    "Ticket",
    "Tier",
    "Transaction",
    "Watermark",
    "Workers",
    "map_shared",
    "touch",
]
