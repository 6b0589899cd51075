import os
import tempfile
from pathlib import Path

import pytest

from tests.engines.faults.disk import Disk


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path) as disk:
        yield disk


@pytest.fixture
def scratch(tmp_path):
    """For saves by the hundred: on a RAM disk a sync costs nothing."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path
    ) as folder:
        yield Path(folder, "scratch")
