import pytest

from engines.compression import auto, registry
from tests.engines.cli.conftest import cli  # noqa: F401


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Registers compressors as the package `squeezers` would. A later call replaces them."""
    folder = tmp_path_factory.mktemp("site") / "squeezers-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: squeezers\nVersion: 1\n")
    monkeypatch.syspath_prepend(folder.parent)

    def register(**classes):
        points = "".join(f"{name} = {cls.__module__}:{cls.__name__}\n" for name, cls in classes.items())
        (folder / "entry_points.txt").write_text(f"[zero_ckpt.compressors]\n{points}")
        registry._load.cache_clear()

    yield register
    registry._load.cache_clear()


@pytest.fixture(autouse=True)
def no_measurements(monkeypatch):
    monkeypatch.setattr(auto, "_last_seen", {})
