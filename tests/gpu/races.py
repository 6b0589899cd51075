"""Collects the races that the simulation reports, from this process and from those that it starts."""

import contextlib
import os
import tempfile

SIMULATED = "SIMCUDA_LIBRARY" in os.environ


@contextlib.contextmanager
def watching():
    """Gives a list that holds the block's races once it has ended. No outer `watching` sees them."""
    races = []
    with tempfile.NamedTemporaryFile("r", prefix="races-") as log:
        outer = os.environ.get("SIMCUDA_LOG", "")
        os.environ["SIMCUDA_LOG"] = log.name
        try:
            yield races
        finally:
            os.environ["SIMCUDA_LOG"] = outer
            races.extend(dict.fromkeys(log.read().splitlines()))
