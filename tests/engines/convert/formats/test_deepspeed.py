import json
import shutil

import pytest
import torch
from safetensors import safe_open

import engines
from engines.convert import ConversionError
from engines.convert.containers.lazy import Lazy, replaced
from engines.convert.containers.pickles import Record
from engines.convert.containers.torch_archive import read_archive
from engines.convert.formats import deepspeed
from tests.engines.convert import toy
from tests.engines.convert.peers import CASES, TOY_CASES, assert_same, expected, imported, moments


def deepspeed_losses(case):
    with safe_open(CASES / case / "expected.safetensors", "pt") as file:
        return json.loads(file.metadata()["losses"])


def resumed(directory, seed=0):
    model = toy.Toy(seed)
    optimizer = toy.optimizer_for(model)
    state = {"model": model, "optimizer": optimizer, "scheduler": toy.scheduler_for(optimizer), "epoch": 0}
    with engines.Checkpointer(directory) as checkpointer:
        assert checkpointer.resume(state) == 3
    return state


@pytest.mark.parametrize("case", TOY_CASES)
@pytest.mark.filterwarnings("ignore::engines.CheckpointWarning")
def test_masters_moments_frozen_weights_and_buffers(case, tmp_path):
    result = imported(case, tmp_path)
    weights = expected(case)
    if "without_frozen" in case:
        assert "frozen weights" in result.lacks[0]
        del weights["frozen.weight"], weights["frozen.bias"]
    assert_same(dict(engines.load(result.path)["model"]), weights)
    state = resumed(tmp_path)
    for kind in ("exp_avg", "exp_avg_sq"):
        assert_same(moments(state["model"], state["optimizer"], kind), expected(case, kind))
    # Stage 0's half-precision wrappers take one step as they start.
    count = 4 if "stage0" in case and "16" in case else 3
    assert {float(step) for step in moments(state["model"], state["optimizer"], "step").values()} == {count}
    assert (state["epoch"], state["scheduler"].last_epoch, state["model"].calls) == (7, 3, 3)


@pytest.mark.parametrize(
    "case", ["toy_stage0_fp32", "toy_stage1_round_robin", "toy_stage2_aligned", "toy_stage3_fp32"]
)
def test_plain_torch_goes_on_with_deepspeed_s_losses(case, tmp_path):
    imported(case, tmp_path)
    model, optimizer, scheduler, _ = resumed(tmp_path).values()
    losses = []
    for step in (4, 5, 6, 7):
        loss = model(toy.batch(step, 0, 1))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), toy.MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    assert losses == pytest.approx(deepspeed_losses(case), rel=1e-5)


@pytest.mark.parametrize("case", ["toy_stage0_fp16_own_adam", "toy_stage2_fp16_own_adam"])
def test_the_loss_scale_comes_along(case, tmp_path):
    saved = engines.load(imported(case, tmp_path).path)
    assert saved["loss_scale"] == {"scale": 256.0, "good_steps": 3, "hysteresis": 2}


def test_latest_or_a_tag_folder_chooses(copy_of, tmp_path):
    source = copy_of("deepspeed_stage1_fp32")
    shutil.copytree(CASES / "deepspeed_stage2_bf16/checkpoint/global_step3", source / "other")
    for path, case in ((source, "deepspeed_stage1_fp32"), (source / "other", "deepspeed_stage2_bf16")):
        assert_same(dict(engines.load(imported(path, tmp_path / "out").path)["model"]), expected(case))
    (source / "latest").write_text("gone")
    with pytest.raises(engines.CheckpointError, match="gone"):
        imported(source, tmp_path / "out")
    (source / "latest").unlink()
    with pytest.raises(ConversionError, match="global_step3, other"):
        imported(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline"),
        ("layer_00-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert"),
        ("offloaded_tensors", "NVMe"),
        ("mp_rank_00_model_states.pt-0.2", "fast writer"),
    ],
)
def test_unsupported_layouts_are_named(name, feature, copy_of, tmp_path):
    source = copy_of("deepspeed_stage1_fp32")
    (source / "global_step3" / name).touch()
    with pytest.raises(ConversionError, match=f"{name}.*{feature}"):
        imported(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_of_another_model_is_noticed(copy_of, tmp_path):
    name = "global_step3/zero_pp_rank_0_mp_rank_00_optim_states.pt"
    source = copy_of("deepspeed_stage1_fp32")
    shutil.copy(CASES / "toy_stage2_aligned/checkpoint" / name, source / name)
    with pytest.raises(engines.CheckpointError, match="rank_0"):
        imported(source, tmp_path / "out")


@pytest.mark.parametrize("case", ["deepspeed_stage1_fp32", "deepspeed_stage3_bf16"])
def test_a_tag_from_our_own_host_imports_as_deepspeed_s_does(case, copy_of, tmp_path):
    def as_the_host_stores_it(leaf):
        if isinstance(leaf, Record):
            return leaf.fields or leaf.args[0]
        return leaf.compute() if isinstance(leaf, Lazy) else leaf

    source = copy_of(case)
    wanted = engines.load(imported(source, tmp_path / "plain").path)
    for file in source.glob("*/*_states.pt"):
        state = replaced(read_archive(file, deepspeed._CLASSES), Lazy | Record, as_the_host_stores_it)
        file.unlink()
        engines.save(state, file)
    found = engines.load(imported(source, tmp_path / "ours").path)
    assert found["optimizer"].pop("param_groups") == wanted["optimizer"].pop("param_groups")
    assert_same([found["model"], found["optimizer"]], [wanted["model"], wanted["optimizer"]])
    assert found.keys() == wanted.keys()
