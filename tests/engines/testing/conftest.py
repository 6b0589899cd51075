import pytest

from tests.engines.testing import faulty


@pytest.fixture
def faulty_engines(tmp_path_factory, monkeypatch):
    """Registers each engine of faulty.py under its class's name."""
    folder = tmp_path_factory.mktemp("site") / "faulty-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    names = [name for name, cls in vars(faulty).items() if getattr(cls, "api_version", None)]
    points = "".join(f"{name} = {faulty.__name__}:{name}\n" for name in names)
    (folder / "entry_points.txt").write_text(f"[zero_ckpt.engines]\n{points}")
    monkeypatch.syspath_prepend(folder.parent)
