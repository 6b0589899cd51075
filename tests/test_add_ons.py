"""The two add-ons with the rest of the product. Their own tests are in plugins/."""

import hashlib
import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

import engines
from engines.testing import run_ranks
from zero_core import ZeroPlugin

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests" / "release" / "released_add_ons"
ADD_ONS = ["nebula", "datastates"]
TRAIN = """
import sys, torch, engines
assert engines.__file__.startswith(sys.prefix)
for name in sys.argv[1:]:
    writer = {"type": name, "local_path": "tier"} if name == "nebula" else name
    try:
        with engines.Checkpointer(name, writer=writer) as ckpt:
            ckpt.save(7, {"w": torch.arange(5.0)})
        print(ckpt.engine, engines.load(f"{name}/step-00000007")["w"].sum().item())
    except engines.EngineNotFound as error:
        print(error)
"""


class Environment:
    """A new virtual environment that borrows this one's dependencies, and nothing of the project."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        (folder / "borrowed").mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "zero_ckpt" not in entry.name and entry.name not in ("engines", "zero_core"):
                (folder / "borrowed" / entry.name).symlink_to(entry)
        (site,) = folder.glob("venv/lib/python*/site-packages")
        (site / "borrowed.pth").write_text(str(folder / "borrowed"))

    def run(self, program, *arguments):
        command = [self.folder / "venv" / "bin" / program, *arguments]
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *projects):
        self.run(
            "python", "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-compile", *projects
        )


@pytest.mark.slow
def test_pip_install_is_all_that_an_add_on_needs(tmp_path):
    new = Environment(tmp_path)
    new.install(ROOT)
    refusals = new.run("python", "-c", TRAIN, *ADD_ONS)
    for name in ADD_ONS:
        assert f"It comes with the add-on zero-ckpt-{name}" in refusals
    new.install(*(ROOT / "plugins" / f"zero-ckpt-{name}" for name in ADD_ONS))
    assert new.run("python", "-c", TRAIN, *ADD_ONS).splitlines() == [f"{name} 10.0" for name in ADD_ONS]
    listing = new.run("zero-ckpt", "engines")
    for word in ("zero-ckpt-nebula", "local_path", "zero-ckpt-datastates", "host_cache_size"):
        assert word in listing
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/zero_ckpt_*/py.typed"))) == 2
    flags = ["--size", "2MB", "--rounds", "1", "--peers", "none", "--no-memory"]
    table = new.run("python", "-m", "engines.bench", *flags, "--option", "nebula.local_path={disk}")
    rows = [line.strip("│┃| ").split()[:1] for line in table.splitlines()]
    assert ["nebula"] in rows and ["datastates"] in rows
    new.run("python", "-m", "pip", "uninstall", "-y", *(f"zero-ckpt-{name}" for name in ADD_ONS))
    for name in ADD_ONS:
        new.run("zero-ckpt", "verify", name)


def test_the_released_add_ons_are_unchanged():
    sources = b"".join(file.read_bytes() for file in sorted(RELEASED.glob("*/**/*.py")))
    assert hashlib.sha256(sources).hexdigest()[:16] == "28d8c2b3b240bc1f", "users have these: change the core"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_released_add_ons_pass_their_own_tests_with_this_core(tmp_path):
    new = Environment(tmp_path)
    copy = shutil.copytree(RELEASED, tmp_path / "released")
    new.install(ROOT, *(copy / f"zero-ckpt-{name}" for name in ADD_ONS))
    assert new.run("python", "-c", TRAIN, *ADD_ONS).splitlines() == [f"{name} 10.0" for name in ADD_ONS]
    # The conformance suite is the core's and not theirs, so a part of it is enough.
    chosen = "not conformance or deferred_snapshots or several_ranks"
    report = new.run("python", "-m", "pytest", "-k", chosen, f"--basetemp={tmp_path / 'tests'}", copy)
    for file in copy.glob("*/tests/test_*.py"):
        assert f"{file.name} ." in report


def writers(folder):
    return [
        {"type": "nebula", "local_path": folder / "tier"},
        {"type": "datastates", "host_cache_size": "2MiB"},
    ]


def test_both_write_to_an_object_store(tmp_path, s3):
    weights = torch.rand((9 << 20) // 4)  # More than one part, and a part is more than the cache.
    for writer in writers(tmp_path):
        where = {"directory": f"{s3.url}/{writer['type']}", "storage_options": s3.options}
        with engines.Checkpointer(writer=writer, **where) as ckpt:
            ckpt.save(1, {"w": weights})
        live = {"w": torch.zeros_like(weights)}
        with engines.Checkpointer(**where) as ckpt:
            assert ckpt.resume(live) == 1
        assert torch.equal(live["w"], weights)
    assert s3.uploads() == []


def train(checkpoint, stop):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(7, 13), torch.nn.ReLU(), torch.nn.Linear(13, 5))
    with ZeroPlugin(stage=2, precision="bf16", checkpoint=checkpoint) as zero:
        model, optimizer = zero.configure(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        start = zero.resume()
        for step in range(start + 1, stop + 1):
            batch = torch.randn(4, 7, generator=torch.manual_seed(10 * step + torch.distributed.get_rank()))
            optimizer.backward(model(batch).float().square().mean())
            optimizer.step()
            optimizer.zero_grad()
            zero.save(step)
        return start, model.full_state_dict()


def interrupt_and_compare(folder):
    _, expected = train({"directory": folder / "unbroken"}, 4)
    for writer in writers(folder):
        checkpoint = {"directory": folder / writer["type"], "writer": writer}
        train(checkpoint, 2)
        start, found = train(checkpoint, 4)
        assert start == 2
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_zero_training_resumes_exactly_through_both(tmp_path):
    run_ranks(interrupt_and_compare, 2, tmp_path)


def test_a_deepspeed_file_chooses_either(tmp_path, monkeypatch):
    monkeypatch.setattr("zero_ckpt_nebula.folders._RAM_DISK", str(tmp_path))
    sections = {
        "nebula": {"nebula": {"enabled": True, "persistent_time_interval": 0}},
        "datastates": {"datastates_ckpt": {"host_cache_size": 0.01}},
    }
    for name, section in sections.items():
        (tmp_path / "ds.json").write_text(json.dumps(section))
        with engines.Checkpointer.from_config(tmp_path / "ds.json", directory=tmp_path / name) as ckpt:
            handle = ckpt.save(1, {"n": 3})
            assert handle.wait_persisted(30) and ckpt.engine == name
        assert engines.load(tmp_path / name / "step-00000001") == {"n": 3}
