import pytest

from engines.hosts import dcp


@pytest.fixture(autouse=True)
def fresh_engines():
    yield
    try:
        dcp.close()
    finally:
        dcp.configure()
