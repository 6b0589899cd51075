"""One process, with its tier in `tier` and its directory in `store`."""

import errno
import os
import shutil
import time
import warnings
from pathlib import Path

import pytest
import torch
from zero_ckpt_nebula.folders import tier_folder

import engines
from engines.sdk import CheckpointConfig
from engines.testing import Faults, RankError, run_ranks

pytestmark = pytest.mark.filterwarnings("error::engines.CheckpointWarning")
STORE = "/store/"


def state(step):
    return {"w": torch.arange(50_000.0) + step, "step": step}


def nebula(root, interval=3600, versions=2, directory="store", **keys):
    writer = {
        "type": "nebula",
        "local_path": root / "tier",
        "persistent_time_interval": interval,
        "num_of_version_in_retention": versions,
    }
    return engines.Checkpointer(root / directory, writer=writer, **keys)


def steps_in(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("**/manifest.json"))


def resumed(ckpt):
    live = state(0)
    step = ckpt.resume(live)
    assert live["step"] == step and torch.equal(live["w"], state(step)["w"])
    return step


def flip_a_bit(folder):
    (file,) = Path(folder).glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


@pytest.fixture
def faults(tmp_path):
    with Faults(tmp_path / "faults").installed() as faults:
        yield faults
        faults.mend()


def test_the_first_save_and_the_last_are_persisted(tmp_path):
    with nebula(tmp_path) as ckpt:
        handles = [ckpt.save(1, state(1))]
        assert handles[0].wait_persisted()
        handles += [ckpt.save(step, state(step)) for step in range(2, 6)]
        ckpt.wait()
        assert (steps_in(tmp_path / "tier"), steps_in(tmp_path / "store")) == ([4, 5], [1])
        assert ckpt.steps() == [1, 4, 5]
        assert handles[-1].done() and not handles[-1].persisted() and "/tier/" in handles[-1].path
        assert handles[1].wait_persisted() is False
        with pytest.raises(TimeoutError):
            handles[-1].wait_persisted(0.01)
    assert [handle.persisted() for handle in handles] == [True, False, False, False, True]
    assert handles[-1].path == str(tmp_path / "store" / "step-00000005")
    assert sorted(os.listdir(tmp_path / "store")) == ["step-00000001", "step-00000005"]
    assert resumed(engines.Checkpointer(tmp_path / "store")) == 5


def test_the_newest_is_persisted_when_the_interval_runs_out(tmp_path):
    with nebula(tmp_path, interval=0.3) as ckpt:
        started = time.monotonic()
        ckpt.save(1, state(1))
        assert ckpt.save(2, state(2)).wait_persisted(30)
        assert time.monotonic() - started >= 0.3


def test_saves_go_on_past_a_stalled_store_and_spare_its_source(tmp_path, faults):
    faults.hold(STORE)
    with nebula(tmp_path, interval=0, versions=3) as ckpt:
        first = ckpt.save(1, state(1))
        for step, kept in [(2, [1, 2]), (3, [1, 2, 3]), (4, [1, 3, 4]), (5, [1, 4, 5])]:
            ckpt.save(step, state(step)).wait()
            assert steps_in(tmp_path / "tier") == kept
        faults.mend()
        assert first.wait_persisted(30)
    assert steps_in(tmp_path / "store") == [1, 5]


@pytest.mark.parametrize(("versions", "second"), [(1, 2), (2, 1)], ids=["full tier", "same step"])
def test_a_save_waits_rather_than_evict_what_is_being_persisted(tmp_path, faults, versions, second):
    faults.hold(STORE)
    with nebula(tmp_path, versions=versions) as ckpt:
        first, handle = ckpt.save(1, state(9)), ckpt.save(second, state(second))
        with pytest.raises(TimeoutError):
            handle.wait(0.2)
        faults.mend()
        handle.wait()
        assert first.persisted() and steps_in(tmp_path / "tier") == [second]
    assert resumed(engines.Checkpointer(tmp_path / "store")) == second


def test_a_tier_without_room_fails_clearly(tmp_path, faults):
    with nebula(tmp_path) as ckpt:
        ckpt.save(1, state(1)).wait()
        faults.fail("/tier/")
        with pytest.raises(engines.SaveFailed, match=r"tier is full.*local_path") as caught:
            ckpt.save(2, state(2)).wait()
        assert caught.value.errno == errno.ENOSPC
    assert steps_in(tmp_path / "store") == [1]


@pytest.mark.parametrize("call", ["wait_persisted", "save", "close"])
def test_a_failed_persist_is_raised_once(tmp_path, faults, call, caplog):
    faults.fail(STORE)
    with nebula(tmp_path) as ckpt:
        handle = ckpt.save(1, state(1))
        while not caplog.records:
            time.sleep(0.01)
        calls = {
            "wait_persisted": handle.wait_persisted,
            "save": lambda: ckpt.save(2, {}),
            "close": ckpt.close,
        }
        with pytest.raises(engines.SaveFailed, match=r"Persisting step 1 .*/store/.*No space.*/tier/"):
            calls[call]()
        assert not handle.persisted() and not list((tmp_path / "store").glob("step-*"))
        faults.mend()
        if call != "close":
            ckpt.save(2, state(2))
    assert steps_in(tmp_path / "store") == ([] if call == "close" else [2])


def test_a_store_that_hangs_times_out(tmp_path, faults):
    faults.hold(STORE)
    with (
        pytest.raises(engines.SaveFailed, match=r"Persisting.*no progress"),
        nebula(tmp_path, timeout=2) as c,
    ):
        c.save(1, state(1))


