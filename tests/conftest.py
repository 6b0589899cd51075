import gc

import pytest

from engines.testing import ranks
from tests.s3 import s3, s3_server, s3_stays_on_loopback  # noqa: F401

pytest.register_assert_rewrite("tests.engines.faults.states")
ranks._PRELOAD.append("tests.warm")


def pytest_collection_finish():
    gc.freeze()  # A full collection would take half a second over all that the tests have imported.
