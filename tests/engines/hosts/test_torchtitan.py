"""Real torchtitan on gloo ranks. It is imported only in the ranks."""

import copy
import importlib.util
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.staging import StagingOptions
from torch.distributed.tensor import DTensor

import engines
from engines.convert import import_checkpoint
from engines.testing import Faults, run_ranks
from tests.engines.hosts import titan

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="make test-torchtitan"),
    pytest.mark.timeout(900),
]
STEPS = 8


def whole(trainer):
    states = trainer.engine.checkpointer.states
    found = (
        states["model"].state_dict() | states["optimizer"].state_dict() | states["train_state"].state_dict()
    )
    return {
        key: value.full_tensor() if isinstance(value, DTensor) else copy.deepcopy(value)
        for key, value in found.items()
        if isinstance(value, torch.Tensor | float) or key == "step"
    }


def after_each_save(trainer, call):
    save = trainer.engine.save_checkpoint

    def save_and_call(**options):
        saved = save(**options)
        call(trainer.engine.num_completed_steps)
        return saved

    trainer.engine.save_checkpoint = save_and_call


def killed_while_saving(root):
    titan.set_up(root)
    from torchtitan.components.checkpointer import CheckpointManager

    from engines.hosts.torchtitan import EngineCheckpointManager

    plain, states = titan.trainer(root / "plain", CheckpointManager.Config(interval=2), STEPS), {}
    after_each_save(plain, lambda step: states.update({step: whole(plain)}))
    plain.train()
    plain.close()
    if dist.get_rank() == 0:
        torch.save(states, root / "states.pt")

    def die(step):
        if step == 7:  # A step after the save began, so it did not hold training up.
            faults.await_held()
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    config = EngineCheckpointManager.Config(
        interval=2, initial_load_path=str(root / "plain/checkpoint/step-2"), initial_load_model_only=False
    )
    with Faults(root / "faults").installed() as faults:
        faults.hold("step-6")
        after_each_save(ours := titan.trainer(root / "ours", config, STEPS), die)
        ours.train()


def loaded_on_three(root):
    titan.set_up(root)
    from engines.hosts.torchtitan import EngineCheckpointManager

    # torchtitan's loader refuses another number of ranks.
    config = EngineCheckpointManager.Config(exclude_from_loading=["dataloader"])
    trainer = titan.trainer(root / "ours", config, STEPS)
    assert trainer.engine.load_checkpoint()
    return whole(trainer)


def resumed(root):
    titan.set_up(root)
    from engines.hosts.torchtitan import EngineCheckpointManager

    config = EngineCheckpointManager.Config(interval=1, keep_latest_k=2, async_mode="async_with_pinned_mem")
    unpinned = lambda **options: StagingOptions(False, False, True, False)  # noqa: E731
    with mock.patch("torchtitan.components.checkpointer.dcp.StagingOptions", unpinned):
        (trainer := titan.trainer(root / "ours", config, STEPS)).train()
    state = whole(trainer)
    trainer.close()
    return state


def test_a_job_starts_from_its_own_checkpoint_is_killed_and_resumes_on_three_ranks_and_two(tmp_path):
    assert run_ranks(killed_while_saving, 2, tmp_path, killed=True, timeout=280) == [None, None]
    expected, exactly = torch.load(tmp_path / "states.pt"), {"rtol": 0, "atol": 0}
    torch.testing.assert_close(
        run_ranks(loaded_on_three, 3, tmp_path, timeout=280)[0], expected[4], **exactly
    )
    folder = tmp_path / "ours/checkpoint"
    engines.pin(folder / "step-4")
    torch.testing.assert_close(run_ranks(resumed, 2, tmp_path, timeout=280)[0], expected[STEPS], **exactly)
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-4", "step-7", "step-8"]
    assert torch.equal(engines.load(folder / "step-4")["lm_head.weight"], expected[4]["lm_head.weight"])
    assert torch.equal(engines.load(folder / "step-7")["lm_head.weight"], expected[7]["lm_head.weight"])
    with pytest.warns(engines.CheckpointWarning, match="lacks"):
        imported = import_checkpoint(tmp_path / "plain/checkpoint/step-4", tmp_path / "imported")
    assert imported.step == 4
    assert torch.equal(engines.load(imported.path)["model"]["lm_head.weight"], expected[4]["lm_head.weight"])
