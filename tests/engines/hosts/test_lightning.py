import argparse
import dataclasses
import os
import pickle
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import lightning
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from omegaconf import OmegaConf
from torch import nn
from torch.testing import assert_close

import engines
from engines.hosts.lightning import EngineCheckpointIO, load_from_checkpoint
from engines.testing import Faults
from engines.testing.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
SCORES = [5.0, 1.0, 4.0, 2.0, 3.0, 6.0]


class Net(lightning.LightningModule):
    def __init__(self, width=13, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(7, width), nn.BatchNorm1d(width), nn.Linear(width, 5))

    def training_step(self, batch):
        self.log("score", SCORES[self.current_epoch])
        return self.layers(batch).square().mean()

    def test_step(self, batch):
        self.log("total", self.layers[0].weight.sum())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])]


@dataclasses.dataclass
class Settings:
    depth: int


class Configured(Net):
    def __init__(self, config):
        super(Net, self).__init__()
        self.save_hyperparameters(config)
        self.layers = nn.Linear(7, config.net.width)


def batches():
    return torch.utils.data.DataLoader(torch.arange(112.0).view(16, 7).sin(), batch_size=4)


def fit(root, io=None, *, epochs=6, keep=None, callbacks=(), resume=None, model=None, **options):
    torch.manual_seed(1 if resume else 0)
    keep = {"save_last": True} if keep is None else keep
    trainer = lightning.Trainer(
        default_root_dir=root,
        accelerator="cpu",
        max_epochs=epochs,
        plugins=io,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(root / "ckpt", "{epoch}", **keep), *callbacks],
        **options,
    )
    trainer.fit(model or Net(), batches(), ckpt_path=resume)
    return trainer


def outcome(trainer):
    return trainer.lightning_module.state_dict(), trainer.optimizers[0].state_dict()["state"]


def names(root):
    return sorted(os.listdir(root / "ckpt"))


def at_epoch(epoch, action):
    def start(trainer, module):
        if trainer.current_epoch == epoch:
            action()

    return LambdaCallback(on_train_epoch_start=start)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return outcome(fit(tmp_path_factory.mktemp("plain")))


@pytest.mark.parametrize("writer", ["fast", "pinned"])
def test_top_k_last_and_best_are_as_with_lightnings_own_files(tmp_path, writer):
    def run(root, io):
        keep = {"monitor": "score", "save_top_k": 2, "save_last": True}
        trainer = fit(root, io, keep=keep, callbacks=[EarlyStopping("score", patience=9)])
        return trainer.test(dataloaders=batches(), ckpt_path="best", verbose=False)

    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    io = EngineCheckpointIO(writer=writer)
    assert run(ours, io) == run(theirs, None)
    assert names(ours) == names(theirs) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    for name in names(ours):
        a, b = (io.load_checkpoint(root / "ckpt" / name) for root in (ours, theirs))
        assert (ours / "ckpt" / name).is_dir() and a.keys() == b.keys() and a["loops"] == b["loops"]
        assert (
            a["state_dict"]._metadata == b["state_dict"]._metadata
            and a["lr_schedulers"] == b["lr_schedulers"]
        )
        assert_close(a["state_dict"], b["state_dict"], rtol=0, atol=0)


def killed_while_saving(root, writer):
    faults, io = Faults(root / "faults"), EngineCheckpointIO(writer=writer)
    hold = at_epoch(2, lambda: (io.wait(), faults.hold()))
    # Getting here at all shows that neither of the epoch's two saves held training up.
    kill = at_epoch(3, lambda: (faults.await_held(), os.kill(os.getpid(), signal.SIGKILL)))
    with faults.installed():
        fit(root, io, callbacks=[hold, kill])


