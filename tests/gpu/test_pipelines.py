"""Counts of the copies between the device and the host, in saves and loads."""

import pytest
import torch
import torch.distributed as dist

import engines
from engines.ranks.team import team_of
from engines.saving.planner import Findings, Planner
from engines.state.capture import Capture
from engines.state.fingerprints import quick_fingerprints
from tests.gpu.counts import counting
from tests.gpu.support import INSTALLED, many_tensors, run_on_gpus

pytestmark = pytest.mark.simulation
MIB = 1 << 20


def numbers(size):
    return torch.arange(size // 4, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize(("cache", "in_flight"), [("8MiB", 4), ("2MiB", 2), ("4KiB", 1)])
def test_datastates_keeps_as_many_copies_in_flight_as_its_cache_allows(tmp_path, cache, in_flight):
    pytest.importorskip("zero_ckpt_datastates")
    state = {"w": numbers(12 * MIB if in_flight > 1 else 40_000)}
    writer = {"type": "datastates", "host_cache_size": cache}
    with engines.Checkpointer(tmp_path, writer=writer) as checkpointer, counting() as counts:
        handle = checkpointer.save(1, state)
        state["w"] += 1
        handle.wait()
    assert (counts.peak_copies_in_flight, counts.blocking_copies) == (in_flight, 0)
    assert torch.equal(engines.load(handle.path)["w"] + 1, state["w"].cpu())


def test_bytes_count_as_read_only_once_their_copy_has_ended(tmp_path, monkeypatch):
    seen = []

    def write(ring, snapshot, transaction):
        (file,) = snapshot.files
        buffer = engines.sdk.HostBuffer(file.size)
        snapshot.pin(buffer)
        read = file.start_read(0, buffer.view)
        seen.append((read.in_flight, snapshot.staged.is_set()))
        read.wait()
        seen.append((read.in_flight, snapshot.staged.is_set()))
        transaction.create(file.spec).write(0, buffer.view)

    monkeypatch.setattr("engines.sdk.Ring.write", write)
    engines.save({"w": numbers(MIB)}, tmp_path / "one")
    assert seen == [(True, False), (False, True)]
    assert torch.equal(engines.load(tmp_path / "one")["w"], numbers(MIB).cpu())


@pytest.mark.parametrize("writer", INSTALLED)
def test_a_tensor_that_is_not_packed_takes_little_device_memory(tmp_path, writer):
    state = {"turned": numbers(36 * MIB).view(3, -1).T}
    options = {"local_path": str(tmp_path / "tier")} if writer == "nebula" else {}
    with (
        engines.Checkpointer(tmp_path / "run", writer={"type": writer, **options}) as checkpointer,
        counting() as counts,
    ):
        checkpointer.save(1, state).wait()
    assert counts.peak_device_bytes <= 9 * MIB
    assert counts.blocking_copies == 0 or writer == "torch"
    assert torch.equal(engines.load(tmp_path / "run" / "step-00000001")["turned"], state["turned"].cpu())


def test_one_thread_of_a_load_reads_on_while_a_block_is_copied(tmp_path):
    state = {"w": numbers(6 * MIB)}
    with engines.Checkpointer(tmp_path, read_threads=1, read_block_size="1MiB") as checkpointer:
        checkpointer.save(1, state)
        state["w"].zero_()
        with counting() as counts:
            checkpointer.load(state)
    assert (counts.peak_copies_in_flight, counts.blocking_copies, counts.pinnings) == (2, 0, 2)
    assert torch.equal(state["w"], numbers(6 * MIB))


class Columns:
    def __init__(self):
        self.part = torch.zeros(512, 100, dtype=torch.int32, device="cuda")

    def checkpoint_state(self, context):
        piece = engines.Piece(self.part, engines.Box((0, 50), (512, 100)))
        return engines.Sharded((512, 512), torch.int32, [piece])

    def restore_state(self, saved, context):
        context.fill(self.checkpoint_state(None), saved)


def test_a_load_of_some_columns_copies_from_pinned_memory(tmp_path):
    whole, columns = numbers(MIB).view(512, 512), Columns()
    with engines.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"w": whole})
        with counting() as counts:
            checkpointer.load({"w": columns})
    assert counts.blocking_copies == 0 and torch.equal(columns.part, whole[:, 50:150])