def _exit_with_a_full_store(root):
    with Faults(root / "faults").installed() as faults:
        faults.fail(STORE)
        _exit_with_a_full_store.ckpt = nebula(root)
        _exit_with_a_full_store.ckpt.save(1, state(1))


def test_a_failed_persist_at_exit_fails_the_process(tmp_path, capfd):
    with pytest.raises(RankError, match="exited with 1"):
        run_ranks(_exit_with_a_full_store, 1, tmp_path)
    assert (steps_in(tmp_path / "tier"), steps_in(tmp_path / "store")) == ([1], [])


def test_damage_in_the_tier_is_not_persisted(tmp_path):
    with pytest.raises(engines.SaveFailed, match=r"Persisting step 2.*damaged"), nebula(tmp_path) as ckpt:
        ckpt.save(1, state(1))
        handle = ckpt.save(2, state(2))
        handle.wait()
        flip_a_bit(handle.path)
    assert steps_in(tmp_path / "store") == [1]


@pytest.mark.parametrize("place", ["tier", "store"])
def test_a_piece_comes_from_the_fastest_place_that_has_it_sound(tmp_path, place):
    with nebula(tmp_path) as ckpt:
        ckpt.save(1, state(1))
    flip_a_bit(*(tmp_path / place).glob("**/step-00000001"))
    with warnings.catch_warnings(record=True) as caught, nebula(tmp_path) as ckpt:
        warnings.simplefilter("always")
        assert resumed(ckpt) == 1
    assert ["/tier/" in str(warning.message) for warning in caught] == [True] * (place == "tier")


def test_what_retention_promises_to_keep_is_persisted_at_once(tmp_path):
    with nebula(tmp_path, keep_last=1, keep_every=4, keep_best="loss") as ckpt:
        for step, loss in enumerate([5, 6, 2, 3, 4, 4, 4, 4, 4], 1):
            ckpt.save(step, state(step), metrics={"loss": loss})
    assert steps_in(tmp_path / "store") == [3, 4, 8, 9]


def test_incremental_saves_link_in_the_store_too(tmp_path):
    with nebula(tmp_path, incremental=True) as ckpt:
        ckpt.save(1, state(1)).wait_persisted()
        ckpt.save(2, state(1))
    (file,) = (tmp_path / "store" / "step-00000002").glob("*.safetensors")
    assert file.stat().st_nlink == 2


def test_directories_never_share_a_tier(tmp_path):
    with nebula(tmp_path, directory="a/run") as ckpt:
        ckpt.save(1, state(1))
    assert resumed(nebula(tmp_path, directory="b/run")) == 0
    (tmp_path / "link").symlink_to(tmp_path / "a")
    assert "/tier/" in nebula(tmp_path, directory="link/run/").load(state(0)).path


def test_a_tier_that_outlives_its_directory_is_not_resumed_in_silence(tmp_path):
    with nebula(tmp_path) as ckpt:
        ckpt.save(1, state(1))
    shutil.rmtree(tmp_path / "store")
    with pytest.warns(engines.CheckpointWarning, match="start afresh"), nebula(tmp_path) as ckpt:
        assert resumed(ckpt) == 1
    assert steps_in(tmp_path / "store") == [1]


def test_a_reader_leaves_a_running_job_alone(tmp_path):
    with nebula(tmp_path) as ckpt:
        ckpt.save(1, state(1)).wait_persisted()
        ckpt.save(2, state(2)).wait()
        with nebula(tmp_path) as reader:
            assert resumed(reader) == 2
        assert steps_in(tmp_path / "store") == [1]
    assert steps_in(tmp_path / "store") == [1, 2]


def test_the_default_tier_is_private_and_is_freed_at_a_clean_end(tmp_path, monkeypatch):
    monkeypatch.setattr("zero_ckpt_nebula.folders._RAM_DISK", str(tmp_path))
    with engines.Checkpointer(tmp_path / "store", writer="nebula") as ckpt:
        ckpt.save(1, state(1)).wait()
        (root,) = tmp_path.glob("zero-ckpt-nebula-*")
        assert root.stat().st_mode & 0o777 == 0o700 and steps_in(root) == [1]
    assert (steps_in(root), steps_in(tmp_path / "store")) == ([], [1])
    root.chmod(0o777)
    with pytest.raises(engines.EngineNotFound, match="Not a private folder"):
        engines.Checkpointer(tmp_path / "store", writer="nebula")


def test_a_tier_that_cannot_be_made_brings_the_fallback(tmp_path):
    (tmp_path / "tier").touch()
    with pytest.warns(engines.CheckpointWarning, match="cannot start"):
        assert nebula(tmp_path, fallback="torch").engine == "torch"


@pytest.mark.parametrize(
    "option",
    [
        {"local_path": "memory://tier"},
        {"local_path": "$SCRATCH/tier"},
        {"local_path": ""},
        {"persistent_time_interval": -1},
        {"num_of_version_in_retention": 0},
    ],
)
def test_bad_options_are_refused(tmp_path, option):
    with pytest.raises(engines.ConfigError, match=next(iter(option))):
        engines.Checkpointer(tmp_path, writer={"type": "nebula", **option})


def test_each_url_has_a_tier_of_its_own_whatever_its_credentials(tmp_path):
    def tier(url):
        return tier_folder(str(tmp_path), CheckpointConfig(directory=url))

    different = ["s3://b/run#1", "s3://b/run#2", "abfs://one@account/run", "abfs://two@account/run"]
    assert len(set(map(tier, different))) == len(different)
    assert tier("s3://KEY:se/cret@b") == tier("s3a://b/") == tier("S3://KEY:other@b")
