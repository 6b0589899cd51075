"""The conformance suite for engines, and real ranks to run tests on."""

from typing import TYPE_CHECKING

from engines.lazy import exports

if TYPE_CHECKING:
    from engines.testing.conformance import EngineConformance
    from engines.testing.ranks import RankError, run_ranks
    from engines.testing.storage import Faults
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "engines.testing.conformance": ["EngineConformance"],
            "engines.testing.ranks": ["RankError", "run_ranks"],
            "engines.testing.storage": ["Faults"],
        },
    )

__all__ = ["EngineConformance", "Faults", "RankError", "run_ranks"]