@pytest.mark.parametrize(
    ("writer", "epoch"), [("decoupled", 3), pytest.param("pinned", 2, marks=pytest.mark.slow)]
)
def test_a_killed_job_resumes_exactly(tmp_path, uninterrupted, writer, epoch):
    faults, started = Faults(tmp_path / "faults"), []
    try:
        assert run_ranks(killed_while_saving, 1, tmp_path, writer, killed=True) == [None]
        assert engines.load(tmp_path / "ckpt" / "epoch=1.ckpt")["epoch"] == 1
    finally:
        threading.Timer(0.5, faults.mend).start()
    watch = LambdaCallback(on_train_epoch_start=lambda trainer, _: started.append(trainer.current_epoch))
    trainer = fit(tmp_path, EngineCheckpointIO(writer="pinned"), resume="last", callbacks=[watch])
    assert started[0] == epoch
    assert_close(outcome(trainer), uninterrupted, rtol=0, atol=0)


def test_engines_are_started_once_a_fit_and_then_given_back(tmp_path):
    def writers():
        return frozenset(child.pid for child in psutil.Process().children()) - before

    before, seen = frozenset(child.pid for child in psutil.Process().children()), []
    watch = LambdaCallback(on_train_epoch_start=lambda *_: seen.append(writers()))
    fit(tmp_path, EngineCheckpointIO(writer="decoupled", in_flight=1), callbacks=[watch])
    assert len(set(seen[1:])) == len(seen[1]) == 1 and not writers()


def test_a_failed_save_is_raised_and_costs_no_checkpoint(tmp_path, faults):
    io = EngineCheckpointIO(writer="pinned")
    fail = at_epoch(2, lambda: (io.wait(), faults.hold(), faults.fail()))
    release = at_epoch(3, lambda: (tmp_path / "faults" / "hold").unlink())
    with pytest.raises(engines.SaveFailed, match="No space"):
        fit(tmp_path, io, keep={}, callbacks=[fail, release])
    assert (
        names(tmp_path) == ["epoch=1.ckpt"] and engines.load(tmp_path / "ckpt" / "epoch=1.ckpt")["epoch"] == 1
    )


def test_a_pending_removal_spares_a_later_save_to_its_path(tmp_path, faults):
    io = EngineCheckpointIO(writer="pinned")
    io.save_checkpoint({"global_step": 1}, tmp_path / "a")
    io.wait()
    faults.hold("/b/")
    io.save_checkpoint({"global_step": 2, "x": torch.ones(3)}, tmp_path / "b")
    io.remove_checkpoint(tmp_path / "a")
    io.save_checkpoint({"global_step": 2}, tmp_path / "a")
    faults.mend()
    io.teardown()
    assert engines.load(tmp_path / "a") == {"global_step": 2}


def test_a_run_goes_on_from_lightnings_own_files(tmp_path, uninterrupted):
    fit(tmp_path, epochs=3)
    trainer = fit(tmp_path, EngineCheckpointIO(writer="pinned"), resume="last")
    assert_close(outcome(trainer), uninterrupted, rtol=0, atol=0)
    assert names(tmp_path) == ["epoch=5.ckpt", "last.ckpt"]
    assert engines.load(tmp_path / "ckpt" / "last.ckpt")["epoch"] == 5


def test_a_last_link_to_an_unfinished_save_gives_the_newest_whole_one(tmp_path, faults, uninterrupted):
    io, keep = EngineCheckpointIO(writer="pinned"), {"save_last": "link"}
    with pytest.raises(engines.SaveFailed):
        fit(tmp_path, io, epochs=3, keep=keep, callbacks=[at_epoch(2, lambda: (io.wait(), faults.fail()))])
    faults.mend()
    (tmp_path / "ckpt" / "epoch=2.ckpt").mkdir()
    (tmp_path / "ckpt" / "epoch=2.ckpt" / "000001-0123abcd.pending").touch()  # As a kill leaves it.
    with pytest.warns(engines.CheckpointWarning, match="epoch=1.ckpt"):
        trainer = fit(tmp_path, EngineCheckpointIO(writer="pinned"), keep=keep, resume="last")
    assert "epoch=2.ckpt" not in names(tmp_path)
    assert_close(outcome(trainer), uninterrupted, rtol=0, atol=0)
    io.remove_checkpoint(tmp_path / "ckpt" / "last.ckpt")
    assert engines.load(tmp_path / "ckpt" / "epoch=5.ckpt")["epoch"] == 5


