"""Every test in this folder needs a GPU, and fails if the simulation reports a race while it runs."""

import pytest
import torch

from tests.gpu.races import SIMULATED, watching


def pytest_itemcollected(item):
    item.add_marker("gpu")
    needed = max(mark.kwargs.get("devices", 1) for mark in item.iter_markers("gpu"))
    if not torch.cuda.is_available():
        item.add_marker(pytest.mark.skip("needs a GPU; `make test-gpu` simulates one"))
    elif torch.cuda.device_count() < needed:
        item.add_marker(pytest.mark.skip(f"needs {needed} GPUs"))
    elif item.get_closest_marker("simulation") and not SIMULATED:
        item.add_marker(pytest.mark.skip("needs the simulated GPU"))


def _fail_on_races():
    with watching() as races:
        result = yield
    if races:
        pytest.fail("\n".join(["The simulated GPU reported races:", *races]), pytrace=False)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _fail_on_races())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _fail_on_races())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    return (yield from _fail_on_races())