def test_a_damaged_block_never_reaches_the_device(tmp_path):
    state = {"w": numbers(6 * MIB)}
    with engines.Checkpointer(tmp_path, read_block_size="1MiB") as checkpointer:
        checkpointer.save(1, state)
        with next(tmp_path.glob("*/*.safetensors")).open("r+b") as file:
            file.seek(4 * MIB)
            file.write(b"\xff" * 64)
        state["w"].zero_()
        with pytest.raises(engines.CorruptCheckpoint):
            checkpointer.load(state)
    assert state["w"].min() == 0


def shared_load(directory):
    state = {"w": numbers(20 * MIB), "own": engines.PerRank(numbers(MIB) + dist.get_rank())}
    with engines.Checkpointer(directory, share_reads="always", read_block_size="1MiB") as checkpointer:
        checkpointer.save(1, state)
        state["w"].zero_()
        state["own"].value.zero_()
        with counting() as counts:
            result = checkpointer.load(state)
    assert torch.equal(state["w"], numbers(20 * MIB))
    assert torch.equal(state["own"].value, numbers(MIB) + dist.get_rank())
    return counts, result.bytes_read


def test_shared_reads_pass_through_pinned_memory_alone(tmp_path):
    for counts, bytes_read in run_on_gpus(shared_load, 2, tmp_path):
        assert counts.blocking_copies == 0 and counts.peak_copies_in_flight >= 8
        assert 20 <= len(counts.collectives) <= 24 and bytes_read < 14 * MIB
        assert counts.pinnings <= 16 + 2 and counts.peak_device_bytes <= 8 * MIB


def test_fingerprints_take_one_wait_and_little_memory():
    tensors = [*many_tensors().cuda().state_dict().values(), numbers(20 * MIB)]
    with counting() as counts:
        before = quick_fingerprints(tensors)
    assert counts.host_waits == 1 and counts.peak_device_bytes < 32 * MIB
    tensors[-1][2_000_000] += 1
    assert [a != b for a, b in zip(before, quick_fingerprints(tensors), strict=True)] == [False] * 148 + [
        True
    ]


def test_trainable_only_waits_for_the_device_a_few_times_and_finds_a_hidden_edit(tmp_path):
    model = many_tensors(width=80).cuda().requires_grad_(False)
    model[-1].requires_grad_(True)
    with engines.Checkpointer(tmp_path, writer="pinned", trainable_only=True) as checkpointer:
        for step in (1, 2):
            with counting() as counts:
                checkpointer.save(step, {"model": model}).wait()
            assert counts.host_waits <= 6 and counts.peak_device_bytes < 64e6
        model[0].weight.data[0, 70] += 1
        with pytest.raises(engines.SaveFailed, match=r"frozen model/0\.weight"):
            checkpointer.save(3, {"model": model}).wait()
    with engines.Checkpointer(tmp_path) as checkpointer:
        model[0].weight.data[0, 70] = float("nan")
        with pytest.raises(engines.StateMismatch, match=r"has: model/0\.weight\. "):
            checkpointer.resume({"model": model.cpu()})


def _drift_on_gpus(directory):
    rank, model = dist.get_rank(), many_tensors().cuda()
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    state = {"model": model, "transposed": torch.ones(3, 5, device="cuda").t(), "host": torch.ones(2)}
    team = team_of(60)
    planner = Planner(team, domain=str(rank), incremental=False, defers=False)
    for _ in range(3):
        with counting() as counts:
            found = team.agree("save", planner.look(capture := Capture(state)), planner.judge, Findings)
        planner.plan(capture, found, notes={}, omitted=[])
    assert not found.replan and counts.kernels <= 2
    assert (counts.host_waits, counts.blocking_copies, counts.pinnings, counts.kept_device_bytes) == (
        1,
        0,
        0,
        0,
    )
    with engines.Checkpointer(directory, writer="pinned") as checkpointer:
        checkpointer.save(1, state)
        with torch.no_grad():
            model[0].weight += rank
        with pytest.warns(engines.CheckpointWarning, match=r"model/0\.weight: not the same"):
            checkpointer.save(2, state)
        checkpointer.resume({"model": (live := many_tensors().cuda())})
    assert torch.equal(live[0].weight, model[0].weight)


def test_the_check_for_drift_takes_one_wait_and_each_rank_gets_its_own_back(tmp_path):
    run_on_gpus(_drift_on_gpus, 2, tmp_path)
