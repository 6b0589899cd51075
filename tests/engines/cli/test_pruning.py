import subprocess
import sys

import pytest
import torch

import engines
from tests.engines.cli.samples import files, fill, flip, folder, from_the_future


@pytest.fixture
def run(tmp_path):
    return fill(tmp_path / "run", {10: 0.9, 20: 0.1, 30: 0.2, 50: 0.7, 40: 0.8})


def steps(directory):
    return sorted(int(path.parent.name[5:]) for path in directory.glob("step-*/manifest.json"))


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--keep-last 1", [40]),
        ("--keep-every 25", [40, 50]),
        ("--keep-best loss", [20, 40]),
        ("--keep-best loss --best-mode max --best-count 2", [10, 40]),
        ("--keep-last 2 --keep-every 30 --keep-best loss", [20, 30, 40, 50]),
    ],
)
def test_a_dry_run_tells_what_the_real_one_does(cli, run, flags, kept):
    before = files(run)
    dry = cli("prune", run, *flags.split(), "--dry-run", "--json").json
    assert files(run) == before
    real = cli("prune", run, *flags.split(), "--json")
    assert (real.status, real.json | {"dry_run": True}) == (0, dry)
    assert steps(run) == sorted(c["step"] for c in dry["kept"]) == kept
    assert len(list(run.iterdir())) == len(kept) and cli("verify", run).status == 0


def test_flags_replace_the_keys_of_a_config(cli, run, tmp_path):
    config = tmp_path / "train.yaml"
    config.write_text(f"checkpoint: {{directory: {run}, keep_last: 4, keep_best: loss}}")
    assert "removed" in cli("prune", "--config", config).row("step-00000010")
    cli("prune", "--config", config, "--keep-last", 1, "--best-count", 2)
    assert steps(run) == [20, 30, 40]


def test_a_damaged_checkpoint_takes_no_sound_ones_place(cli, run):
    flip(folder(run, 40))
    flip(folder(run, 20))
    unread = cli("prune", run, "--keep-last", 1, "--no-verify", "-n", "--json")
    assert [c["step"] for c in unread.json["kept"]] == [40]
    result = cli("prune", run, "--keep-last", 1, "--keep-best", "loss")
    assert result.status == 1 and "step-00000040 does not count" in result.err
    assert steps(run) == [30, 40, 50]


def test_debris_goes_and_what_is_foreign_or_newer_stays(cli, run):
    (folder(run, 10) / "mine.txt").write_text("mine")
    from_the_future(folder(run, 20))
    folder(run, 60).mkdir()
    (folder(run, 60) / "000006-0123abcd.pending").touch()
    assert cli("prune", run, "--keep-last", 1).status == 0
    assert steps(run) == [20, 40] and not folder(run, 60).exists()
    assert [path.name for path in folder(run, 10).iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "No rule"),
        ("--keep-last 0", "keep_last"),
        ("--keep-best val_loss", "They have: loss"),
        ("--keep-best score", "--best-mode"),
        ("--keep-last 1 --best-count 2", "need --keep-best"),
    ],
)
def test_a_mistake_removes_nothing(cli, run, flags, message):
    result = cli("prune", run, *flags.split())
    assert result.status == 2 and message in result.err and len(steps(run)) == 5


def test_only_a_directory_of_steps_is_pruned(cli, run, tmp_path):
    engines.save(torch.ones(1), tmp_path / "named" / "last.ckpt")
    for path in (folder(run, 10), tmp_path / "named", tmp_path / "absent"):
        assert cli("prune", path, "--keep-last", 1).status == 2
    assert not (tmp_path / "absent").exists()


HOLD = """
import sys
from engines.catalog.lease import Lease
from engines.storage.resolve import resolve
Lease(resolve(sys.argv[1]), "0123abcd", 5)
print(flush=True)
sys.stdin.read()
"""


def test_a_running_jobs_directory_is_refused_and_a_dead_ones_is_not(cli, run):
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, run], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        result = cli("prune", run, "--keep-last", 1)
        assert result.status == 2 and f"process {job.pid}" in result.err and len(steps(run)) == 5
        assert cli("prune", run, "--keep-last", 1, "--dry-run").status == 0
        job.kill()
    assert cli("prune", run, "--keep-last", 1).status == 0
    assert [path.name for path in run.iterdir()] == ["step-00000040"]
