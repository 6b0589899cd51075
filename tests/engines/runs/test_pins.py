import errno
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import engines
from engines.catalog import leftovers, retention
from engines.catalog.entries import list_entries
from engines.catalog.pins import Pinned
from engines.hosts.lightning_folders import LightningFolders
from engines.hosts.numbered_folders import NumberedFolders
from engines.loading.trainer_runs import FOLDER_NAME
from engines.runs import pinning
from engines.storage.local import LocalLocation
from engines.storage.resolve import resolve
from engines.testing import run_ranks
from tests.engines.cli.samples import files, fill, folder
from tests.engines.faults.states import contents, debris, make, version_of


def steps(directory):
    return [entry.step for entry in list_entries(resolve(directory))]


@pytest.mark.parametrize("writer", ["fast", "decoupled"])
def test_a_running_job_keeps_what_is_pinned_until_it_is_unpinned(tmp_path, cli, writer):
    with engines.Checkpointer(tmp_path, keep_last=1, writer=writer) as ckpt:
        ckpt.save(1, make(1))
        ckpt.pin(1)
        ckpt.save(2, make(2)).wait()
        before = files(folder(tmp_path, 2))
        assert cli("pin", tmp_path, "--json").json["step"] == 2
        for step in (3, 4):
            ckpt.save(step, make(step)).wait()
        assert contents(tmp_path) == {1: 1, 2: 2, 4: 4} and files(folder(tmp_path, 2)) == before
        assert [each["pinned"] for each in cli("ls", tmp_path, "--json").json["checkpoints"]] == [1, 1, 0]
        assert "yes" in cli("inspect", folder(tmp_path, 1)).row("Pinned")
        assert ckpt.unpin(1) and not ckpt.unpin(1)
        ckpt.save(5, make(5))
    assert contents(tmp_path) == {2: 2, 5: 5}
    assert "pinned" in cli("prune", tmp_path, "--keep-last", 1).row("step-00000002")
    assert "--step" in cli("unpin", tmp_path).err and "It has: 2, 5" in cli("pin", tmp_path, "--step", 9).err
    assert cli("unpin", tmp_path, "--step", 2, "--json").json["changed"]
    cli("prune", tmp_path, "--keep-last", 1)
    assert steps(tmp_path) == [5] and debris(tmp_path) == []


@pytest.mark.parametrize("full", [False, True])
def test_a_pin_that_comes_after_the_listing_stops_the_removal(tmp_path, monkeypatch, full):
    directory = resolve(fill(tmp_path, {1: 0, 2: 0}))
    listed, before = list_entries(directory)[0], files(folder(tmp_path, 1))
    engines.pin(tmp_path, 1)

    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    if full:
        monkeypatch.setattr(LocalLocation, "write", no_room)
    with pytest.raises(Pinned):
        retention.remove(listed, directory)
    assert files(folder(tmp_path, 1)) == before


def test_a_pin_that_comes_too_late_says_so(tmp_path, monkeypatch):
    directory = resolve(fill(tmp_path, {1: 0, 2: 0}))
    waiting, outcome = threading.Event(), []

    def pin():
        with pytest.raises(engines.CheckpointNotFound, match="just before") as caught:
            engines.pin(tmp_path, 1)
        outcome.append(caught.value)

    def overtaken(*_):
        thread.start()
        assert waiting.wait(30)
        return False

    thread, await_removal = threading.Thread(target=pin), pinning._await_removal
    monkeypatch.setattr(pinning, "_await_removal", lambda *args: waiting.set() or await_removal(*args))
    monkeypatch.setattr(leftovers, "is_pinned", overtaken)
    retention.remove(list_entries(directory)[0], directory)
    thread.join()
    assert outcome and os.listdir(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize("links", [True, False])
def test_a_pinned_step_that_is_saved_again_is_moved_aside(tmp_path, monkeypatch, links):
    def refuse(*_):
        raise OSError(errno.EPERM, "No links here")

    if not links:
        monkeypatch.setattr(LocalLocation, "link", refuse)
    with engines.Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(1, make(1))
        ckpt.pin(1)
        ckpt.save(1, make(7))
        ckpt.load(state := make(0), 1)
        ckpt.save(2, make(2))
        assert version_of(state) == 7 and version_of(engines.load(tmp_path / "step-00000001.again-1")) == 1
        assert steps(tmp_path) == [1, 2] and ckpt.unpin(1)
        ckpt.save(3, make(3))
    assert os.listdir(tmp_path) == ["step-00000003"]


def test_the_hosts_rotation_leaves_a_pinned_folder(tmp_path):
    for name in ("checkpoint-1", "checkpoint-2", "checkpoint-3", "a.ckpt", "b.ckpt", "own"):
        engines.save(make(1), tmp_path / name)
    (tmp_path / "link").symlink_to(tmp_path / "own")
    for name in ("checkpoint-1", "a.ckpt", "link"):
        engines.pin(tmp_path / name)
    NumberedFolders(pattern=FOLDER_NAME, last_file="x", by_number=True).rotate(str(tmp_path), 1, [], [])
    lightning = LightningFolders({}, 1, collective=False)
    for name in ("a.ckpt", "b.ckpt"):
        lightning.remove(str(tmp_path / name))
    lightning.close()
    with engines.FolderWriter() as writer, pytest.warns(engines.CheckpointWarning, match="is pinned"):
        writer.remove(tmp_path / "own")
    left = {path.parent.name for path in tmp_path.glob("*/manifest.json")}
    assert left == {"checkpoint-1", "checkpoint-3", "a.ckpt", "own", "link"}


def _pins_in_tiers(root):
    tier = {"type": "nebula", "local_path": root / f"tier-{dist.get_rank()}", "persistent_time_interval": 1e6}
    with engines.Checkpointer(root / "run", writer=tier, keep_last=1) as ckpt:
        for step in range(1, 8):
            ckpt.save(step, make(step)).wait()
            if step == 3:  # The engine has passed 2 over, and has yet to decide about 3.
                ckpt.pin(2)
                ckpt.pin(3)
                assert ckpt.record(2, {"score": 1})


def test_a_pinned_step_that_only_the_nodes_tiers_have_reaches_the_directory(tmp_path):
    run_ranks(_pins_in_tiers, 2, tmp_path)
    assert contents(tmp_path / "run") == {2: 2, 3: 3, 7: 7}


def test_these_commands_start_without_torch(tmp_path):
    run = str(fill(tmp_path / "run", {1: 0}))
    commands = [
        ["pin", run],
        ["record", run, "--step", "1", "score=1"],
        ["history", run],
        ["copy", run, str(tmp_path / "copy")],
    ]
    script = f"import sys, engines.cli\nassert not any(map(engines.cli.main, {commands}))\n"
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules"], check=True)
    assert torch.equal(*(engines.load(tmp_path / x / "step-00000001")["own"][0] for x in ("run", "copy")))
