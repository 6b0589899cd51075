"""The built distributions, in a new environment with no extras. This downloads the dependencies."""

import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.package, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]
OPTIONAL = """
import importlib, subprocess, sys, torch, engines
from zero_core import ZeroPlugin

def plugin(use, **keys):
    with ZeroPlugin(**keys) as zero:
        use(zero)

loopback = {"endpoint_url": "http://127.0.0.1:9", "key": "x", "secret": "x"}
layers = lambda: torch.nn.Sequential(torch.nn.Linear(16, 16))
for extra, call in {
    "s3": lambda: engines.Checkpointer("s3://bucket/run", storage_options=loopback).steps(),
    "lora": lambda: plugin(lambda zero: zero.enable_lora(layers(), {"r": 2})),
    "fp8": lambda: plugin(lambda zero: zero.configure(layers()), use_fp8=True, precision="bf16"),
    "lightning": lambda: importlib.import_module("engines.hosts.lightning"),
    "hf": lambda: importlib.import_module("engines.hosts.trainer"),
    "deepspeed": lambda: importlib.import_module("engines.hosts.deepspeed"),
}.items():
    try:
        call()
    except Exception as error:
        assert f"[{extra}]" in str(error), (extra, repr(error))
    else:
        raise AssertionError(extra)
bench = [sys.executable, "-m", "engines.bench", "--size", "1MB", "--plot", "a.png"]
plot = subprocess.run(bench, capture_output=True, text=True)
assert "[bench]" in plot.stderr and "Traceback" not in plot.stderr, plot.stderr
"""


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["AWS_EC2_METADATA_DISABLED"] = "true"
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    for project in (ROOT, *sorted(ROOT.glob("plugins/*/"))):
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True, symlinks=True)
    run(folder / "bin" / "pip", "install", "--quiet", os.environ.get("TORCH", "torch"), cwd=folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def test_each_distribution_has_its_licence_types_and_metadata(dist):
    wheels, sdists = sorted(dist.glob("*.whl")), sorted(dist.glob("*.tar.gz"))
    assert len(wheels) == len(sdists) == 3
    for wheel, sdist in zip(wheels, sdists, strict=True):
        with zipfile.ZipFile(wheel) as files, tarfile.open(sdist) as sources:
            names = files.namelist()
            metadata = files.read(next(name for name in names if name.endswith("/METADATA"))).decode()
            assert {"LICENSE", "py.typed"} <= {Path(name).name for name in names}
            assert "LICENSE" in {Path(name).name for name in sources.getnames()}
            assert not any(name.startswith("tests") for name in names)
            for field in ("License-Expression: Apache-2.0", "Requires-Python", "Summary", "Author"):
                assert field in metadata


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_the_main_job_runs_outside_the_checkout(dist, programs, tmp_path, source):
    run(programs / "pip", "uninstall", "--yes", "zero-ckpt", cwd=tmp_path)
    wanted = sorted(dist.glob("*.whl")) if source == "wheel" else [f"git+{ROOT.as_uri()}"]
    run(programs / "pip", "install", "--quiet", *wanted, cwd=tmp_path)
    for script in ROOT.glob("docs/examples/demo*.py"):
        shutil.copy(script, tmp_path)
    assert "The losses agree" in run(programs / "python", "demo.py", cwd=tmp_path)
    assert ("nebula" in run(programs / "zero-ckpt", "engines", cwd=tmp_path)) == (source == "wheel")
    if source == "wheel":
        run(programs / "python", "-c", OPTIONAL, cwd=tmp_path)
        peer = ROOT / "tests/engines/convert/cases/deepspeed_stage2_bf16/checkpoint"
        for command in (
            ["import", peer, "run"],
            ["verify", "run"],
            ["export", "run", "out", "--to", "torch"],
        ):
            run(programs / "zero-ckpt", *command, cwd=tmp_path)