def test_load_from_checkpoint(tmp_path):
    extra = {
        "args": argparse.Namespace(path=Path("x")),
        "dtype": torch.bfloat16,
        "settings": Settings(depth=2),
        "conf": OmegaConf.create([1]),
    }
    trainer = fit(tmp_path, EngineCheckpointIO(writer="pinned"), epochs=1, model=Net(3, extra))
    last = tmp_path / "ckpt" / "last.ckpt"
    model = load_from_checkpoint(Net, last)
    assert dict(model.hparams) == {"width": 3, "extra": extra}
    assert_close(model.state_dict(), trainer.lightning_module.state_dict(), rtol=0, atol=0)
    assert load_from_checkpoint(Net, last, extra=1).hparams.extra == 1
    assert (
        EngineCheckpointIO().load_checkpoint(last, map_location="meta")["state_dict"]["layers.0.bias"].is_meta
    )
    with pytest.raises(engines.CheckpointNotFound):
        load_from_checkpoint(Net, tmp_path / "absent.ckpt")


def test_a_hydra_config_comes_back_as_one(tmp_path):
    config = OmegaConf.create({"size": 3, "model": {"net": {"width": "${size}"}}})
    fit(tmp_path, EngineCheckpointIO(), epochs=1, model=Configured(config.model))
    assert load_from_checkpoint(Configured, tmp_path / "ckpt" / "last.ckpt").hparams.net.width == 3


def test_what_cannot_work_is_refused(tmp_path):
    for keys in ({"keep_last": 1}, {"snapshot": "lazy"}, {"trainable_only": True}, {"in_flight": 0}):
        with pytest.raises(engines.ConfigError, match=next(iter(keys))):
            EngineCheckpointIO(**keys)
    with pytest.raises(engines.EngineNotFound):
        EngineCheckpointIO(writer="absent")
    with pytest.raises(engines.SaveFailed, match=r"hyper_parameters/extra .* Linear"):
        fit(tmp_path, EngineCheckpointIO(), epochs=1, model=Net(extra=nn.Linear(1, 1)))


def test_fabric_and_a_pickled_copy(tmp_path):
    io = pickle.loads(pickle.dumps(EngineCheckpointIO(writer="pinned")))
    fabric, saved, loaded = lightning.Fabric(accelerator="cpu", plugins=io), nn.Linear(2, 2), nn.Linear(2, 2)
    fabric.save(tmp_path / "f.ckpt", {"model": saved, "step": 4})
    assert fabric.load(tmp_path / "f.ckpt", {"model": loaded}) == {"step": 4}
    io.teardown()
    assert torch.equal(saved.weight, loaded.weight)


def test_a_url(s3):
    io = EngineCheckpointIO(writer="pinned", storage_options=s3.options)
    for step in (1, 2):
        io.save_checkpoint({"global_step": step, "x": torch.ones(2)}, f"{s3.url}/{step}.ckpt")
    io.remove_checkpoint(f"{s3.url}/1.ckpt")
    assert io.load_checkpoint(f"{s3.url}/2.ckpt")["global_step"] == 2
    with pytest.raises(engines.CheckpointNotFound):
        io.load_checkpoint(f"{s3.url}/1.ckpt")
    io.teardown()


