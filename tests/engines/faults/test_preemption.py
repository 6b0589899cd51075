"""`maybe_save`, by steps, by the clock and on a signal."""

import gc
import itertools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import engines
from engines.ranks import team
from engines.ranks.transport import StoreTransport
from engines.testing.ranks import run_ranks
from tests.engines.faults.disk import Disk, until
from tests.engines.faults.launching import reports, torchrun
from tests.engines.faults.states import ENGINES, blank, contents, make, rank, version_of
from zero_core import ZeroPlugin


def _signal_in_a_slow_step(ckpt, number):
    """To rank 1, which tells the others before it comes to its next call."""
    if rank() == 1:
        os.kill(os.getpid(), number)
        until(lambda: ckpt._triggers._agenda._seen.wish)
    dist.barrier()


def _loops(home):
    with engines.Checkpointer(home / "steps", every_steps=4) as ckpt:
        by_steps = [step for step in range(1, 10) if ckpt.maybe_save(step, make(step))]
        if rank() == 0:  # No rank waits for another on a step without a save.
            assert ckpt.maybe_save(11, {}) is None
    with engines.Checkpointer(home / "clock", every_seconds=0.05) as ckpt:
        time.sleep(0.03 * rank())
        by_clock = [
            s for s in range(1, 30) if time.sleep(0.005 + 0.002 * rank()) or ckpt.maybe_save(s, make(s))
        ]
        assert not ckpt.should_stop
    for writer, number in zip(ENGINES, [signal.SIGTERM, signal.SIGUSR1] * 2, strict=True):
        with engines.Checkpointer(home / writer, writer=writer, save_on_signal=True) as ckpt:
            for step in range(1, 10):
                dist.barrier()
                if step == 5:
                    _signal_in_a_slow_step(ckpt, number)
                saving = ckpt.maybe_save(step, make(step))
                assert (saving is not None, ckpt.should_stop) == (step == 5, step >= 5)
                if saving:
                    saving.wait_staged(timeout=0)
            assert ckpt.resume(state := blank()) == version_of(state) == 5
    return by_steps, by_clock


def test_all_ranks_pick_the_same_steps(tmp_path):
    first, second = run_ranks(_loops, 2, tmp_path)
    assert first == second and first[0] == [4, 8] and len(first[1]) >= 2


def _alone(ckpt, first, steps):
    """One rank makes all these calls while the others wait in a collective, and then they make them."""
    if rank() != first:
        dist.barrier()
    saved = [step for step in steps if ckpt.maybe_save(step, make(step))]
    if rank() == first:
        dist.barrier()
    return saved


def _drifting(home):
    exchanges, exchange = [], StoreTransport.exchange
    StoreTransport.exchange = lambda *args: (exchanges.append(1), exchange(*args))[1]
    keys = {"every_seconds": 1000, "every_steps": 100, "save_on_signal": True}
    with engines.Checkpointer(home / "signal", **keys) as ckpt:
        assert _alone(ckpt, 1, range(1, 30, 3)) == [] and not exchanges
        # A signal to a rank that is far behind is met at the first step that no rank has passed.
        if rank() != 0:
            dist.barrier()
        if rank() == 2:
            signal.raise_signal(signal.SIGTERM)
        assert not any(ckpt.maybe_save(step, {}) for step in (31, 31, 40, 35))
        if rank() == 0:
            dist.barrier()
        dist.barrier()
        assert not exchanges and ckpt.maybe_save(50, make(50)) and ckpt.should_stop
        assert _alone(ckpt, 2, range(51, 60)) == []
    with engines.Checkpointer(home / "named", **keys) as ckpt:
        if rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        assert ckpt.maybe_save(100, make(100)) and ckpt.should_stop
        assert _alone(ckpt, 0, range(101, 110)) == []

    with Disk(home) as disk, engines.Checkpointer(disk.root, writer="pinned", max_overhead=0.9) as ckpt:
        steps, saved = itertools.count(1), []

        def until_saved():
            for step in steps:
                time.sleep(0.001 * (1 + rank()))
                if ckpt.maybe_save(step, make(step)):
                    return saved.append(step)

        until_saved()
        ckpt.wait()
        if rank() == 2:
            disk.hold()
        exchanges.clear()
        until_saved()
        for first in range(3):
            assert _alone(ckpt, first, list(itertools.islice(steps, 40))) == []
        disk.mend()
        until_saved()
        assert len(exchanges) == 2
    return saved


