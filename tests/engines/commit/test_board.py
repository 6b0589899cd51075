"""One verdict for all ranks, also for writers in other processes, with or without a way to the store."""

import errno
import pickle

import pytest
import torch.distributed as dist

import engines
from engines.commit import peer_watch, relay
from engines.commit.relay import RelayedBoard
from engines.format.manifest import Part
from engines.ranks.status import SaveStatus
from engines.runtime.control import Failure
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import DATA, Disk
from tests.engines.faults.states import contents, debris, make, rank
from tests.engines.saving.test_read_guard import write_elsewhere

FULL = Failure(1, "disk full")


def boards(store):
    return [SaveStatus(store, 2, "save") for _ in range(2)]


@pytest.mark.parametrize(("first", "second"), [(None, FULL), (FULL, None)])
def test_the_first_verdict_stands(first, second):
    one, other = boards(dist.HashStore())
    assert one.decide(first).failure == other.decide(second).failure == one.failure() == first


def test_the_last_rank_to_leave_empties_the_store():
    one, other = boards(store := dist.HashStore())
    other.post_receipt(Part(1, 2, "0" * 16, 3))
    one.decide(None)
    one.note("tidied")
    one.leave()
    assert one.in_use() and other.verdict().failure is None
    other.leave()
    assert not one.in_use() and store.num_keys() == 0


def test_a_pickled_board_needs_its_secret_and_is_detached_once_its_trainer_has_gone():
    one, other = boards(dist.HashStore())
    writer = pickle.loads(pickle.dumps(other))
    stranger = RelayedBoard(writer._address, "0" * 32, True)
    stranger.decide(FULL)
    assert not stranger.attached and one.verdict() is None
    writer.post_receipt(part := Part(1, 2, "0" * 16, 3))
    assert writer.attached and one.receipts() == [part]
    other.leave()
    assert writer.verdict() is None and writer.lost
    for board in (writer, stranger):
        board.close()


def _writes_elsewhere(home, cut_off):
    peer_watch._LOOK_SECONDS = 0.2
    if rank() in cut_off:  # As for a writer on another machine.
        relay.Relay._serve = lambda self: self._sockets[0].close()
    with Disk(home) as disk, engines.Checkpointer(disk.root, keep_last=1) as ckpt:
        engine = ckpt._saver.choice.engine
        here, engine.write = engine.write, lambda *arguments: write_elsewhere(*arguments, reads=True)
        ckpt.save(1, make(1))
        if rank() not in cut_off[:1]:
            engine.write = here
            disk.fail("pwrite", DATA)
        with pytest.raises(engines.SaveFailed, match="No space left") as error:
            ckpt.save(2, make(2))
        assert error.value.errno == errno.ENOSPC
    dist.barrier()
    return contents(disk.root), debris(disk.root)


@pytest.mark.parametrize(
    "cut_off", [[], *(pytest.param(c, marks=pytest.mark.slow) for c in ([0], [1], [0, 1]))]
)
def test_an_add_ons_own_process_commits_and_fails_with_the_others(tmp_path, cut_off):
    assert run_ranks(_writes_elsewhere, 2, tmp_path, cut_off) == [({1: 1}, [])] * 2