def on_two_ranks(root):
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    os.environ.update(GROUP_RANK="0", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")

    def run(name, **options):
        plugins = [EngineCheckpointIO(writer="decoupled"), TorchElasticEnvironment()]
        return fit(root / name, plugins, strategy="ddp", devices=2, **options)

    whole = run("whole")
    run("parts", epochs=3)
    resumed = run("parts", resume="last")
    assert_close(*([*t.lightning_module.parameters()] for t in (whole, resumed)), rtol=0, atol=0)
    return resumed.test(dataloaders=batches(), ckpt_path="best", verbose=False)


@pytest.mark.slow
def test_ddp(tmp_path):
    first, second = run_ranks(on_two_ranks, 2, tmp_path)
    assert first == second and names(tmp_path / "parts") == ["epoch=5.ckpt", "last.ckpt"]


@pytest.mark.slow
def test_ddp_spawn_hands_the_weights_back(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with mock.patch.dict(os.environ):
        trainer = fit(
            tmp_path, EngineCheckpointIO(writer="decoupled"), epochs=2, strategy="ddp_spawn", devices=2
        )
    last = load_from_checkpoint(Net, tmp_path / "ckpt" / "last.ckpt")
    assert_close(trainer.lightning_module.state_dict(), last.state_dict(), rtol=0, atol=0)
    assert os.listdir(tmp_path) == ["ckpt"]


def test_a_slurm_requeue_waits_for_the_commit(tmp_path, faults, monkeypatch):
    from lightning.pytorch.trainer.connectors import signal_connector

    def requeue(command):
        requeued.append((command, engines.load(tmp_path / "hpc_ckpt_1.ckpt")["epoch"]))
        return 0

    def on_signal(trainer, module):
        if trainer.current_epoch == 1:
            faults.hold("hpc_ckpt")
            threading.Thread(target=lambda: (faults.await_held(), time.sleep(0.2), faults.mend())).start()
            trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)

    requeued = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(signal_connector, "call", requeue)
    watch = LambdaCallback(on_train_epoch_start=on_signal)
    fit(tmp_path, EngineCheckpointIO(writer="pinned"), epochs=2, callbacks=[watch])
    assert requeued == [(["scontrol", "requeue", "7"], 1)]


def test_an_unfinished_requeue_save_gives_the_one_before(tmp_path):
    io, unfinished = EngineCheckpointIO(), tmp_path / "hpc_ckpt_3.ckpt"
    unfinished.mkdir()
    (unfinished / "000001-0123abcd.pending").touch()  # As a kill leaves it.
    with pytest.raises(engines.CheckpointNotFound, match="did not finish"):
        io.load_checkpoint(unfinished)
    for step, (save, name) in enumerate(
        [
            (engines.save, "checkpoints/epoch=0.ckpt"),
            (torch.save, "hpc_ckpt_1.ckpt"),
            (engines.save, "hpc_ckpt_2.ckpt"),
        ]
    ):
        save({"global_step": step}, tmp_path / name)
        with pytest.warns(engines.CheckpointWarning, match=name):
            assert io.load_checkpoint(unfinished) == {"global_step": step}


def test_the_last_finite_checkpoint_outlasts_a_divergence(tmp_path):
    def spoil(trainer, module):
        if trainer.current_epoch == 2:
            module.layers[0].weight.data.fill_(float("nan"))

    spoiling = LambdaCallback(on_train_epoch_start=spoil)
    with pytest.warns(engines.CheckpointWarning, match="epoch=1.ckpt stays"):
        fit(tmp_path, EngineCheckpointIO(writer="pinned"), epochs=5, callbacks=[spoiling])
    assert sorted(os.listdir(tmp_path / "ckpt")) == ["epoch=1.ckpt", "epoch=4.ckpt", "last.ckpt"]


@pytest.mark.parametrize("writer", ["fast", "pinned"])
def test_training_and_rotation_go_on_after_a_failed_save(tmp_path, writer):
    with Faults(tmp_path / "faults").installed() as faults:
        faults.fail("epoch=1")
        fit(tmp_path, EngineCheckpointIO(writer=writer, on_failure="warn"), epochs=4)
    assert sorted(os.listdir(tmp_path / "ckpt")) == ["epoch=3.ckpt", "last.ckpt"]
