"""Replicas, among ranks on simulated nodes. A string such as "aabc" has the name of each rank's node."""

import ctypes
import logging
import logging.handlers
import multiprocessing.util
import os
import shutil
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import engines
from engines.sdk import Control
from engines.storage.local import LocalLocation
from engines.testing import Faults, run_ranks
from engines.tiers.replicas.folders import list_with_replicas
from engines.tiers.replicas.stored import find_damage, ranks_of

WHOLE = torch.arange(120_001.0)


def state(step, whole=WHOLE):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    start, stop = (len(whole) * at // size for at in (rank, rank + 1))
    piece = engines.Piece(whole[start:stop] + step, start=start)
    return {"shard": engines.Sharded(whole.shape, whole.dtype, [piece]), "copy": whole - step, "step": step}


def nebula(root, nodes, replicas=1, versions=2, **keys):
    writer = {
        "type": "nebula",
        "local_path": root / nodes[dist.get_rank() if dist.is_initialized() else 0],
        "persistent_time_interval": 3600,
        "num_of_version_in_retention": versions,
        "replicas": replicas,
    }
    return engines.Checkpointer(root / "store", writer=writer, **{"timeout": 30, **keys})


def persisted(root):
    steps = []
    for manifest in sorted(root.glob("store/*/manifest.json")):
        saved = engines.load(manifest.parent)
        steps.append(step := saved["step"])
        assert torch.equal(saved["shard"], WHOLE + step) and torch.equal(saved["copy"], WHOLE - step)
    return steps


def holders(root, step):
    """For each saving rank, the nodes that have valid files of it."""
    found = {}
    for tier in sorted(root.glob("?/*")):
        for entry in list_with_replicas(LocalLocation(str(tier))):
            for rank in ranks_of(entry) if entry.step == step else ():
                if find_damage(entry.folder, entry.id, rank, Control()) is None:
                    found[rank] = found.get(rank, "") + tier.parent.name
    return found


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def flip(root, pattern):
    (path,) = root.glob(pattern)
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


def train_and_die(root, nodes, replicas=1):
    ckpt = nebula(root, nodes, replicas)
    assert ckpt.save(1, state(1)).wait_persisted()
    for step in (2, 3, 4):
        assert ckpt.save(step, state(step)).wait_replicated(30)
    until(lambda: len(list(root.glob("?/*/replicas/*"))) == replicas * len(set(nodes)))
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(root, nodes, replicas=1):
    """Gives the step, whether tensors were read from the directory, and the warnings."""
    live, opened, real_open = state(0), [], LocalLocation.open

    def spy(self, name):
        opened.append(self.path(name))
        return real_open(self, name)

    with warnings.catch_warnings(record=True) as caught, nebula(root, nodes, replicas) as ckpt:
        warnings.simplefilter("always")
        with mock.patch.object(LocalLocation, "open", spy):
            step = ckpt.resume(live)
    expected = state(step)
    assert live["step"] == step and torch.equal(live["copy"], expected["copy"])
    assert torch.equal(live["shard"].pieces[0].data, expected["shard"].pieces[0].data)
    from_directory = any("/store/" in path and path.endswith("safetensors") for path in opened)
    return step, from_directory, " ".join(str(warning.message) for warning in caught)


def resume_all(root, nodes, replicas=1):
    steps, from_directory, told = zip(*run_ranks(resume, len(nodes), root, nodes, replicas), strict=True)
    (step,) = set(steps)
    return step, any(from_directory), "".join(told)


@pytest.fixture(scope="module")
def wreck(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    run_ranks(train_and_die, 4, root, "aabc", killed=True)
    shutil.copytree(root, root.with_name(f"{root.name}-wreck"))
    return root


@pytest.fixture
def killed(wreck):
    """What a job on "aabc" left, with step 1 persisted and step 4 replicated. Tiers go by its path."""
    shutil.rmtree(wreck)
    shutil.copytree(wreck.with_name(f"{wreck.name}-wreck"), wreck)
    return wreck


def test_each_part_is_on_the_next_node_too(killed):
    assert persisted(killed) == [1]
    assert holders(killed, 4) == {0: "ab", 1: "ab", 2: "bc", 3: "ac"}
    assert holders(killed, 3) == {0: "a", 1: "a", 2: "b", 3: "c"}


@pytest.mark.parametrize(("lost", "nodes"), [("a", "cddb"), ("c", "ba")])
def test_a_job_that_lost_a_node_resumes_its_last_step_and_restores_the_copies(killed, lost, nodes):
    shutil.rmtree(killed / lost)
    assert resume_all(killed, nodes) == (4, False, "")
    assert persisted(killed) == [1, 4]
    assert [len(held) for held in holders(killed, 4).values()] == [2] * 4


def pin_and_go_on(root, nodes):
    with Faults(root / "faults").installed() as faults, nebula(root, nodes, keep_last=1) as ckpt:
        faults.hold("/store/")
        ckpt.pin(ckpt.resume(state(0)))
        dist.barrier()
        faults.mend()
        assert ckpt.save(5, state(5)).wait_replicated(30)


def test_a_replacement_node_can_pin_the_resumed_step(killed):
    shutil.rmtree(killed / "a")
    run_ranks(pin_and_go_on, 3, killed, "dbc")
    assert persisted(killed) == [4, 5]


def test_peers_are_preferred_to_the_directory_until_no_tier_has_valid_files(killed):
    flip(killed, "c/*/replicas/*/*rank00002.safetensors")
    damaged = list(killed.glob("c/*/replicas/*"))
    step, from_directory, told = resume_all(killed, "aabc")
    assert (step, from_directory) == (4, False) and "rank00002.safetensors is damaged" in told
    assert persisted(killed) == [1, 4] and holders(killed, 4)[2] == "bc"

    shutil.rmtree(killed / "b")
    (restored,) = [path for path in killed.glob("c/*/replicas/*") if path not in damaged]
    flip(restored, "*rank00002.safetensors")
    step, from_directory, told = resume_all(killed, "ac")
    assert (step, from_directory) == (4, True) and "rank00002.safetensors is damaged" in told


def test_two_copies_that_are_damaged_in_different_ranks_make_a_whole_one(killed):
    flip(killed, "a/*/step-00000004/*rank00000.safetensors")
    flip(killed, "b/*/replicas/*/*rank00001.json")
    assert resume_all(killed, "abc")[:2] == (4, False)
    assert persisted(killed) == [1, 4] and holders(killed, 4)[0] == holders(killed, 4)[1] == "ab"


def test_with_no_valid_copy_it_goes_back_to_an_older_step(killed):
    shutil.rmtree(killed / "b")
    flip(killed, "c/*/replicas/*/manifest.json")
    step, _, told = resume_all(killed, "ac")
    assert step == 1 and "Skipping step 4" in told


def test_two_replicas_survive_two_losses_and_one_node_clears_them_away(tmp_path):
    run_ranks(train_and_die, 3, tmp_path, "abc", 2, killed=True)
    for lost in "ac":
        shutil.rmtree(tmp_path / lost)
    step, from_directory, told = resume(tmp_path, "b", 2)
    assert (step, from_directory) == (4, False) and "needs 3 nodes" in told
    with pytest.warns(engines.CheckpointWarning, match="this job has 1"), nebula(tmp_path, "b", 2) as ckpt:
        assert ckpt.save(5, state(5)).wait_replicated() and persisted(tmp_path) == [1, 4, 5]
    assert not list(tmp_path.glob("b/*/replicas"))


def lose_nodes_before_anything_is_persisted(root):
    def wreck(name, nodes, held, lost):
        """Leaves what a kill would, by putting back a copy that was made while the job stood still."""
        job, faults = root / name, Faults(root / f"faults-{dist.get_rank()}")
        with faults.installed(), nebula(job, nodes) as ckpt:
            assert ckpt.resume(state(0)) == 0
            faults.hold(held)
            dist.barrier()
            handle = ckpt.save(1, state(1))
            handle.wait()
            if "replicas" in held:
                until(lambda: len(list(job.glob("?/*/replicas/*/manifest.json"))) >= 2)
            else:
                assert handle.wait_replicated(30)
            dist.barrier()
            if dist.get_rank() == 0:
                left_out = shutil.ignore_patterns(*lost, "*lease*", "*.tmp*")
                shutil.copytree(job, root / "copy", ignore=left_out)
            dist.barrier()
            faults.mend()
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(job)
            (root / "copy").rename(job)
        dist.barrier()
        return job

    job = wreck("early", "abc", "/store/step-|/c/.*/replicas/", lost="b")
    with nebula(job, "adc") as ckpt, pytest.raises(engines.CorruptCheckpoint, match="not whole"):
        ckpt.load(state(0))
    # Now the node goes that could tell that the first job's save was not replicated.
    with pytest.warns(engines.CheckpointWarning, match="Starting afresh.*step 1"):
        wreck("early", "acd", "/store/step-|/d/.*/replicas/", lost="c")
    with pytest.warns(engines.CheckpointWarning) as told, nebula(job, "ade") as ckpt:
        assert ckpt.resume(state(0)) == 0
        assert all(ckpt.save(step, state(step)).wait_replicated(30) for step in (0, 1))
    assert ["Starting afresh" in str(warning.message) for warning in told] == [True]
    assert resume(job, "ade") == (1, False, "")

    job = wreck("late", "abc", "/store/step-", lost="bc")
    with nebula(job, "ade") as ckpt, pytest.raises(engines.CorruptCheckpoint, match="none is valid"):
        ckpt.resume(state(0))


def test_a_run_starts_afresh_only_if_none_of_its_saves_was_ever_safe(tmp_path):
    run_ranks(lose_nodes_before_anything_is_persisted, 3, tmp_path)


def slow_and_failing_peer(root):
    rank, records = dist.get_rank(), logging.handlers.BufferingHandler(1000)
    logging.getLogger("engines").addHandler(records)

    def told(text):
        return rank or any(text in record.getMessage() for record in records.buffer)

    def set_for_all(switch, *arguments):
        dist.barrier()
        switch(*arguments)
        dist.barrier()

    faults = Faults(root / f"faults-{rank}")
    with faults.installed(), nebula(root, "abc", versions=1) as ckpt:
        first = ckpt.save(1, state(1))
        assert first.wait_replicated(30) and first.wait_persisted(30)

        set_for_all(faults.hold, "/b/.*/replicas/")
        handles = [ckpt.save(step, state(step)) for step in (2, 3, 4, 5, 6)]
        ckpt.wait()
        # The user's own groups come and go while ours is busy.
        dist.all_reduce(torch.ones(1), group=dist.new_group())
        assert [handle.wait_replicated(30) for handle in handles[1:-1]] == [False] * 3
        with pytest.raises(TimeoutError, match="Replicating step 2"):
            handles[0].wait_replicated(0.01)
        assert handles[0].replicating and not handles[1].replicating
        assert holders(root, 1) == {0: "ab", 1: "bc", 2: "ac"} and not holders(root, 3)
        set_for_all(faults.mend)
        assert handles[0].wait_replicated(30) and handles[-1].wait_replicated(30)
        assert told("Step 3 gets no replicas") and not handles[1].replicated()

        set_for_all(faults.fail, "/c/.*/replicas/")
        for step in (7, 8, 9):
            assert not ckpt.save(step, state(step)).wait_replicated(30)
        assert told("on rank 2, [Errno 28] No space") and holders(root, 6) == {0: "ab", 1: "bc", 2: "ac"}
        store = dist.group.WORLD.get_group_store()
        keys = store.num_keys()
        assert not any(ckpt.save(9, state(9)).wait_replicated(30) for _ in range(6))
        assert store.num_keys() < keys + 20  # Some come and go, but six failures make over 40.
        set_for_all(faults.mend)

        # Several blocks, of which the last is short.
        last = ckpt.save(10, state(10, torch.arange(7_000_001.0)))
    assert last.wait_replicated(0) and first.wait_replicated(0)
    dist.barrier()
    assert holders(root, 10) == {0: "ab", 1: "bc", 2: "ac"} and not holders(root, 6)
    assert not [thread for thread in threading.enumerate() if "replicas" in thread.name]


def test_a_slow_or_failing_peer_holds_up_no_save_and_the_last_replicated_one_stays(tmp_path):
    run_ranks(slow_and_failing_peer, 3, tmp_path)


def frozen_weights(root):
    model = torch.nn.ParameterDict({"frozen": WHOLE.repeat(30), "trained": torch.zeros(9)})
    model["frozen"].requires_grad_(False)

    def save(step):
        model["trained"].data += 1
        assert ckpt.save(step, {"model": model}).wait_replicated(30)
        dist.barrier()
        assert holders(root, step) == {0: "ab", 1: "ab"}
        largest = max(root.glob(f"b/*/replicas/{step:06d}-*/*"), key=lambda path: path.stat().st_size)
        os.link(largest, root / f"{step}-{dist.get_rank()}")  # So that no later file gets its inode.
        dist.barrier()
        return root / f"{step}-0"

    with nebula(root, "ab", incremental=True) as ckpt:
        first, second = save(1), save(2)
        if dist.get_rank() == 0:
            flip(root, second.name)
        assert first.samefile(second) and not save(3).samefile(second)


def test_an_unchanged_file_is_not_sent_again_unless_its_replica_is_damaged(tmp_path):
    run_ranks(frozen_weights, 2, tmp_path)


def peer_that_never_answers(root, dies):
    # A forked process would skip the interpreter's exit, which is where a blocked transfer could hang.
    multiprocessing.util.Finalize(None, ctypes.pythonapi.Py_Exit, [0], exitpriority=-100)
    mock.patch("engines.tiers.replicas.replicator._STALL_SECONDS", 1).start()
    mock.patch("engines.tiers.replicas.node._CLOSE_SECONDS", 0.1).start()
    with Faults(root / "faults").installed() as faults:
        ckpt = nebula(root, "ab")
        faults.hold("/b/.*/replicas/")
        # Too large for the sockets' buffers, so that a transfer is still under way at the exit.
        handle = ckpt.save(1, state(1, torch.arange(8_000_000.0)))
        assert handle.wait_persisted(30)
        dist.barrier()
        if dies and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return handle.wait_replicated(30), handle.error


@pytest.mark.slow
@pytest.mark.parametrize("dies", [False, True])
def test_a_stalled_or_dead_peer_fails_no_save_and_does_not_hang_the_exit(tmp_path, dies):
    results = run_ranks(peer_that_never_answers, 2, tmp_path, dies, killed=dies)
    assert results == [(False, None), None if dies else (False, None)]


def without_replicas(root):
    answers = []
    with warnings.catch_warnings(action="ignore"):
        for directory in ("shared", f"own-{dist.get_rank()}"):
            with engines.Checkpointer(root / directory, writer="fast") as ckpt:
                answers.append(ckpt.save(1, state(1)).wait_replicated())
        for replicas in (0, 2):
            with nebula(root / str(replicas), "ab", replicas) as ckpt:
                handle = ckpt.save(1, state(1))
                answers.append(handle.wait_replicated(30) and handle.persisted())
    dist.barrier()
    assert holders(root / "2", 1) == {0: "ab", 1: "ab"}
    with (
        pytest.raises(engines.ConfigError, match="same number"),
        nebula(root, "ab", 1 + dist.get_rank()) as ckpt,
    ):
        ckpt.save(1, state(1))
    return answers


def test_without_enough_replicas_only_a_shared_directory_counts(tmp_path):
    assert run_ranks(without_replicas, 2, tmp_path) == [[True, False, True, True]] * 2
    with pytest.warns(engines.CheckpointWarning, match="replicas has no effect"):
        engines.save({"x": 1}, tmp_path / "one", writer={"type": "nebula", "replicas": 1})
