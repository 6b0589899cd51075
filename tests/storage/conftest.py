import contextlib

import pytest

from tests.rigs.mount import mounted


@pytest.fixture
def mount(tmp_path):
    """Each call gives another client of `tmp_path / "server"`, with the settings of `mounted`."""
    with contextlib.ExitStack() as mounts:
        made = []

        def another(**settings):
            at = tmp_path / f"client{len(made)}"
            made.append(mounts.enter_context(mounted(tmp_path / "server", at, **settings)))
            return made[-1]

        yield another
