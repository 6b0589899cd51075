"""The conformance suites for engines and compressors, and real ranks to run tests on."""

from typing import TYPE_CHECKING

from engines.runtime.lazy import exports

if TYPE_CHECKING:
    from engines.testing.compressors import CompressorConformance as CompressorConformance
    from engines.testing.conformance import EngineConformance as EngineConformance
    from engines.testing.ranks import RankError as RankError
    from engines.testing.ranks import run_ranks as run_ranks
    from engines.testing.storage import Faults as Faults
else:
    __all__, __getattr__, __dir__ = exports(__name__)
