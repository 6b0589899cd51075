import pytest
import torch

from tests.s3 import s3, s3_server, s3_stays_on_loopback  # noqa: F401


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
