"""Ranks on simulated nodes, each of which has a tier of its own."""

import os
import random
import shutil
import signal
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import engines
from engines.testing import Faults, run_ranks

WHOLE = torch.arange(120_001.0)


def state(step):
    rank, size = dist.get_rank(), dist.get_world_size()
    start, stop = (len(WHOLE) * at // size for at in (rank, rank + 1))
    piece = engines.Piece(WHOLE[start:stop] + step, start=start)
    return {"shard": engines.Sharded(WHOLE.shape, WHOLE.dtype, [piece]), "copy": WHOLE - step, "step": step}


def nebula(root, nodes, interval=3600, versions=2):
    """`nodes` has the name of each rank's node."""
    writer = {
        "type": "nebula",
        "local_path": root / nodes[dist.get_rank()],
        "persistent_time_interval": interval,
        "num_of_version_in_retention": versions,
    }
    return engines.Checkpointer(root / "store", writer=writer, timeout=30)


def persisted(root):
    steps = []
    for manifest in sorted(root.glob("store/*/manifest.json")):
        saved = engines.load(manifest.parent)
        steps.append(saved["step"])
        assert torch.equal(saved["shard"], WHOLE + steps[-1]) and torch.equal(
            saved["copy"], WHOLE - steps[-1]
        )
    return steps


def train_and_die(root, nodes, steps):
    ckpt = nebula(root, nodes)
    ckpt.save(steps[0], state(steps[0])).wait_persisted()
    for step in steps[1:]:
        ckpt.save(step, state(step)).wait()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(root, nodes, then_save=()):
    live = state(0)
    with warnings.catch_warnings(record=True) as caught, nebula(root, nodes) as ckpt:
        step = ckpt.resume(live)
        for later in then_save:
            ckpt.save(later, state(later))
    expected = state(step)
    assert live["step"] == step and torch.equal(live["copy"], expected["copy"])
    assert torch.equal(live["shard"].pieces[0].data, expected["shard"].pieces[0].data)
    return step, bool(caught)


@pytest.fixture(scope="module")
def wreck(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    run_ranks(train_and_die, 3, root, "aab", [1, 2, 3, 4], killed=True)
    shutil.copytree(root, root.with_name("wreck"))
    return root


@pytest.fixture
def killed(wreck):
    """What a job on nodes a and b left, killed after step 4 with step 1 persisted. Tiers go by its path."""
    shutil.rmtree(wreck)
    shutil.copytree(wreck.with_name("wreck"), wreck)
    assert persisted(wreck) == [1]
    return wreck


@pytest.mark.parametrize("nodes", ["aab", "ba", "cabb"])
def test_a_killed_job_resumes_at_the_last_local_step_and_persists_it(killed, nodes):
    assert run_ranks(resume, len(nodes), killed, nodes) == [(4, False)] * len(nodes)
    assert persisted(killed) == [1, 4]


def test_without_one_tier_it_resumes_at_the_last_persisted_step(killed):
    shutil.rmtree(killed / "b")
    assert run_ranks(resume, 3, killed, "aab", [2]) == [(1, True)] * 3
    assert persisted(killed) == [1, 2]


def test_a_stale_tier_loses_to_a_later_save_on_other_nodes(killed):
    assert run_ranks(resume, 1, killed, "c", [2]) == [(1, False)]
    assert run_ranks(resume, 2, killed, "ab") == [(2, False)] * 2


def test_saves_that_follow_a_resume_spare_what_it_persists(killed):
    run_ranks(resume, 3, killed, "cab", [5, 6, 7])
    assert {1, 4, 7} <= set(persisted(killed))


def race(root, nodes, versions, saves):
    random.seed(dist.get_rank())
    with nebula(root, nodes, interval=0.02, versions=versions) as ckpt:
        handles = []
        for step in range(1, saves + 1):
            time.sleep(random.random() * 0.03)
            handles.append(ckpt.save(step, state(step)))
        # With no further save to tell them, the others see in the directory that rank 0 has begun.
        assert handles[-1].wait_persisted(30)
    return [handle.step for handle in handles if handle.wait_persisted(0)]


@pytest.mark.parametrize(
    ("nodes", "versions", "saves"),
    [
        ("aab", 2, 10),
        *(pytest.param(nodes, n, 100, marks=pytest.mark.slow) for nodes in ("aaa", "abc") for n in (1, 2)),
    ],
)
def test_all_ranks_persist_the_same_saves(tmp_path, nodes, versions, saves):
    assert run_ranks(race, len(nodes), tmp_path, nodes, versions, saves) == [persisted(tmp_path)] * len(nodes)
    for node in set(nodes):
        assert len(list(tmp_path.glob(f"{node}/*/*/manifest.json"))) == versions


def trouble_on_rank_one(root):
    with Faults(root / "faults").installed() as faults, nebula(root, "ab") as ckpt:
        faults.fail("/store/.*rank00001")
        with pytest.raises(engines.SaveFailed, match=r"Persisting step 1 failed on rank 1.*No space"):
            ckpt.save(1, state(1)).wait_persisted(30)
        dist.barrier()
        faults.mend()
        handle = ckpt.save(2, state(2))
        if dist.get_rank() == 1:
            ckpt.close()  # As after an exception, while the other rank waits in a collective.
        dist.barrier()
        assert handle.wait_persisted(30)


def test_one_rank_fails_to_persist_and_later_leaves_first(tmp_path):
    run_ranks(trouble_on_rank_one, 2, tmp_path)
    assert persisted(tmp_path) == [2] and os.listdir(tmp_path / "store") == ["step-00000002"]


def save_apart(root):
    with (
        pytest.raises(engines.SaveFailed, match="not shared by all ranks"),
        nebula(root / str(dist.get_rank()), "ab") as ckpt,
    ):
        ckpt.save(1, state(1))


def test_a_directory_that_is_not_shared_is_refused(tmp_path):
    run_ranks(save_apart, 2, tmp_path)
