"""Checkpoints whose files are symbolic links into a cache, as DVC and the Hugging Face hub make them."""

import os

import pytest

import engines
from engines.cli import main
from tests.engines.faults.states import blank, folder, make, version_of

SIZE = 100_000


@pytest.fixture(params=["*", "*.safetensors"])
def run(tmp_path, request):
    """Step 2 is made of links, and the cache must come through untouched."""
    with engines.Checkpointer(tmp_path / "run") as ckpt:
        for step in (1, 2):
            ckpt.save(step, make(step, SIZE))
    next(tmp_path.glob("run/*/.zero-ckpt-history-*")).unlink()
    (cache := tmp_path / "cache").mkdir()
    for file in folder(tmp_path / "run", 2).glob(request.param):
        file.symlink_to(os.path.relpath(file.rename(cache / file.name), file.parent))
    before = {file: file.read_bytes() for file in cache.iterdir()}
    yield tmp_path / "run"
    assert {file: file.read_bytes() for file in cache.iterdir()} == before
    assert not list(tmp_path.rglob("*.damaged"))


def test_they_load_with_the_option_and_are_refused_by_its_name(run, capsys):
    step = folder(run, 2)
    with engines.Checkpointer(run) as ckpt, engines.FolderWriter() as folders:
        for load in (ckpt.resume, lambda state: folders.load(state, step), lambda _: engines.load(step)):
            with pytest.raises(engines.LinkRefused, match=r"follow_links.*--follow-links"):
                load(blank(SIZE))
        ckpt.save(3, make(3))
    assert version_of(engines.load(step, follow_links=True)) == 2
    with (
        engines.Checkpointer(run, follow_links=True) as ckpt,
        engines.FolderWriter(follow_links=True) as folders,
    ):
        assert ckpt.load(state := blank(SIZE), step=2).step == version_of(state) == 2
        assert folders.load(state := blank(SIZE), step).step == version_of(state) == 2
    assert main(["ls", str(run)]) == 0
    for command in (
        ["verify", step],
        ["diff", step, step],
        ["export", step, run.parent / "out.pt", "--to=torch"],
    ):
        assert main([*map(str, command), "--follow-links"]) == 0
    capsys.readouterr()
    assert main(["verify", str(step)]) == 2 and "--follow-links" in capsys.readouterr().out


def test_a_link_that_leads_nowhere_is_no_damage(run):
    cache = (run.parent / "cache").rename(run.parent / "away")
    with (
        engines.Checkpointer(run, follow_links=True) as ckpt,
        pytest.raises(engines.LinkRefused, match="nowhere"),
    ):
        ckpt.resume(blank(SIZE))
    cache.rename(run.parent / "cache")


@pytest.mark.parametrize("follow", [False, True])
def test_saving_and_pruning_go_on(run, follow):
    unread = not follow and (folder(run, 2) / "manifest.json").is_symlink()
    with engines.Checkpointer(run, keep_last=1, follow_links=follow) as ckpt:
        ckpt.save(3, make(3))
    assert sorted(os.listdir(run)) == ["step-00000002"] * unread + ["step-00000003"]


@pytest.mark.parametrize("follow", [False, True])
def test_a_save_replaces_the_links(run, follow):
    with engines.Checkpointer(run, follow_links=follow) as ckpt:
        ckpt.save(2, make(3))
    engines.save(make(4), folder(run, 2))
    assert version_of(engines.load(folder(run, 2))) == 4
    assert not any(file.is_symlink() for file in folder(run, 2).iterdir())


def test_a_folder_writer_removes_them(run):
    with engines.FolderWriter() as folders:
        folders.remove(folder(run, 2))
    assert not folder(run, 2).exists()


def test_an_incremental_save_inherits_no_link(run):
    with engines.Checkpointer(run, incremental=True, follow_links=True) as ckpt:
        ckpt.resume(state := blank(SIZE))
        ckpt.save(3, state)
    assert version_of(engines.load(folder(run, 3))) == 2
