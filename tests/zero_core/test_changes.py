"""Every change at once, on other ranks than saved, against plain PyTorch with the change made by hand."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

import engines
from engines.testing import run_ranks
from tests.engines.loading.changed import RENAME, assert_equal, by_decay, by_hand, moments, net, pasted, train
from zero_core import ZeroPlugin

CHANGES = {"rename": RENAME, "resize": True, "optimizer_settings": "live"}


def job(model, groups, make_scheduler):
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
    return model, optimizer, make_scheduler(optimizer)


def old_job():
    return job(model := net(tied=True), model.parameters(), lambda o: StepLR(o, 1))


def new_job(prepare=lambda model: None, width=5):
    prepare(model := net("backbone", vocab=10, width=width, seed=1, tied=True))
    return job(model, by_decay(model, lr=0.02), lambda o: CosineAnnealingLR(o, 10))


def plugin(home, **keys):
    return ZeroPlugin(checkpoint={"directory": home, "writer": "fast"}, **keys)


def _save(home):
    with plugin(home, stage=2, precision="bf16") as zero:
        *_, scheduler = parts = old_job()
        train(*zero.configure(*parts), scheduler)
        zero.save(3, {"vocab": 7})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    run_ranks(_save, 3, home := tmp_path_factory.mktemp("changes"))
    return home


def reference(home, width=5):
    saved = engines.load(home / "step-00000003")
    model, optimizer, scheduler = new_job(width=width)
    for _ in range(3):
        optimizer.step(), scheduler.step()
    by_hand(saved["model"], saved["optimizer"]["state"], model, optimizer)
    return model, optimizer, scheduler


def _resume(home, settings, hooked=False):
    plain, plain_optimizer, plain_scheduler = reference(home)
    saved, exact = engines.load(home / "step-00000003")["model"], "precision" not in settings
    with plugin(home, **settings) as zero:
        assert zero.peek()["vocab"] == 7
        *_, scheduler = parts = new_job()
        if hooked:
            parts[0].register_load_state_dict_pre_hook(lambda *_: None)
        model, optimizer = zero.configure(
            *parts, **{"pipeline": ["backbone"]} if "pp_size" in settings else {}
        )
        if settings["stage"] < 3 and "pp_size" not in settings:
            # An edit that the master weights have not seen yet.
            parts[0].embed.weight.data[7:] = plain.embed.weight.data[7:] = 0.5
        before = model.full_state_dict()
        with pytest.raises(engines.StateMismatch, match='"decoder" -> "head" matches no'):
            zero.resume(**CHANGES | {"rename": RENAME | {"decoder": "head"}})
        assert_equal(model.full_state_dict(), before)
        assert zero.resume(**CHANGES) == 3
        expected = {k: pasted(saved[k.replace("backbone", "encoder")], v) for k, v in before.items()}
        if hooked:  # Loading code sees the working weights.
            torch.testing.assert_close(dict(model.full_state_dict()), expected, rtol=1e-2, atol=0)
        else:
            assert_equal(dict(model.full_state_dict()), expected)
        assert_equal(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])
        assert [group["lr"] for group in optimizer.param_groups] == plain_scheduler.get_last_lr()
        if "pp_size" not in settings:
            train(model, optimizer, scheduler)
        if exact and "pp_size" not in settings:
            plain.backbone.scale.copy_(expected["backbone.scale"])
            train(plain, plain_optimizer, plain_scheduler)
            torch.testing.assert_close(dict(model.full_state_dict()), dict(plain.state_dict()))


def _every_stage(home):
    for stage in range(4):
        _resume(home, {"stage": stage})
        _resume(home, {"stage": stage, "precision": "bf16" if stage % 2 else "fp16"})
    _resume(home, {"stage": 2, "precision": "bf16", "cpu_offload": True})
    _resume(home, {"stage": 3, "precision": "bf16"}, hooked=True)
    _resume(home, {"stage": 1, "pp_size": 2})


def test_at_every_stage_and_precision(home):
    run_ranks(_every_stage, 2, home)


def _dtensors(home, later):
    plain, plain_optimizer, plain_scheduler = reference(home, width=3)
    for hooked in (False, True):
        model, optimizer, scheduler = new_job(fully_shard, width=3)
        if hooked:
            model.register_load_state_dict_pre_hook(lambda *_: None)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        with engines.FolderWriter(collective=True, writer="fast", share_reads="always") as writer:
            result = writer.load(state, home / "step-00000003", **CHANGES)
            writer.save(state, later)
            again = writer.load(state, later, **CHANGES)
        assert result.resized["model/head.bias"] == ((7,), (10,)) and not (again.resized or again.renamed)
        whole = engines.load(later)
        assert_equal(dict(whole["model"]), dict(plain.state_dict()))
        assert_equal(whole["optimizer"]["state"], moments(plain, plain_optimizer))
        assert scheduler.get_last_lr() == plain_scheduler.get_last_lr()
        dist.barrier()
    # Stages that the script has made itself: only the second has a name that the rule leads to.
    part = copy.deepcopy(plain)[slice(1, None) if dist.get_rank() else slice(1)]
    with engines.Checkpointer(home) as ckpt:
        result = ckpt.load({"model": part}, rename=RENAME, resize=True)
    assert result.renamed["model/encoder.scale"] == "model/backbone.scale"


def test_with_dtensors_and_a_pipeline_of_the_scripts_own(home, tmp_path):
    run_ranks(_dtensors, 2, home, tmp_path / "later")
