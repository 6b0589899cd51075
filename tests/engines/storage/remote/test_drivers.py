"""fsspec drivers of the user's own, and whether a writer process can have them."""

import importlib

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import engines
from engines.storage import retry
from engines.storage.remote.urls import open_url
from tests.engines.storage.remote.test_engines import save_prune_and_resume, state_at
from tests.engines.storage.remote.test_locations import register


class Vault(LocalFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])


_INSTALLED = """
from fsspec.implementations.local import LocalFileSystem
class Vault(LocalFileSystem):
    protocol = "vault"
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("vault://"))
"""


def test_a_driver_with_an_entry_point_serves_a_writer_process(tmp_path, monkeypatch):
    (metadata := tmp_path / "vault-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: vault\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[fsspec.specs]\nvault = vault_driver:Vault\n")
    (tmp_path / "vault_driver.py").write_text(_INSTALLED)
    monkeypatch.syspath_prepend(tmp_path)
    fsspec.register_implementation("vault", importlib.import_module("vault_driver").Vault, clobber=True)
    save_prune_and_resume(f"vault://{tmp_path}/run", {}, ["decoupled"], 1000)


def test_one_registered_at_run_time_is_refused_with_the_way_out(tmp_path):
    url = f"{register(Vault)}://{tmp_path}"
    with (
        pytest.raises(
            engines.SaveFailed, match=r"Vault, was registered in this process.*fsspec.specs.*pinned"
        ),
        engines.Checkpointer(url, writer="decoupled") as checkpointer,
    ):
        checkpointer.save(1, state_at(1))
    save_prune_and_resume(url, {}, ["pinned"], 1000)


@pytest.mark.parametrize("base", [Vault, MemoryFileSystem])
def test_a_drivers_write_that_lost_its_answer_has_not_failed(tmp_path, monkeypatch, base):
    class Throttled(Exception):
        status_code = 503

    class Lossy(base):
        def pipe_file(self, *arguments, **options):
            super().pipe_file(*arguments, **options)
            if base is MemoryFileSystem:
                raise Throttled

        def mv(self, *arguments):
            super().mv(*arguments)
            raise Throttled

    monkeypatch.setattr(retry, "PAUSES", (0,) * 4)
    folder = open_url(f"{register(Lossy)}://{tmp_path}")
    folder.write("lease", b"mine", exclusive=True)
    assert (folder.read("lease", 9), folder.temporaries()) == (b"mine", [])
    folder.delete("lease")
