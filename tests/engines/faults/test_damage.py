"""Damage is found, named on every rank, and fallen back from. What is not damage is not."""

import errno
import os
import shutil

import pytest
import torch
import torch.distributed as dist

import engines
from engines.storage import retry
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, MANIFEST, Disk
from tests.engines.faults.states import blank, flip, folder, listed, make, rank, resumed, version_of

HARMS = {
    "flip": lambda file, other: flip(file),
    "flip the first byte": lambda file, other: flip(file, 0),
    "flip the last byte": lambda file, other: flip(file, -1),
    "truncate": lambda file, other: os.truncate(file, file.stat().st_size - 1),
    "empty": lambda file, other: os.truncate(file, 0),
    "extend": lambda file, other: os.truncate(file, file.stat().st_size + 1),
    "delete": lambda file, other: file.unlink(),
    "swap": lambda file, other: shutil.copy(other, file),
}


def save_steps(directory, *steps, size=600, **keys):
    with engines.Checkpointer(directory, **keys) as ckpt:
        for step in steps:
            ckpt.save(step, make(step, size))


def data_file(directory, step):
    return max(folder(directory, step).glob("*.safetensors"))


def _harm_each_file(directory, writer):
    save_steps(directory, 1, 2, writer=writer)
    dist.barrier()
    pairs = list(zip(*(sorted(folder(directory, step).glob("[!.]*")) for step in (2, 1)), strict=True))
    dist.barrier()
    with engines.Checkpointer(directory) as ckpt:
        for file, other in pairs:
            for harm in HARMS.values():
                if rank() == 0:
                    sound = file.read_bytes()
                    harm(file, other)
                dist.barrier()
                with pytest.raises(engines.CorruptCheckpoint, match=file.name) as error:
                    ckpt.load(blank(), step=2)
                assert error.value.path == str(file)
                with pytest.warns(engines.CheckpointWarning, match=file.name):
                    assert ckpt.resume(state := blank()) == version_of(state) == 1
                if rank() == 0:
                    with pytest.raises(engines.CorruptCheckpoint, match=file.name):
                        engines.load(file.parent)
                    file.write_bytes(sound)
        dist.barrier()
        assert ckpt.resume(state := blank()) == version_of(state) == 2
    return len(pairs)


@pytest.mark.parametrize("writer", ["torch", "fast"])
def test_every_harm_to_every_file_is_named_on_every_rank(tmp_path, writer):
    assert min(run_ranks(_harm_each_file, 2, tmp_path, writer)) >= 5


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("writer", ["torch", "fast"])
def test_every_byte_is_under_a_checksum(tmp_path, writer, stride):
    engines.save({"w": torch.ones(3), "empty": torch.ones(0), "n": 1}, tmp_path, writer=writer)
    for file in tmp_path.iterdir():
        for at in range(0, file.stat().st_size, stride):
            flip(file, at, at % 8)
            with pytest.raises(engines.CorruptCheckpoint, match=file.name):
                engines.load(tmp_path)
            flip(file, at, at % 8)
    assert engines.load(tmp_path)["n"] == 1


def test_the_older_checkpoint_overwrites_all_that_the_damaged_one_touched(tmp_path):
    size = 1_500_000
    save_steps(tmp_path, 1, 2, size=size)
    flip(data_file(tmp_path, 2), -1)
    step, version, told = resumed(tmp_path, size)
    assert (step, version, len(told)) == (1, 1, 1)

    flip(data_file(tmp_path, 1), -1)
    with pytest.raises(engines.CorruptCheckpoint, match=r"(?s)none is valid.*partly overwritten"):
        resumed(tmp_path, size)


def test_an_older_checkpoint_that_cannot_overwrite_it_all_is_refused(tmp_path):
    with engines.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"a": torch.ones(3)})
        ckpt.save(2, {"a": torch.ones(3), "b": torch.ones(3)})
        flip(data_file(tmp_path, 2), -1)
        with (
            pytest.warns(engines.CheckpointWarning),
            pytest.raises(engines.CorruptCheckpoint, match="lacks b"),
        ):
            ckpt.resume({"a": torch.zeros(3), "b": torch.zeros(3)}, optional=["b"])


