"""Files that Lightning itself writes."""

import argparse
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities import AttributeDict
from omegaconf import OmegaConf

import engines
from engines.convert import import_checkpoint
from tests.engines.hosts.test_lightning import Net, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class TwoOptimizers(Net):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.layers(batch).square().mean())
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            optimizer.step(), optimizer.zero_grad(), scheduler.step()

    def configure_optimizers(self):
        optimizers = [
            torch.optim.Adam(self.layers[0].parameters()),
            torch.optim.RMSprop(self.layers[2].parameters()),
        ]
        return optimizers, [
            torch.optim.lr_scheduler.StepLR(each, size) for size, each in enumerate(optimizers, 2)
        ]


def test_several_optimizers_and_everyday_hyperparameters(tmp_path):
    extra = {
        "args": argparse.Namespace(data=Path("data"), sizes=[1, 2]),
        "weights": argparse.Namespace(classes=torch.ones(2)),
        "config": OmegaConf.create({"a": [1, "${b}"], "b": {"c": None}}),
        "more": AttributeDict(x=Path("x")),
    }
    trainer = fit(tmp_path, epochs=1, model=TwoOptimizers(extra=extra))
    result = import_checkpoint(tmp_path / "ckpt/last.ckpt", tmp_path / "run")
    module = TwoOptimizers()
    optimizers, schedulers = module.configure_optimizers()
    keys = ("model", "optimizer", "optimizer_1", "scheduler", "scheduler_1", "hyper_parameters")
    state = dict(zip(keys, (module, *optimizers, *schedulers, None), strict=True))
    with engines.Checkpointer(tmp_path / "run") as ckpt:
        assert ckpt.resume(state) == trainer.global_step
    for ours, theirs in zip(optimizers, trainer.optimizers, strict=True):
        torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=0)
    assert [each.state_dict() for each in schedulers] == [
        c.scheduler.state_dict() for c in trainer.lr_scheduler_configs
    ]
    found = state["hyper_parameters"]["extra"]
    assert found.pop("weights")["classes"].tolist() == [1, 1]
    assert found == {
        "args": extra["args"],
        "config": {"a": [1, "${b}"], "b": {"c": None}},
        "more": {"x": Path("x")},
    }
    assert not result.remarks
