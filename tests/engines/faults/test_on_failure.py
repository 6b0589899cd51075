"""With `on_failure: warn`, training goes on after a failed save."""

import errno
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, Disk
from tests.engines.faults.states import ENGINES, contents, folder, make, rank


def _fails_and_goes_on(home, writer):
    with (
        Disk(home) as disk,
        engines.Checkpointer(disk.root, writer=writer, keep_last=2, on_failure="warn") as ckpt,
    ):
        # At first the directory cannot even be taken.
        for step, culprit, op, name in [(1, 0, "mkdir|create", ""), (3, 1, "pwrite", DATA)]:
            if rank() == culprit:
                disk.fail(op, name)
            failed = [ckpt.save(step, make(step)) for _ in range(2)]
            ckpt.wait()
            for handle in failed:
                assert handle.done() and not handle.persisted() and "failed" in repr(handle)
                assert (handle.error.rank, handle.error.errno) == (culprit, errno.ENOSPC)
                assert handle.path == str(folder(disk.root, step))
            with pytest.raises(engines.SaveFailed):
                failed[0].wait()
            disk.mend()
            dist.barrier()
            handle = ckpt.save(step + 1, make(step + 1))
            handle.wait()
            assert handle.error is None


@pytest.mark.parametrize("writer", ENGINES)
def test_the_next_save_tries_afresh(tmp_path, writer):
    run_ranks(_fails_and_goes_on, 2, tmp_path, writer)
    assert contents(tmp_path / "run") == {2: 2, 4: 4}


def test_it_is_logged_and_close_raises_only_the_last_saves_failure(disk, caplog):
    ckpt = engines.Checkpointer(disk.root, writer="pinned", on_failure="warn", save_on_signal=True)
    disk.fail("pwrite", DATA)
    ckpt.save(1, make(1))
    signal.raise_signal(signal.SIGUSR1)
    assert ckpt.maybe_save(2, make(2)) and ckpt.should_stop
    with pytest.raises(engines.SaveFailed, match="step 2"):
        ckpt.close()
    ckpt.close()
    assert caplog.text.count("No space left") == 2


def test_a_tier_whose_copy_fails(disk):
    writer = {"type": "nebula", "local_path": str(disk.home / "tier"), "persistent_time_interval": 0.001}
    with engines.Checkpointer(disk.root, writer=writer, on_failure="warn", keep_every=1) as ckpt:
        disk.fail("pwrite", DATA)
        with pytest.raises(engines.SaveFailed, match="Persisting step 1"):
            (first := ckpt.save(1, make(1))).wait_persisted()
        assert first.error.errno == errno.ENOSPC
        disk.mend()
        ckpt.save(2, make(2))
    assert contents(disk.root) == {2: 2}


def test_mistakes_are_still_raised(tmp_path):
    with engines.Checkpointer(tmp_path, on_failure="warn") as ckpt:
        with pytest.raises(engines.SaveFailed, match="only by pickle"):
            ckpt.save(1, {"x": object()})
        ckpt.save(1, make(1))


@pytest.mark.slow
@pytest.mark.parametrize(("failing", "status"), [(1, 0), (2, 1)])
def test_the_exit_status_is_that_of_the_last_save(tmp_path, failing, status):
    script = f"""if True:
        import engines, torch
        from engines.testing.storage import Faults
        with Faults("switches").installed() as faults:
            faults.fail("step-0000000{failing}")
            ckpt = engines.Checkpointer("run", writer="pinned", on_failure="warn")
            for step in (1, 2):
                ckpt.save(step, dict(w=torch.ones(3)))
        print("trained")
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "trained\n") and "No space left" in done.stderr
