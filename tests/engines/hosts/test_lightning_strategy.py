import os
import signal
import warnings

import lightning
import pytest
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import engines
from engines.convert import import_checkpoint
from engines.hosts.lightning import EngineCheckpointIO, EngineModelParallelStrategy, load_from_checkpoint
from engines.testing import Faults
from engines.testing.ranks import run_ranks
from engines.trees import map_leaves
from tests.engines.hosts.test_lightning import Net, at_epoch, batches, names


class Sharded(Net):
    def configure_model(self):
        if not isinstance(self.layers[0].weight, DTensor) and self.device_mesh is not None:
            fully_shard(self.layers[0], mesh=self.device_mesh["data_parallel"])
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def fit(root, writer, *, epochs=5, keep=None, callbacks=(), resume=None, plugins=(), **options):
    """Without a writer, Lightning's own strategy. `options` are its arguments, or else keys of ours."""
    ranks = int(os.environ["WORLD_SIZE"])
    os.environ.update(GROUP_RANK="0", LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.manual_seed(1 if resume else 0)
    if writer:
        strategy = EngineModelParallelStrategy(ranks, 1, checkpoint={"writer": writer, **options})
    else:
        strategy = ModelParallelStrategy(ranks, 1, **options)
    trainer = lightning.Trainer(
        default_root_dir=root,
        accelerator="cpu",
        devices=ranks,
        strategy=strategy,
        max_epochs=epochs,
        plugins=[TorchElasticEnvironment(), *plugins],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(root / "ckpt", "{epoch}", **keep or {"save_last": True}), *callbacks],
    )
    trainer.fit(Sharded(), batches(), ckpt_path=resume)
    return trainer


def outcome(trainer):
    """Whole tensors. Batch statistics are left out, since each rank has its own, and rank 0's are saved."""
    state = dict(trainer.lightning_module.named_parameters()), list(trainer.optimizers[0].state.values())
    return map_leaves(
        state, lambda leaf: (leaf.full_tensor() if isinstance(leaf, DTensor) else leaf).detach()
    )


def on_one_rank(root):
    keep = {"monitor": "score", "save_top_k": 2, "save_last": True}
    ours, theirs = fit(root / "ours", "pinned", keep=keep), fit(root / "theirs", None, keep=keep)
    assert names(root / "ours") == names(root / "theirs") == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert_equal(outcome(ours), outcome(theirs))
    for trainer in (ours, theirs):
        trainer.strategy.load_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_equal(outcome(ours)[0], outcome(theirs)[0])
    best = load_from_checkpoint(Net, root / "ours/ckpt/epoch=1.ckpt")
    assert_equal(dict(best.named_parameters()), outcome(ours)[0])
    imported = engines.load(import_checkpoint(root / "theirs/ckpt/epoch=1.ckpt", root / "imported").path)
    assert_equal(imported["model"], dict(best.state_dict()))
    assert imported["scheduler"]["last_epoch"] == 2 and len(imported["optimizer"]["state"]) == 6

    for whole_files in (False, True):
        with pytest.warns(engines.CheckpointWarning, match="ModelParallelStrategy saves by its own means"):
            folder, io = root / f"beside-{whole_files}", EngineCheckpointIO(writer="pinned")
            fit(folder, None, epochs=3, plugins=[io], save_distributed_checkpoint=not whole_files)
        assert names(folder) == ["epoch=2.ckpt", "last.ckpt"]
        assert (folder / "ckpt/last.ckpt").is_file() == whole_files
    with pytest.raises(engines.ConfigError, match="save_distributed_checkpoint"):
        EngineModelParallelStrategy(save_distributed_checkpoint=False)


def test_it_keeps_and_loads_what_lightnings_own_does_and_the_plugin_stands_aside(tmp_path):
    run_ranks(on_one_rank, 1, tmp_path)


def killed_while_saving(root):
    fit(root / "old", None, epochs=2)
    faults = Faults(root / "faults")

    def hold(trainer, module):
        if trainer.current_epoch == 2:
            trainer.strategy.wait()
            faults.hold()

    def die():  # Getting here at all shows that neither of the epoch's two saves held training up.
        faults.await_held()
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    with faults.installed():
        callbacks = [LambdaCallback(on_train_epoch_start=hold), at_epoch(3, die)]
        fit(root, "pinned", callbacks=callbacks, compression="zstd")


def resumed_on_three_ranks(root):
    saved, seen = engines.load(root / "ckpt/last.ckpt"), []
    watch = LambdaCallback(
        on_train_start=lambda trainer, _: seen.append(map_leaves(outcome(trainer), torch.clone))
    )
    trainer = fit(root / "three", "pinned", epochs=3, resume=root / "ckpt/last.ckpt", callbacks=[watch])
    parameters, moments = seen[0]
    assert_equal(parameters, {name: saved["state_dict"][name] for name in parameters})
    assert_equal(moments, list(saved["optimizer_states"][0]["state"].values()))
    return trainer.current_epoch


def resumed_on_two_ranks(root):
    warnings.simplefilter("error", engines.CheckpointWarning)
    uninterrupted, started = outcome(fit(root / "plain", None)), []
    for folder in (root, root / "old"):
        watch = LambdaCallback(on_train_start=lambda trainer, _: started.append(trainer.current_epoch))
        assert_equal(outcome(fit(folder, "decoupled", resume="last", callbacks=[watch])), uninterrupted)
    return started


@pytest.mark.slow
def test_killed_on_two_ranks_it_resumes_on_two_and_on_three(tmp_path):
    assert run_ranks(killed_while_saving, 2, tmp_path, killed=True) == [None, None]
    Faults(tmp_path / "faults").mend()
    assert len(list(tmp_path.glob("ckpt/epoch=1.ckpt/*.frames"))) == 2
    assert run_ranks(resumed_on_three_ranks, 3, tmp_path) == [3] * 3
    assert run_ranks(resumed_on_two_ranks, 2, tmp_path) == [[2, 2]] * 2
    for root in (tmp_path, tmp_path / "old"):
        assert names(root) == ["epoch=4.ckpt", "last.ckpt"]
        assert not list(root.glob("ckpt/*/*.distcp"))
        shares = {path.name.split(".")[-2] for path in root.glob("ckpt/last.ckpt/*.safetensors")}
        assert len(shares) >= 2
