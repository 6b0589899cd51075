import contextlib
import functools

import pytest

from tests.rigs.emulators import AzureContainer, GcsBucket, azure_server, gcs_server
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


@pytest.fixture(scope="session")
def emulator(s3_stays_on_loopback, tmp_path_factory):
    """Gives the front of a kind of emulator, which is started at its first use."""
    with contextlib.ExitStack() as servers:
        yield functools.cache(lambda start: servers.enter_context(start(tmp_path_factory.mktemp("emulator"))))


@pytest.fixture(params=["gcs", "azure"])
def store(request, emulator):
    """A new bucket, with `url`, `options`, `weather` and `fail` as `s3` has them."""
    start, kind = {"gcs": (gcs_server, GcsBucket), "azure": (azure_server, AzureContainer)}[request.param]
    bucket = kind(emulator(start))
    yield bucket
    bucket.mend()
