"""Builds, installs and runs the code of docs/writing-an-engine.md."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import engines
from engines import sdk
from engines.testing import EngineConformance

GUIDE = (Path(__file__).parents[3] / "docs" / "writing-an-engine.md").read_text()
FILES = dict(re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", GUIDE, re.DOTALL))
TESTS = [name for name in dir(EngineConformance) if name.startswith("test_")]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("target")
    for name, text in FILES.items():
        (source / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", target, source], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(target)
        yield source


def test_the_engine_is_short_and_works(project, tmp_path, monkeypatch):
    assert len(FILES["zero_ckpt_throttled.py"].splitlines()) <= 30
    monkeypatch.chdir(tmp_path)
    model = runpy.run_path(f"{project}/train.py")["model"]
    with engines.open_checkpoint("checkpoints/step-00000001") as saved:
        assert saved.summary.engine == "throttled"
        assert torch.equal(saved.read(saved.tree())["model"]["weight"], model.weight)


@pytest.mark.parametrize(
    "test", [name if "isolation" in name else pytest.param(name, marks=pytest.mark.slow) for name in TESTS]
)
def test_it_conforms(project, tmp_path, test):
    getattr(runpy.run_path(f"{project}/test_throttled.py")["TestThrottled"](), test)(tmp_path)


def test_the_reference_names_the_whole_interface():
    members = [name for cls in (sdk.Engine, sdk.Ring) for name in vars(cls) if not name.startswith("_")]
    members += [name for name in vars(sdk.Replica) if not name.startswith("_")]
    assert [name for name in members if not re.search(rf"[`.]{name}\b", GUIDE)] == []
