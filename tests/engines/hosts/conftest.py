import pytest
import torch

from engines.testing import Faults


@pytest.fixture
def faults(tmp_path):
    with Faults(tmp_path / "faults").installed() as faults:
        try:
            yield faults
        finally:
            faults.mend()


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """As the ranks have, since the count changes the rounding."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
