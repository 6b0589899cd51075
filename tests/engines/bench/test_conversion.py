"""The conversion benchmark, on a small checkpoint that DeepSpeed wrote."""

import contextlib
import io
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from engines.bench.command import main
from engines.testing import run_ranks

CASES = Path(__file__).parents[1] / "convert" / "cases"
CASE = CASES / "deepspeed_stage2_bf16"
# In place of DeepSpeed's script, which needs DeepSpeed.
SCRIPT = "import shutil, sys; shutil.copytree(sys.argv[1] + '/../weights', sys.argv[2])"

pytestmark = pytest.mark.slow


def as_python(*arguments):
    """What `python ARGUMENTS` would print."""
    as_module = arguments[0] == "-m"
    sys.argv = [str(argument) for argument in arguments[as_module:]]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            (runpy.run_module if as_module else runpy.run_path)(sys.argv[0], run_name="__main__")
        except SystemExit as exit:
            assert not exit.code
    return printed.getvalue()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    # Forked, since 15 new interpreters would spend a minute importing torch.
    monkeypatch.setattr(
        "engines.bench.suites.conversion._python", lambda *arguments: run_ranks(as_python, 1, *arguments)[0]
    )
    shutil.copytree(CASE / "checkpoint", tmp_path / "deepspeed")
    shutil.copy(CASES / "config.json", tmp_path / "deepspeed")
    (tmp_path / "deepspeed" / "zero_to_fp32.py").write_text(SCRIPT)
    return tmp_path


def convert(folder, only):
    status = main(
        ["--convert", str(folder), "--only", only, "--rounds", "1", "--json", str(folder / "r.json")]
    )
    report = json.loads((folder / "r.json").read_text())
    return status, {row["name"]: row["error"] for row in report["rows"]}, report["targets"]


def test_each_conversion_is_weighed(folder):
    status, errors, targets = convert(folder, "memory")
    assert list(errors.values()) == [None] * 9
    assert [(target["bound"], target["met"]) for target in targets] == [(500e6, True)] * 9
    assert status == 0


def test_every_route_must_give_the_weights_of_the_script(folder):
    expected = load_file(CASE / "expected.safetensors")
    weights = {key.removeprefix("model/"): t for key, t in expected.items() if key.startswith("model/")}
    weights["transformer.wpe.weight"][0, 0] += 1
    (folder / "weights").mkdir()
    save_file(weights, folder / "weights" / "model.safetensors")
    status, errors, _ = convert(folder, "speed")
    assert (status, errors.pop("zero_to_fp32.py"), len(errors)) == (1, None, 3)
    for error in errors.values():
        assert " in 1 of " in error and error.endswith("such as transformer.wpe.weight")
