"""Real DeepSpeed on two gloo ranks. It is imported only in the ranks."""

import importlib.util
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import engines
from engines.testing import Faults
from engines.testing.ranks import run_ranks

pytestmark = [
    pytest.mark.deepspeed,
    pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed"),
]
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}}
SETUPS = {"0": (0, {}), "1": (1, {}), "2-bf16": (2, BF16), "2-fp16": (2, FP16), "3-bf16": (3, BF16)}


def start(setup="2-bf16", seed=0, **keys):
    import deepspeed

    from engines.hosts.deepspeed import attach

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    # DeepSpeed refuses fp16 on processors without fast kernels for it. The slow ones serve here.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # Its shared-memory collectives take minutes to compile, and gloo's serve as well.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    stage, precision = SETUPS[setup]
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Linear(13, 5))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        config={"train_batch_size": 8, "zero_optimization": zero, **precision},
    )
    if keys:
        attach(engine, **keys)
    return engine


def train(engine, until):
    losses, dtype = [], next(engine.parameters()).dtype
    for step in range(engine.global_steps, until):
        batch = torch.randn(4, 7, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        loss = engine(batch.to(dtype)).float().square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def round_trips(root):
    writers = ["torch", "fast", "pinned", "decoupled", "pinned"]
    for setup, writer in zip(SETUPS, writers, strict=True):
        expected, folder = train(start(setup), 8), root / setup
        first = start(setup, writer=writer)
        losses = train(first, 3)
        first.save_checkpoint(folder, client_state={"epoch": 7})
        assert losses + train(first, 5) == expected[:5]
        first.save_checkpoint(folder, tag="aside", save_latest=False)
        first.checkpoint_engine.close()
        assert {name for name in os.listdir(folder) if not name.endswith(".py")} == {
            "global_step3",
            "aside",
            "latest",
        }
        assert all(path.is_dir() for path in (folder / "global_step3").iterdir())
        second = start(setup, seed=1, writer="fast")
        assert second.load_checkpoint(folder)[1]["epoch"] == 7
        assert train(second, 8) == expected[3:], setup


def test_every_stage_and_engine_resumes_exactly(tmp_path):
    run_ranks(round_trips, 2, tmp_path, timeout=280)


def killed_while_saving(root, writer):
    faults = Faults(root / "faults")
    with faults.installed():
        engine = start(writer=writer)
        train(engine, 2)
        engine.save_checkpoint(root / "run", tag="same")
        engine.checkpoint_engine.wait()
        train(engine, 4)
        faults.hold("rank_1_mp|model_states")
        engine.save_checkpoint(root / "run", tag="same")
        train(engine, 6)  # The save holds up neither itself nor any step.
    faults.await_held()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(root):
    engine = start(seed=1, writer="pinned")
    if dist.get_rank() == 0:
        threading.Timer(0.5, Faults(root / "faults").mend).start()
    engine.load_checkpoint(root / "run")
    step = engine.global_steps
    assert train(engine, 8) == train(start(), 8)[step:]
    engine.save_checkpoint(root / "run")  # The job ends without waiting for it.
    return step


@pytest.mark.parametrize(("writer", "step"), [("decoupled", 4), ("pinned", 2)])
def test_a_job_killed_while_saving_over_a_tag_resumes_from_a_whole_one(tmp_path, writer, step):
    try:
        assert run_ranks(killed_while_saving, 2, tmp_path, writer, killed=True) == [None, None]
        assert run_ranks(resume, 2, tmp_path) == [step, step]
    finally:
        Faults(tmp_path / "faults").mend()
    assert (tmp_path / "run" / "latest").read_text() == "global_step8"
    assert not list((tmp_path / "run").glob(".*"))


def failures_and_neighbours(root):
    faults, run = Faults(root / "faults"), root / "run"
    stock = start()
    train(stock, 2)
    stock.save_checkpoint(run, tag="same")
    expected = train(stock, 4)
    for writer in ("fast", "pinned"):
        with faults.installed():
            engine = start(seed=1, writer=writer)
            engine.load_checkpoint(run)
            assert train(engine, 4) == expected
            faults.fail("rank_1_mp")
            dist.barrier()
            with pytest.raises(engines.SaveFailed, match="No space"):
                engine.save_checkpoint(run, tag="same")
                engine.checkpoint_engine.wait()
            faults.mend()
    with pytest.raises(engines.SaveFailed, match="mine"):
        engine.save_checkpoint(run, client_state={"mine": object()})
    engine.save_checkpoint(run, tag="same")
    engine.save_16bit_model(root / "weights")
    engine.checkpoint_engine.wait()
    assert all(path.is_dir() for path in (run / "same").iterdir()) and not list(run.glob(".*"))
    assert_close(torch.load(root / "weights" / "pytorch_model.bin"), engine.module.state_dict())

    from engines.hosts.deepspeed import attach

    with pytest.raises(engines.ConfigError, match="Attach once"):
        attach(engine)
    back = start(seed=1, writer="fast")
    back.load_checkpoint(run)
    back.checkpoint_engine.close()
    back.save_checkpoint(root / "back")
    assert all(path.is_file() for path in (root / "back" / "global_step4").iterdir())
    engine.save_checkpoint(run, tag="final")
    engine.destroy()
    assert dist.get_rank() or (run / "latest").read_text() == "final"


def test_failures_reach_every_rank_and_deepspeeds_own_files_come_and_go(tmp_path):
    run_ranks(failures_and_neighbours, 2, tmp_path, timeout=200)


def going_on(root):
    faults, run = Faults(root / "faults"), root / "run"
    with faults.installed():
        faults.fail("zero_pp_rank_1")
        engine = start(writer="pinned", on_failure="warn")
        for step in (1, 2):
            train(engine, step)
            engine.save_checkpoint(run)
        engine.checkpoint_engine.wait()
        assert not (run / "latest").exists()
        faults.mend()
        dist.barrier()
        engine.save_checkpoint(run)
        engine.checkpoint_engine.wait()
        assert (run / "latest").read_text() == "global_step2"
        faults.fail("zero_pp_rank_1")
        engine.save_checkpoint(run, tag="last")
        with pytest.raises(engines.SaveFailed):
            engine.checkpoint_engine.close()


def test_training_goes_on_after_failed_saves_and_the_last_ones_failure_is_raised(tmp_path):
    run_ranks(going_on, 2, tmp_path, timeout=200)
