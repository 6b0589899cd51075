import gc
import random

import numpy as np
import pytest
import torch

from engines.testing import ranks
from tests.s3 import s3, s3_server, s3_stays_on_loopback  # noqa: F401

pytest.register_assert_rewrite("tests.engines.faults.states")
ranks._PRELOAD.append("tests.warm")


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers in every run, whichever tests ran before it."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports make little garbage, and much work for the collector.
    try:
        return (yield)
    finally:
        gc.freeze()  # A full collection would take half a second over all that the tests have imported.
        gc.enable()
