"""The wheels, installed with no index on an ordinary GPU image, and run outside the checkout.

A new environment stands in for the image. It links to those of this one's packages that such an image has,
and to the few that a user must carry there. All others cannot be imported.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.oldest.bounds import PROJECTS, ROOT

pytestmark = [pytest.mark.oldest, pytest.mark.timeout(900)]
# With whatever these require.
ON_THE_IMAGE = [
    *("aiofiles", "numpy", "packaging", "pyyaml", "requests", "rich", "safetensors", "torch"),
    *("accelerate", "lightning", "matplotlib", "peft", "transformers"),
    *("hypothesis", "psutil", "pytest", "pytest-timeout"),
]
CARRIED = ["annotated-types", "pydantic", "pydantic-core", "stevedore", "torchdata", "xxhash"]
ENGINES = ["torch", "fast", "pinned", "decoupled", "nebula", "datastates"]
GPU_TESTS = [
    "tests/gpu/test_engines.py::test_saves_and_loads_are_ordered_with_the_callers_stream",
    "tests/gpu/test_zero.py",
]


def with_requirements(names):
    found, pending = set(), list(names)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in found:
            found.add(name)
            needs = map(Requirement, importlib.metadata.requires(name) or ())
            pending += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def link(name, site):
    package = importlib.metadata.distribution(name)
    tops = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
    # conda's setuptools has this older kind of metadata, which does not list itself.
    tops |= {folder.name for folder in package.locate_file("").glob(f"{name}-*.egg-info")}
    for top in tops:
        if not (site / top).is_symlink():
            (site / top).symlink_to(package.locate_file(top))


@dataclass
class Image:
    home: Path

    @property
    def programs(self):
        return self.home / "environment/bin"

    def run(self, program, *arguments):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [self.programs / program, *arguments],
            cwd=self.home,
            env={**variables, "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def on_gpu(self, *arguments):
        return self.run("python", "-m", "tests.gpu", *arguments)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(home := tmp_path_factory.mktemp("image"))
    venv.create(home / "environment", symlinks=True)
    (site,) = home.glob("environment/lib/python*/site-packages")
    for name in {*with_requirements(ON_THE_IMAGE), *CARRIED, "pip"}:
        link(name, site)
    for project in PROJECTS:
        build = [
            sys.executable,
            "-m",
            "hatchling",
            "build",
            "--target",
            "wheel",
            "--directory",
            home / "wheels",
        ]
        subprocess.run(build, cwd=project, check=True)
    image.run("python", "-m", "pip", "--isolated", "install", "--no-index", *home.glob("wheels/*.whl"))
    shutil.copytree(ROOT / "tests", home / "tests")
    shutil.copy(ROOT / "pyproject.toml", home)
    return image


def test_what_must_be_carried_is_small():
    files = [file for name in CARRIED for file in importlib.metadata.files(name) if file.suffix != ".pyc"]
    assert sum(file.locate().stat().st_size for file in files) < 12e6


def test_only_the_wheels_and_the_image_can_be_imported(image):
    script = "import importlib.util, sys; print(*(importlib.util.find_spec(name) for name in sys.argv[1:]))"
    absent = ["bitsandbytes", "moto", "s3fs", "torchao"]
    assert image.run("python", "-c", script, *absent).split() == ["None"] * len(absent)
    assert image.run("python", "-c", "import engines; print(engines.__file__)").startswith(str(image.home))


def test_the_doctor_finds_every_engine_fit(image):
    (image.home / "storage").mkdir()
    flags = ["--json", "--time-limit", "300s", "--max-size", "8MB"]
    report = json.loads(image.on_gpu(image.programs / "zero-ckpt", "doctor", "storage", *flags))
    found = {finding["check"]: finding for finding in report["findings"] if finding["section"] != "versions"}
    assert {(found[name]["status"], found[name]["figures"]["device"]) for name in ENGINES} == {
        ("ok", "cuda:0")
    }


@pytest.mark.parametrize(
    "command",
    [
        "engines.bench --size 1MB --engines decoupled,datastates --peers safetensors,dcp --plot plot.png",
        "engines.bench --train --size 1MB --tokens 8 --every 1 --steps 1 --engines pinned --snapshots auto "
        "--peers none --no-memory",
        "zero_core.bench --layers 2 --width 64 --vocabulary 256 --contenders zero-3,ddp",
    ],
    ids=["engines", "training", "zero"],
)
def test_the_benchmarks_run(image, tmp_path, command):
    image.on_gpu("-m", *command.split(), "--rounds", "1", "--json", tmp_path / "report.json")
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert rows and [row["error"] for row in rows if row["error"]] == []


def test_the_gpu_tests_run(image):
    image.on_gpu("-m", "pytest", "-q", "--collect-only", "tests/gpu")
    summary = image.on_gpu("-m", "pytest", "-q", *GPU_TESTS).splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary
