import getpass
import socket

import pytest
import torch

import engines
from tests.engines.cli.samples import files, fill, flip, folder, from_the_future, state


@pytest.fixture
def run(tmp_path):
    return fill(tmp_path / "run", {10: 0.5, 30: float("nan"), 20: 0.25})


def test_ls_lists_in_the_order_of_saving(cli, run):
    (run / "logs").mkdir()
    (run / "logs" / "manifest.json").write_text('{"version": 3}')
    (run / "notes.txt").write_text("mine")
    folder(run, 40).mkdir()
    (folder(run, 40) / "000004-0123abcd.pending").touch()
    result = cli("ls", run, "--json")
    listed = result.json["checkpoints"]
    assert result.status == 0
    assert [(c["step"], c["metrics"]["loss"]) for c in listed] == [(10, 0.5), (30, None), (20, 0.25)]
    assert {c["status"] for c in listed} == {"committed"}
    assert cli("ls", run).row("step-00000020").split()[-4:] == ["kB", "1", "fast", "loss=0.25"]


def test_ls_takes_a_checkpoint_an_empty_folder_and_folders_of_any_name(cli, run, tmp_path):
    assert [c["step"] for c in cli("ls", folder(run, 30), "--json").json["checkpoints"]] == [30]
    (tmp_path / "named").mkdir()
    assert cli("ls", tmp_path / "named", "--json").json["checkpoints"] == []
    for name in ("z.ckpt", "a.ckpt"):
        engines.save({"x": torch.ones(2)}, tmp_path / "named" / name)
    assert [c["name"] for c in cli("ls", tmp_path / "named", "--json").json["checkpoints"]] == [
        "z.ckpt",
        "a.ckpt",
    ]


def test_ls_shows_lost_manifests_and_what_a_job_found_damaged(cli, run):
    flip(folder(run, 20))
    with engines.Checkpointer(run) as checkpointer, pytest.warns(engines.CheckpointWarning):
        assert checkpointer.resume(state(1)) == 30
        checkpointer.save(31, state(31))
    (folder(run, 10) / "manifest.json").unlink()
    from_the_future(folder(run, 30))
    result = cli("ls", run, "--json")
    assert result.status == 1
    assert [c["status"] for c in result.json["checkpoints"]] == [
        "damaged",
        "unsupported",
        "damaged",
        "committed",
    ]
    assert "manifest.json is damaged" in cli("ls", run).row("step-00000010")


def test_inspect_tells_who_and_what(cli, run):
    found = cli("inspect", run, "--json").json
    assert found["step"] == 20
    assert {s["name"]: (s["tensors"], s["bytes"], s["values"]) for s in found["sections"]} == {
        "model": (2, 2410, 0),
        "optimizer": (1, 28, 1),
        "own": (1, 16, 0),
    }
    text = cli("inspect", folder(run, 10), "--tensors")
    assert f"{getpass.getuser()}@{socket.gethostname()}" in text.row("By")
    assert "[20, 30]" in text.row("model/embed.weight") and "also model/head.weight" in text.out
    assert "rank 0" in text.out and "embed" not in cli("inspect", run).out


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("bias", ["model/bias"]),
        ("*head*", ["model/embed.weight"]),
        ("optimizer/state/[0]/*", ["optimizer/state/[0]/exp_avg"]),
        ("b?as", []),
    ],
)
def test_inspect_filters_tensors(cli, run, pattern, names):
    assert [t["name"] for t in cli("inspect", run, "--tensors", pattern, "--json").json["tensors"]] == names


def test_inspect_never_shows_an_older_checkpoint_for_a_damaged_newest(cli, run):
    (folder(run, 20) / "manifest.json").write_text("{")
    result = cli("inspect", run)
    assert (result.status, result.out) == (1, "") and "step-00000020" in result.err


def test_verify_names_each_damaged_file_and_changes_nothing(cli, run):
    assert cli("verify", run).status == 0
    flipped = flip(folder(run, 10))
    (lost,) = folder(run, 20).glob("*.safetensors")
    lost.unlink()
    before = files(run)
    result = cli("verify", run, "--json")
    assert result.status == 1
    assert [(c["status"], c["file"]) for c in result.json["checkpoints"]] == [
        ("damaged", str(flipped)),
        ("sound", None),
        ("damaged", str(lost)),
    ]
    assert cli("verify", folder(run, 30)).status == 0
    text = cli("verify", folder(run, 30), folder(run, 10))
    assert text.status == 1 and flipped.name in text.out
    assert files(run) == before


def test_verify_finds_a_checkpoint_under_another_steps_name(cli, run):
    folder(run, 10).rename(folder(run, 11))
    assert cli("verify", folder(run, 11)).status == 1


def test_verify_vouches_for_nothing_that_it_did_not_read(cli, run, tmp_path):
    from_the_future(folder(run, 30))
    result = cli("verify", run)
    assert result.status == 2 and "unsupported" in result.row("step-00000030")
    (tmp_path / "empty").mkdir()
    assert cli("verify", tmp_path / "empty").status == 2


def test_a_checkpoint_that_a_job_prunes_during_verify_is_not_damage(cli, run, monkeypatch):
    verify = engines.Checkpoint.verify

    def pruned_first(self, progress):
        if self.summary.step == 10:
            with engines.FolderWriter() as folders:
                folders.remove(self.path)
        verify(self, progress)

    monkeypatch.setattr(engines.Checkpoint, "verify", pruned_first)
    result = cli("verify", run, "--json")
    assert (result.status, [c["status"] for c in result.json["checkpoints"]]) == (
        0,
        ["gone", "sound", "sound"],
    )


def test_a_final_save_into_the_directory_itself_hides_no_step(cli, run):
    engines.save({"final": torch.ones(2)}, run)
    assert [c["step"] for c in cli("ls", run, "--json").json["checkpoints"]] == [None, 10, 30, 20]
    assert len(cli("verify", run, "--json").json["checkpoints"]) == 4
    assert cli("inspect", run, "--json").json["path"] == str(run)
