import threading
import time

import psutil
import pytest
import torch

import engines
from engines.testing import Faults, run_ranks

MIB = 1 << 20


def datastates(root, cache, **keys):
    return engines.Checkpointer(root / "run", writer={"type": "datastates", "host_cache_size": cache}, **keys)


def weights(step, size=MIB // 2):
    return torch.arange(size // 4, dtype=torch.int32) + step


class Deferred:
    """A tensor behind a fence, as a ZeRO optimizer's state is."""

    def __init__(self, tensor):
        self.tensor, self.fence = tensor, engines.Fence()

    def checkpoint_state(self, context):
        return engines.Sharded.of(self.tensor, fence=self.fence)

    def restore_state(self, saved, context):
        context.fill(self.tensor, saved)

    def step(self):
        self.fence.wait()
        self.tensor += 1


@pytest.fixture
def faults(tmp_path):
    with Faults(tmp_path / "faults").installed() as faults:
        yield faults
        faults.mend()


def test_saves_queue_up_until_the_cache_is_full(tmp_path, faults):
    faults.hold()
    with datastates(tmp_path, "4MiB") as ckpt:
        handles = [ckpt.save(step, {"w": weights(step)}) for step in range(4)]
        assert not any(handle.done() for handle in handles)
        fifth = threading.Thread(target=ckpt.save, args=(4, {"w": weights(4)}))
        fifth.start()
        fifth.join(0.2)
        assert fifth.is_alive()
        faults.mend()
        fifth.join()
        ckpt.wait()
        assert ckpt.steps() == [0, 1, 2, 3, 4]
    for step in range(5):
        assert torch.equal(engines.load(tmp_path / "run" / f"step-{step:08d}")["w"], weights(step))


@pytest.mark.parametrize("cache", ["2MiB", "20KiB"])
def test_a_deferred_state_streams_after_save_has_returned(tmp_path, faults, cache):
    state = Deferred(weights(0, 20 * MIB))
    faults.hold()
    with datastates(tmp_path, cache) as ckpt:
        handle = ckpt.save(1, {"w": state})
        faults.await_held()
        with pytest.raises(TimeoutError):
            handle.wait_staged(0.05)
        faults.mend()
        state.step()
    assert torch.equal(engines.load(handle.path)["w"], weights(0, 20 * MIB))


def test_a_failure_frees_the_trainer_and_the_whole_cache(tmp_path, faults):
    state = Deferred(weights(0, 20 * MIB))
    with datastates(tmp_path, "4MiB") as ckpt:
        faults.fail()
        handle = ckpt.save(1, {"w": state})
        state.step()
        with pytest.raises(engines.SaveFailed, match="No space") as caught:
            handle.wait()
        assert isinstance(caught.value.__cause__, OSError)
        faults.mend()
        faults.hold()
        ckpt.save(2, {"w": Deferred(weights(2, 3 * MIB + 4))}).wait_staged(10)
        faults.mend()
    assert ckpt.steps() == [2]


def test_a_failed_save_does_not_take_those_behind_it_along(tmp_path, faults):
    with datastates(tmp_path, "4MiB") as ckpt:
        faults.hold()
        faults.fail("step-00000001")
        first, second = (ckpt.save(step, {"w": weights(step)}) for step in (1, 2))
        faults.hold("nothing")
        second.wait()
        with pytest.raises(engines.SaveFailed, match="step 1"):
            first.wait()
    assert torch.equal(engines.load(second.path)["w"], weights(2))


def test_storage_that_hangs_times_out(tmp_path, faults):
    faults.hold()
    mending = threading.Timer(3, faults.mend)
    mending.start()
    with (
        pytest.raises(engines.SaveFailed, match="no progress"),
        datastates(tmp_path, MIB, timeout=0.2) as ckpt,
    ):
        ckpt.save(1, {"w": weights(1, 4 * MIB)})
    mending.join()


def extra_memory(root, size):
    state, process = Deferred(torch.ones(size // 4, dtype=torch.int32)), psutil.Process()
    before = peak = process.memory_info().rss
    with datastates(root, size // 10, keep_last=1) as ckpt:
        for step in (1, 2):
            handle = ckpt.save(step, {"w": state})
            while not handle.done():
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.002)
    return peak - before


def test_memory_stays_within_the_cache(tmp_path):
    (extra,) = run_ranks(extra_memory, 1, tmp_path, 200 * MIB)
    assert extra <= 20 * MIB + 64e6


@pytest.mark.parametrize("option", [{"host_cache_size": 1}, {"host_cache_size": "lots"}, {"io_threads": 0}])
def test_bad_options_are_refused(tmp_path, option):
    with pytest.raises(engines.ConfigError, match=next(iter(option))):
        engines.Checkpointer(tmp_path, writer={"type": "datastates", **option})
