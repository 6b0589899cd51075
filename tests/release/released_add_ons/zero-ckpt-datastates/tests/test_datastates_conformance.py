import pytest

from engines.testing import EngineConformance


class TestDataStates(EngineConformance):
    """With a cache that is smaller than some of the suite's states, and larger than others."""

    writer = {"type": "datastates", "host_cache_size": "4MiB"}  # noqa: RUF012


@pytest.mark.slow
class TestDefaultCache(EngineConformance):
    writer = "datastates"


@pytest.mark.slow
class TestTinyCache(EngineConformance):
    writer = {"type": "datastates", "host_cache_size": "32KiB"}  # noqa: RUF012