def test_a_step_without_a_save_waits_for_no_rank_and_for_no_save(tmp_path):
    saved, *others = run_ranks(_drifting, 3, tmp_path)
    assert others == [saved, saved] and contents(tmp_path / "run") == {step: step for step in saved}
    assert contents(tmp_path / "signal") == {50: 50}


def _restarted(home):
    """torchrun's store still has what the attempt before decided."""
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    for attempt in range(2):
        team._transports.clear()
        with engines.Checkpointer(home / str(attempt), save_on_signal=True) as ckpt:
            assert ckpt.resume(blank()) == 0
            if attempt or rank() == 0:  # The other rank was killed before its first step.
                assert ckpt.maybe_save(1, {}) is None
            dist.barrier()
            if attempt:
                _signal_in_a_slow_step(ckpt, signal.SIGUSR1)
                assert ckpt.maybe_save(2, make(2)) and ckpt.should_stop


def test_a_restart_in_the_same_store(tmp_path):
    run_ranks(_restarted, 2, tmp_path)


def _plugin(directory):
    model = torch.nn.Linear(3, 3)
    keys = {"directory": directory, "writer": "pinned", "save_on_signal": True}
    with ZeroPlugin(stage=2, checkpoint=keys) as zero:
        model, optimizer = zero.configure(model, torch.optim.AdamW(model.parameters()))
        for step in range(1, 10):
            optimizer.backward(model(torch.ones(3)).sum())
            optimizer.step()
            optimizer.zero_grad()
            if step == 4:
                _signal_in_a_slow_step(zero.checkpointer, signal.SIGUSR1)
            zero.maybe_save(step)
            if zero.should_stop:
                break
        return step, model.full_state_dict()["weight"]


def test_the_plugin_saves_on_a_signal(tmp_path):
    for step, weight in run_ranks(_plugin, 2, tmp_path):
        assert step == 4
        assert torch.equal(engines.load(tmp_path / "step-00000004")["model"]["weight"], weight)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_torchrun_is_preempted(tmp_path, name):
    with torchrun("preempted", tmp_path, "--signals-to-handle=SIGTERM,SIGUSR1") as agent:
        until(lambda: len(reports(tmp_path, "training")) == 2 or agent.poll(), 200)
        agent.send_signal(getattr(signal, name))
        agent.wait(60)
    first, second = reports(tmp_path, "stopped")
    assert first == second and contents(tmp_path / "run") == {first: first}


def test_signals_are_left_alone_unless_asked_for(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with engines.Checkpointer(tmp_path, every_steps=1):
        assert signal.getsignal(signal.SIGTERM) is before
    with engines.Checkpointer(tmp_path) as ckpt, pytest.raises(engines.ConfigError, match="never save"):
        ckpt.maybe_save(1, {})


def test_the_users_handler_runs_too_and_is_put_back(tmp_path):
    calls = []
    before = signal.signal(signal.SIGUSR1, own := lambda *_: calls.append(1))
    try:
        first, second = (engines.Checkpointer(tmp_path / name, save_on_signal=True) for name in "ab")
        signal.raise_signal(signal.SIGUSR1)
        assert calls == [1] and first.maybe_save(1, {}) and second.maybe_save(1, {})
        first.close()
        second.close()
        assert signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, before)


def _signal_with_nobody_listening(directory, how):
    ckpt = engines.Checkpointer(directory, save_on_signal=True)
    if (child := os.fork()) == 0:
        if how == "forked":
            signal.raise_signal(signal.SIGTERM)
        else:
            ckpt = engines.Checkpointer(directory, collective=False, save_on_signal=True)
            del ckpt
            gc.collect(1)
            signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("how", ["forked", "dropped"])
def test_a_signal_that_no_checkpointer_will_act_on_still_ends_the_process(tmp_path, how):
    assert run_ranks(_signal_with_nobody_listening, 1, tmp_path, how) == [-signal.SIGTERM]
