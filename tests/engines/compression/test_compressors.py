"""Finding compressors, doing without one, and the guide and the conformance kit for add-ons."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

import engines
from engines.compression import registry
from engines.testing import CompressorConformance, run_ranks
from tests.engines.compression.support import Broken, Deflate, Lossy, Unbounded, trained
from tests.engines.support import assert_same

GUIDE = (Path(__file__).parents[3] / "docs" / "compression.md").read_text()
FILES = dict(re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", GUIDE, re.DOTALL))


class TestZstd(CompressorConformance):
    compressor = "zstd"


@pytest.mark.slow
def test_the_guides_compressor_is_short_and_conforms(tmp_path, monkeypatch):
    assert len(FILES["zero_ckpt_deflate.py"].splitlines()) <= 20
    (source := tmp_path / "source").mkdir()
    for name, text in FILES.items():
        (source / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", source]
    subprocess.run(command, check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    suite = runpy.run_path(f"{source}/test_deflate.py")["TestDeflate"]()
    for test in (suite.test_round_trips, suite.test_garbled_data, suite.test_bombs, suite.test_no_torch):
        test()
    suite.test_checkpoints(tmp_path / "saved")
    engines.save(trained(), tmp_path / "saved", writer="decoupled", compression="deflate")
    assert_same(engines.load(tmp_path / "saved"), trained())


def test_the_kit_finds_faults(install):
    install(lossy=Lossy, unbounded=Unbounded)
    suite = CompressorConformance()
    for name, test, fault in (
        ("lossy", suite.test_round_trips, "did not come back"),
        ("unbounded", suite.test_bombs, "more than the stated size"),
    ):
        suite.compressor = name
        with pytest.raises(AssertionError, match=fault):
            test()


def test_a_bad_setting_is_refused_at_the_start(tmp_path, install, monkeypatch):
    install(foreign=Path)
    with pytest.raises(engines.CompressorError, match="Choose from: none, auto, foreign, zstd"):
        engines.Checkpointer(tmp_path, compression="zsdt")
    with pytest.raises(engines.CompressorError, match=r"squeezers.*is not a subclass"):
        engines.FolderWriter(compression="foreign")
    with pytest.raises(engines.ConfigError, match="none, zstd, auto"):
        engines.Checkpointer(tmp_path, compression=True)
    monkeypatch.setitem(sys.modules, "zstandard", None)
    monkeypatch.delitem(sys.modules, "engines.builtin.zstd", raising=False)
    with pytest.raises(engines.CompressorError, match=r"zero-ckpt\[zstd\]"):
        engines.Checkpointer(tmp_path, compression="auto")


def test_a_lossy_compressor_fails_the_save(tmp_path, install):
    install(lossy=Lossy)
    with pytest.raises(engines.SaveFailed, match="does not give back"):
        engines.save(trained(), tmp_path / "saved", compression="lossy")
    assert not list(tmp_path.glob("saved/*"))


def resume_without(directory):
    if dist.get_rank():
        registry.registered = lambda group: {}
    with engines.Checkpointer(directory, share_reads="always") as checkpointer:
        with pytest.raises(engines.CompressorError, match="Install squeezers"):
            checkpointer.resume(live := trained(3))
        assert_same(live, trained(3))


def test_a_missing_or_faulty_compressor_is_not_damage(tmp_path, install, cli):
    install(deflate=Deflate)
    for step, compression in ((1, "none"), (2, "deflate")):
        with engines.Checkpointer(tmp_path, compression=compression) as checkpointer:
            checkpointer.save(step, trained(step))
    run_ranks(resume_without, 2, tmp_path)
    for installed, problem in (
        ({"deflate": Broken}, "squeezers cannot decode it: not this version"),
        ({"deflate": Lossy}, "other bytes than were saved"),
        ({}, '"deflate", and is not damaged.*Install squeezers'),
    ):
        install(**installed)
        with engines.Checkpointer(tmp_path) as checkpointer:
            with pytest.raises(engines.CompressorError, match=problem):
                checkpointer.resume(live := trained(3))
            assert_same(live, trained(3))
    assert not list(tmp_path.glob("*/*.damaged"))
    assert cli("ls", tmp_path).status == 0
    assert "Install squeezers" in cli("verify", tmp_path, "--json").json["checkpoints"][1]["problem"]