@pytest.mark.parametrize("lost", ["manifest.json", "*.safetensors", "*rank*.json", "*.json"])
def test_a_job_never_starts_afresh_in_silence(tmp_path, lost):
    save_steps(tmp_path, 1)
    for file in folder(tmp_path, 1).glob(lost):
        file.unlink()
    state = blank()
    with engines.Checkpointer(tmp_path) as ckpt, pytest.raises(engines.CorruptCheckpoint, match="unchanged"):
        ckpt.resume(state)
    assert version_of(state) == -1


def test_a_manifest_from_an_earlier_save_of_the_step_hides_nothing(tmp_path):
    save_steps(tmp_path, 1)
    earlier = (folder(tmp_path, 1) / "manifest.json").read_bytes()
    save_steps(tmp_path, 2, 1)
    (folder(tmp_path, 1) / "manifest.json").write_bytes(earlier)
    with engines.Checkpointer(tmp_path) as ckpt, pytest.raises(engines.CorruptCheckpoint):
        ckpt.load(blank(), step=1)
    assert resumed(tmp_path)[:2] == (2, 2)


@pytest.mark.parametrize("lost", ["manifest.json", "*.safetensors"])
def test_saving_over_a_damaged_checkpoint_mends_it(tmp_path, lost):
    save_steps(tmp_path, 1, 2)
    flip(next(folder(tmp_path, 2).glob(lost)), 40)
    save_steps(tmp_path, 2)
    assert resumed(tmp_path) == (2, 2, [])
    assert len(listed(folder(tmp_path, 2))) == 3


def _read_errors(home):
    retry.PAUSES = (0.001,) * 4
    with Disk(home) as disk, engines.Checkpointer(disk.root) as ckpt:
        for step in (1, 2):
            ckpt.save(step, make(step))
        for op, name in [("preadv", DATA), ("open", DATA), ("open", MANIFEST), ("open", r"\d\.json$")]:
            for code in (errno.EIO, errno.EACCES):
                if rank() == 1:
                    disk.fail(op, f"step-00000002.*{name}", code)
                with pytest.raises(engines.StorageError, match=os.strerror(code)):
                    ckpt.resume(blank())
                disk.mend()
            disk.fail(op, name, errno.ESTALE, times=2)
            assert ckpt.resume(state := blank()) == version_of(state) == 2
            disk.mend()


def test_a_read_error_is_retried_and_causes_no_fall_back(tmp_path):
    run_ranks(_read_errors, 2, tmp_path)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    save_steps(tmp_path, 1, 2)
    manifest = folder(tmp_path, 2) / "manifest.json"
    manifest.write_text('{"version": 2, "anything": []}')
    files = sorted(manifest.parent.iterdir())
    with engines.Checkpointer(tmp_path, keep_last=1) as ckpt:
        for load in (lambda: ckpt.resume(blank()), lambda: engines.load(manifest.parent)):
            with pytest.raises(engines.UnsupportedVersion, match="version 2"):
                load()
        with pytest.raises(engines.SaveFailed, match="version 2"):
            ckpt.save(2, make(3))
        ckpt.save(4, make(4))
    assert sorted(manifest.parent.iterdir()) == files


def test_a_version_in_the_state_is_not_taken_for_the_formats(tmp_path):
    save_steps(tmp_path, 1, 2)
    with open(folder(tmp_path, 2) / "manifest.json", "r+b") as manifest:
        manifest.write(bytes(200))
    assert resumed(tmp_path)[:2] == (1, 1)


def test_a_skipped_checkpoint_does_not_count_as_kept(tmp_path):
    save_steps(tmp_path, 1, 2, 3, keep_last=3)
    flip(data_file(tmp_path, 3))
    with engines.Checkpointer(tmp_path, keep_last=3) as ckpt:
        with pytest.warns(engines.CheckpointWarning):
            assert ckpt.resume(blank()) == 2
        ckpt.save(4, make(4))
        assert {1, 2, 4} <= set(ckpt.steps())
    save_steps(tmp_path, 5, keep_last=3)  # A later job, which never tries step 3, knows too.
    assert [folder(tmp_path, step).exists() for step in (1, 2, 4, 5)] == [False, True, True, True]
    save_steps(tmp_path, 6, keep_last=3)
    assert sorted(os.listdir(tmp_path)) == [folder(tmp_path, step).name for step in (4, 5, 6)]
