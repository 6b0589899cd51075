import shutil

import pytest

from tests.engines.convert.peers import CASES


@pytest.fixture
def copy_of(tmp_path):
    """A case's checkpoint, in a copy that the test may damage."""
    return lambda case: shutil.copytree(CASES / case / "checkpoint", tmp_path / case)
