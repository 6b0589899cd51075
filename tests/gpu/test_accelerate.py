"""accelerate on the device, with a loss scale and under FSDP2, resumes as if it had not been interrupted."""

import os

import pytest

pytest.importorskip("accelerate")

from accelerate import FullyShardedDataParallelPlugin
from torch.distributed.tensor import DTensor

import engines
from engines.convert import import_checkpoint
from engines.trees import map_leaves
from tests.engines.hosts.test_accelerate import Job, assert_equal
from tests.gpu.support import case, run_on_gpus


def _whole(job):
    state = job.outcome()
    return map_leaves(state, lambda t: (t.full_tensor() if isinstance(t, DTensor) else t).cpu())


def _resumes_exactly(root, fsdp):
    def job(folder, writer, **more):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
        options = {"fsdp_plugin": plugin} if fsdp else {"mixed_precision": "fp16"}
        return Job(root / folder, writer, cpu=False, **options, **more)

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
    plain = job("plain", None).train(4, save_every=2)
    uninterrupted = _whole(plain)
    assert plain.accelerator.is_fsdp2 if fsdp else plain.accelerator.scaler is not None
    with case("saving"):
        assert_equal(
            _whole(job("ours", "pinned", keys={"snapshot": "lazy"}).train(4, save_every=2)), uninterrupted
        )
    for older in ("ours", "plain"):
        with case("resuming", older):
            resumed = job("again", "decoupled", seed=1).resume(root / older / "checkpoints/checkpoint_0")
            assert_equal(_whole(resumed.train(4)), uninterrupted)
            assert fsdp or resumed.accelerator.scaler.state_dict() == plain.accelerator.scaler.state_dict()


@pytest.mark.filterwarnings("ignore::engines.CheckpointWarning")
@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, True)])
def test_saving_changes_nothing_and_resuming_is_exact(tmp_path, ranks, fsdp):
    run_on_gpus(_resumes_exactly, ranks, tmp_path, fsdp)
    imported = engines.load(
        import_checkpoint(tmp_path / "plain/checkpoints/checkpoint_0", tmp_path / "run").path
    )
    assert_equal(imported["model"], engines.load(tmp_path / "ours/checkpoints/checkpoint_0")["model"])
