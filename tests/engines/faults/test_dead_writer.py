"""The writer process dies, and its trainer lives on."""

import errno
import itertools
import os
import signal

import pytest
import torch.distributed as dist

import engines
from engines.builtin.decoupled.channel import Channel
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, MANIFEST, Disk, until
from tests.engines.faults.states import contents, debris, gone, make, rank, version_of, writer_of


def _writer_dies(home, culprit):
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="decoupled") as ckpt:
        ckpt.save(1, make(1)).wait()
        gate = rank() == culprit and disk.hold()
        saving = ckpt.save(2, make(2))
        if gate:
            os.kill(disk.reached(gate), signal.SIGKILL)
        dist.barrier()
        with pytest.raises(engines.SaveFailed, match=f"rank {culprit}.*writer process.*signal 9"):
            saving.wait(timeout=2)
        disk.mend()
        dist.barrier()
        assert (contents(disk.root), debris(disk.root)) == ({1: 1}, [])
        ckpt.save(2, make(3)).wait()
        assert contents(disk.root) == {1: 1, 2: 3}


@pytest.mark.parametrize(("world", "culprit"), [(1, 0), (2, 0), (2, 1)])
def test_a_dead_writer_is_reported_within_two_seconds_and_replaced(tmp_path, world, culprit):
    run_ranks(_writer_dies, world, tmp_path, culprit)


def _writer_dies_late(home, culprit, op, name):
    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="decoupled") as ckpt:
        ckpt.save(1, make(1)).wait()
        dist.barrier()
        rule = rank() == culprit and disk.kill([0], op, name, skip=culprit)  # After its piece table.
        ckpt.save(1, make(2)).wait()
        assert not rule or disk.hit(rule)
        dist.barrier()
        assert (contents(disk.root), debris(disk.root)) == ({1: 2}, [])


@pytest.mark.parametrize(("culprit", "op", "name"), [(0, "unlink", DATA), (1, "fsync", "step-00000001$")])
def test_a_writer_that_dies_with_its_work_done_costs_nothing(tmp_path, culprit, op, name):
    run_ranks(_writer_dies_late, 2, tmp_path, culprit, op, name)


def test_a_writer_that_dies_idle_is_replaced(tmp_path, caplog):
    with engines.Checkpointer(tmp_path, writer="decoupled") as ckpt:
        os.kill(first := writer_of(ckpt), signal.SIGKILL)
        until(lambda: gone(first))
        ckpt.save(1, make(1)).wait()
    assert contents(tmp_path) == {1: 1}
    assert f"(pid {first}) died of signal 9. Starting another" in caplog.text


def test_a_writer_that_dies_before_it_takes_a_save_up_is_replaced_for_that_save(tmp_path, monkeypatch):
    send = Channel.send

    def send_then_kill(channel, *message, **options):
        send(channel, *message, **options)
        monkeypatch.undo()
        os.kill(first, signal.SIGKILL)

    with engines.Checkpointer(tmp_path, writer="decoupled") as ckpt:
        os.kill(first := writer_of(ckpt), signal.SIGSTOP)
        monkeypatch.setattr(Channel, "send", send_then_kill)
        ckpt.save(1, make(1)).wait()
        assert writer_of(ckpt) != first
    assert (contents(tmp_path), debris(tmp_path)) == ({1: 1}, [])


@pytest.mark.parametrize(("step", "name"), [(1, MANIFEST), (2, MANIFEST), (1, "000001-.*pending")])
def test_a_writer_that_dies_while_it_publishes_leaves_nothing(disk, step, name):
    with engines.Checkpointer(disk.root, writer="decoupled") as ckpt:
        ckpt.save(1, make(1)).wait()
        disk.kill([0], "replace", name)
        with pytest.raises(engines.SaveFailed, match="signal 9"):
            ckpt.save(step, make(2)).wait()
        assert (contents(disk.root), debris(disk.root)) == ({1: 1}, [])


def test_a_temporary_that_cannot_be_deleted_waits_for_the_next_job_and_the_data_does_not(disk):
    with engines.Checkpointer(disk.root, writer="decoupled") as ckpt:
        disk.kill([0], "replace", MANIFEST)
        disk.fail("unlink", "manifest", errno.EACCES)
        with pytest.raises(engines.SaveFailed, match="signal 9"):
            ckpt.save(1, make(1)).wait()
    disk.mend()
    assert not list(disk.root.rglob("*.safetensors"))
    with engines.Checkpointer(disk.root) as ckpt:
        ckpt.save(2, make(2)).wait()
    assert (contents(disk.root), debris(disk.root)) == ({2: 2}, [])


def test_clearing_up_after_a_dead_writer_spares_the_manifest_of_a_live_save(disk):
    with engines.FolderWriter(writer="decoupled") as dying, engines.FolderWriter(writer="pinned") as live:
        dying.save(make(1), disk.root).wait()
        gate = disk.hold("replace", MANIFEST)
        lost = dying.save(make(2), disk.root)
        os.kill(writer := disk.reached(gate), signal.SIGSTOP)
        disk.mend()
        gate = disk.hold("replace", MANIFEST)
        saving = live.save(make(3), disk.root)
        disk.reached(gate)
        os.kill(writer, signal.SIGKILL)
        with pytest.raises(engines.SaveFailed, match="signal 9"):
            lost.wait()
        disk.mend()
        saving.wait()
    assert version_of(engines.load(disk.root)) == 3
    engines.save(make(4), disk.root)
    assert len(os.listdir(disk.root)) == 3


def _dies_at_each_call(home, culprit, step):
    outcomes = set()
    with Disk(home) as disk:
        for skip in itertools.count():
            root = disk.root / str(skip)
            with engines.Checkpointer(root, writer="decoupled", keep_last=1) as ckpt:
                ckpt.save(1, make(1, 40)).wait()
                dist.barrier()
                rule = rank() == culprit and disk.kill([writer_of(ckpt)], name="step-", skip=skip)
                try:
                    ckpt.save(step, make(2, 40)).wait()
                    expected = {step: 2}
                except engines.SaveFailed:
                    expected = {1: 1}
                disk.mend()
            hits = [None] * dist.get_world_size()
            dist.all_gather_object(hits, rule and disk.hit(rule))
            if not any(hits):
                return outcomes
            outcomes.update(expected.values())
            with engines.Checkpointer(root) as ckpt:
                ckpt.prepare(make(0, 40))
            dist.barrier()
            assert (contents(root), debris(root)) == (expected, []), f"killed at call {skip}"


@pytest.mark.slow
@pytest.mark.parametrize(("culprit", "step"), [(0, 1), (0, 2), (1, 2)])
def test_whichever_call_a_writer_dies_at_the_verdict_is_true_and_no_debris_stays(tmp_path, culprit, step):
    for outcomes in run_ranks(_dies_at_each_call, 2, tmp_path, culprit, step):
        assert outcomes >= ({1, 2} if culprit == 0 else {1})
