"""Folders that accelerate itself writes, imported and trained on."""

import fractions

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import engines
from engines.convert import import_checkpoint
from tests.engines.hosts.test_accelerate import Progress, assert_equal, fresh_accelerate  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::engines.CheckpointWarning")


def parts():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def trained(model, optimizer, scheduler):
    for _ in range(3):
        model(torch.ones(4)).square().sum().backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("safe", [True, False])
def test_several_models_the_scaler_and_registered_objects(tmp_path, safe):
    class Odd(Progress):
        steps = fractions.Fraction(1, 2)

    accelerator, progress = Accelerator(cpu=True), Progress()
    old = [accelerator.prepare(*parts()) for _ in range(2)]
    for three in old:
        trained(*three)
    accelerator.scaler, progress.steps = torch.amp.GradScaler("cpu", init_scale=128.0), 3
    accelerator.register_for_checkpointing(progress, Odd())
    accelerator.save_state(tmp_path / "old", safe_serialization=safe)
    (tmp_path / "old/notes.txt").touch()
    result = import_checkpoint(tmp_path / "old", tmp_path / "run")
    assert (result.format, result.step) == ("accelerate", 3)
    assert "custom_1 is left out" in result.remarks[0] and "notes.txt" in result.remarks[1]

    new, kinds = [parts(), parts()], ("model", "optimizer", "scheduler")
    state = {
        f"{kind}{n}": each
        for n, three in zip(("", "_1"), new, strict=True)
        for kind, each in zip(kinds, three, strict=True)
    }
    state |= {"scaler": torch.amp.GradScaler("cpu"), "custom": Progress(), "loss_scale": None}
    with engines.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.resume(state)
    assert state["scaler"].get_scale() == state["loss_scale"]["scale"] == 128 and state["custom"].steps == 3
    assert_equal([trained(*three) for three in new], [trained(*three) for three in old])

    second = "model_1.safetensors" if safe else "pytorch_model_1.bin"
    swapped = engines.load(import_checkpoint(tmp_path / "old", tmp_path / "swapped", model=second).path)
    assert_equal(swapped["model"], engines.load(result.path)["model_1"])


def test_a_model_that_a_hook_has_saved_is_found(tmp_path):
    def save(models, weights, folder):
        (folder / "unet").mkdir()
        save_file(weights.pop(), folder / "unet/diffusion_pytorch_model.safetensors")

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(nn.Linear(2, 2))
    accelerator.register_save_state_pre_hook(save)
    accelerator.save_state(tmp_path / "old")
    for options in ({}, {"model": "unet"}):
        result = import_checkpoint(tmp_path / "old", tmp_path / "run", step=1, **options)
        assert_equal(engines.load(result.path)["model"], model.state_dict())
        assert not any("left out" in remark for remark in result.remarks)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("sharded", [True, False])
def test_fsdps_files(tmp_path, sharded):
    """Laid out as accelerate does it, since it turns FSDP on only with a GPU."""
    old, new = parts(), parts()
    trained(*old)
    Accelerator(cpu=True).save_state(tmp_path / "old")
    model, optimizer = get_state_dict(old[0], old[1])
    if sharded:
        dcp.save({"model": model}, checkpoint_id=tmp_path / "old/pytorch_model_fsdp_0")
        dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path / "old/optimizer_0")
    else:
        torch.save(model, tmp_path / "old/pytorch_model_fsdp.bin")
        torch.save(optimizer, tmp_path / "old/optimizer.bin")
    torch.save(old[2].state_dict(), tmp_path / "old/scheduler.bin")
    import_checkpoint(tmp_path / "old", tmp_path / "run")
    with engines.Checkpointer(tmp_path / "run") as ckpt:
        assert ckpt.resume(dict(zip(("model", "optimizer", "scheduler"), new, strict=True))) == 3
    assert_equal(trained(*new), trained(*old))
