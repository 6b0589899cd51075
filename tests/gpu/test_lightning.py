"""Lightning on the device resumes from our checkpoints as if it had not been interrupted."""

import os

import pytest

pytest.importorskip("lightning")

import lightning
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from engines.hosts.lightning import EngineCheckpointIO, load_from_checkpoint
from tests.gpu.support import run_on_gpus
from tests.zero_core.reference import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 13), nn.LayerNorm(13), nn.Linear(13, 5))

    def training_step(self, batch):
        assert batch.is_cuda
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


class OrderedDDP(DDPStrategy):
    """Lightning builds DDP on a new stream that nothing waits for. That race is there without our plugin."""

    def configure_ddp(self):
        torch.cuda.synchronize()
        super().configure_ddp()
        torch.cuda.synchronize()


def fit(root, io, *, epochs, devices, resume=None, **options):
    torch.manual_seed(1 if resume else 0)
    trainer = lightning.Trainer(
        default_root_dir=root,
        accelerator="cuda",
        max_epochs=epochs,
        devices=devices,
        strategy=OrderedDDP(cluster_environment=TorchElasticEnvironment()) if devices > 1 else "auto",
        plugins=io,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(root, "{epoch}", save_last=True)],
        **options,
    )
    batches = torch.utils.data.DataLoader(
        torch.arange(112.0).view(16, 7).sin(), batch_size=4, pin_memory=True
    )
    trainer.fit(Net(), batches, ckpt_path=resume)
    return trainer.lightning_module.state_dict(), trainer.optimizers[0].state_dict()["state"]


def resumes_exactly(root, writer, **options):
    uninterrupted = fit(root / "plain", None, epochs=3, **options)
    fit(root / "ours", EngineCheckpointIO(writer=writer), epochs=2, **options)
    io = EngineCheckpointIO(writer=writer)
    assert_equal(fit(root / "ours", io, epochs=3, resume="last", **options), uninterrupted)
    return uninterrupted[0]


@pytest.mark.parametrize(
    ("writer", "precision"), [("fast", "32-true"), ("pinned", "16-mixed"), ("decoupled", "bf16-mixed")]
)
def test_one_gpu(tmp_path, writer, precision):
    weights = resumes_exactly(tmp_path, writer, devices=1, precision=precision)
    loaded = load_from_checkpoint(Net, tmp_path / "ours/last.ckpt", map_location="cuda")
    assert loaded.device.type == "cuda"
    assert_equal(loaded.cpu().state_dict(), weights)


def _ddp(root):
    os.environ.update(GROUP_RANK="0", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    resumes_exactly(root, "decoupled", devices=2)


def test_ddp(tmp_path):
    run_on_gpus(_ddp, 2, tmp_path)
