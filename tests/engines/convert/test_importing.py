import argparse
import os
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import engines
from engines.convert import ConversionError, import_checkpoint
from tests.engines.convert.peers import (
    CASES,
    GPT2_CASES,
    adamw,
    as_float,
    assert_same,
    expected,
    gpt2,
    imported,
    moments,
)

TRAINED = [case for case in GPT2_CASES if case not in ("hf_sharded", "peft_lora")]


@pytest.mark.parametrize("case", GPT2_CASES)
def test_weights_are_bit_equal(case, tmp_path):
    result = imported(case, tmp_path)
    assert case.startswith(result.format)
    assert result.step == (3 if case in TRAINED else 0)
    assert_same(dict(engines.load(result.path)["model"]), expected(case))


@pytest.mark.parametrize("case", TRAINED)
def test_a_plain_model_and_optimizer_resume(case, tmp_path):
    imported(case, tmp_path)
    model = gpt2()
    optimizer = adamw(model)
    with engines.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.resume({"model": model, "optimizer": optimizer}) == 3
    assert_same(dict(model.state_dict()), as_float(expected(case)))
    for kind in ("exp_avg", "exp_avg_sq"):
        assert_same(moments(model, optimizer, kind), expected(case, kind))
    assert {float(step) for step in moments(model, optimizer, "step").values()} == {3}
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [(0.01, 0.1), (0.01, 0.0)]


def test_what_is_lacking_is_said_once_and_left_alone_at_resume(tmp_path):
    with pytest.warns(engines.CheckpointWarning, match="lacks: an optimizer.*generator") as caught:
        import_checkpoint(CASES / "hf_sharded/checkpoint", tmp_path, step=40)
    assert sum(warning.category is engines.CheckpointWarning for warning in caught) == 1
    model = gpt2()
    optimizer = adamw(model)
    with (
        engines.Checkpointer(tmp_path) as checkpointer,
        pytest.warns(engines.CheckpointWarning, match="optimizer"),
    ):
        assert checkpointer.resume({"model": model, "optimizer": optimizer}) == 40
    assert not optimizer.state
    assert_same(dict(model.state_dict()), expected("hf_sharded"))


def test_progress_rises_to_the_total(tmp_path):
    calls = []
    result = imported("deepspeed_stage3_bf16", tmp_path, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and len(calls) > 50
    assert (calls[0], calls[-1]) == ((0, result.nbytes), (result.nbytes, result.nbytes))
    assert result.nbytes == 5474 * 12 + 28 * 4


def test_weights_only(tmp_path):
    result = imported("deepspeed_stage2_bf16", tmp_path, weights_only=True)
    assert_same(engines.load(result.path), {"model": expected("deepspeed_stage2_bf16")})
    assert result.step == 3


@pytest.mark.parametrize("partial", [False, True])
def test_a_checkpoint_of_a_real_run_is_not_replaced(partial, tmp_path):
    with engines.Checkpointer(tmp_path) as checkpointer:
        path = checkpointer.save(3, {"best": 0.5}, partial=partial).path
    with pytest.raises(ConversionError, match="step 3"):
        imported("dcp_fsdp2", tmp_path)
    assert engines.load(path) == {"best": 0.5}
    for case in ("dcp_fsdp2", "deepspeed_stage1_fp32"):
        result = imported(case, tmp_path, step=4)
    assert_same(dict(engines.load(result.path)["model"]), expected("deepspeed_stage1_fp32"))


DAMAGE = [
    ("deepspeed_stage1_fp32", "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ("deepspeed_stage2_bf16", "global_step3/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    ("deepspeed_stage2_bf16", "global_step3/mp_rank_00_model_states.pt"),
    ("deepspeed_stage3_bf16", "global_step3/zero_pp_rank_1_mp_rank_00_model_states.pt"),
    ("colossalai_sharded_bin", "optimizer/pytorch_optim-00002.bin"),
    ("colossalai_sharded_bin", "optimizer/pytorch_optim_group.bin"),
    ("colossalai_sharded_safetensors", "model/model-00005.safetensors"),
    ("dcp_fsdp2", "__1_0.distcp"),
    ("dcp_fsdp2", ".metadata"),
    ("hf_sharded", "model-00003-of-00004.safetensors"),
    ("hf_sharded", "model.safetensors.index.json"),
    ("peft_lora", "adapter_model.safetensors"),
    ("peft_lora", "adapter_config.json"),
]


@pytest.mark.parametrize(("case", "name"), DAMAGE)
@pytest.mark.parametrize("cut", [False, True])
def test_a_missing_or_short_file_is_named_and_nothing_is_left(case, name, cut, copy_of, tmp_path):
    file = copy_of(case) / name
    os.truncate(file, file.stat().st_size // 2) if cut else file.unlink()
    with pytest.raises(engines.CorruptCheckpoint, match=file.name):
        imported(tmp_path / case, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damage_that_shows_only_while_writing_leaves_nothing(copy_of, tmp_path):
    file = copy_of("dcp_fsdp2") / "__1_0.distcp"
    data = file.read_bytes()
    file.write_bytes(bytes(100) + data[100:])
    with pytest.raises(engines.CorruptCheckpoint, match=file.name):
        imported(file.parent, tmp_path / "deep/out")
    assert not (tmp_path / "deep").exists()


def test_sources_that_are_none(tmp_path):
    with pytest.raises(engines.CheckpointNotFound, match="does not exist"):
        imported(tmp_path / "absent", tmp_path / "out")
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(engines.CheckpointNotFound, match=r"It holds: notes\.txt"):
        imported(tmp_path, tmp_path / "out")
    with pytest.raises(engines.CorruptCheckpoint, match=r"notes\.txt"):
        imported(tmp_path / "notes.txt", tmp_path / "out")
    with pytest.raises(engines.ConfigError, match="local path"):
        import_checkpoint("memory://somewhere", tmp_path / "out")
    with pytest.raises(ConversionError, match="already"):
        imported(imported("dcp_fsdp2", tmp_path / "ours") and tmp_path / "ours", tmp_path / "out")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("where", ["zip", "legacy", "dcp", "deepspeed", "colossalai"])
def test_pickled_code_is_refused_by_name(where, copy_of, tmp_path):
    code, source = MakesFolder(tmp_path / "ran"), tmp_path / "file.pt"
    if where == "dcp":
        source = copy_of("dcp_fsdp2")
        (source / ".metadata").write_bytes(pickle.dumps(code))
    elif where == "deepspeed":
        source = copy_of("deepspeed_stage1_fp32")
        torch.save({"module": code}, source / "global_step3/mp_rank_00_model_states.pt")
    elif where == "colossalai":
        from safetensors.torch import save_file

        source = copy_of("colossalai_unsharded_safetensors")
        groups = torch.frombuffer(bytearray(pickle.dumps(code)), dtype=torch.uint8)
        save_file(
            {"param_groups": groups},
            source / "optimizer.safetensors",
            {"non_tensor_keys": '["param_groups"]'},
        )
    else:
        torch.save(
            {"model": {"w": torch.ones(1)}, "x": code}, source, _use_new_zipfile_serialization=where == "zip"
        )
    with pytest.raises(ConversionError, match=r"posix\.mkdir"):
        imported(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()


def test_an_ignored_class_is_left_out_and_not_run(tmp_path):
    saved = {
        "model": {"w": torch.ones(1)},
        "args": argparse.Namespace(a=1),
        "x": [1, MakesFolder(tmp_path / "ran")],
    }
    torch.save(saved, tmp_path / "file.pt")
    result = imported(
        tmp_path / "file.pt", tmp_path / "out", ignore_classes=["argparse.Namespace", "posix.mkdir"]
    )
    assert engines.load(result.path) == {"model": {"w": torch.ones(1)}, "x": [1, None]}
    assert "args, x/1" in result.remarks[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_views_dtypes_and_ties_in_a_torch_file(zipped, tmp_path):
    base = torch.randn(6, 5)
    weights = {
        "whole": base,
        "tied": base.detach(),
        "transposed": base.t(),
        "strided": base[1::2, 1:4],
        "expanded": torch.randn(1).expand(3, 4),
        "parameter": nn.Parameter(torch.randn(3).bfloat16()),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "mask": torch.tensor([True, False]),
        "wide": torch.tensor([1, 2], dtype=torch.uint16),
    }
    if not zipped:
        del weights["wide"]
    torch.save(weights, tmp_path / "file.pt", _use_new_zipfile_serialization=zipped)
    result = imported(tmp_path / "file.pt", tmp_path / "out")
    assert_same(dict(engines.load(result.path)["model"]), weights)
    with engines.open_checkpoint(result.path) as opened:
        model = opened.tree()["model"]
        assert model["whole"] is model["tied"] is not model["transposed"]


def train(model, optimizer, scheduler, steps):
    for step in steps:
        model(torch.full((2, 7), float(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def mlp(named=False):
    model = nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Linear(13, 5))
    optimizer = torch.optim.AdamW(model.named_parameters() if named else model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


@pytest.mark.parametrize(
    ("keys", "wrapper", "named"),
    [
        (("model", "optimizer", "scheduler"), "", False),
        (("model", "optimizer", "scheduler"), "", True),
        (("model_state_dict", "optimizer_state_dict", "lr_scheduler"), "module.", False),
        (("generator", "adam", "scheduler"), "_orig_mod.module.", False),
    ],
)
def test_a_training_script_s_file_goes_on_exactly(keys, wrapper, named, tmp_path):
    original = mlp(named)
    train(*original, (1, 2))
    saved = dict(zip(keys, (part.state_dict() for part in original), strict=True))
    saved[keys[0]] = {wrapper + key: value for key, value in saved[keys[0]].items()}
    extra = {"epoch": 9, "best": np.float64(0.25), "counts": np.arange(6).reshape(2, 3).T}
    torch.save(saved | extra, tmp_path / "file.pt")
    result = imported(tmp_path / "file.pt", tmp_path / "out")
    assert ("0.weight" if named else 0) in engines.load(result.path)["optimizer"]["state"]
    resumed = mlp(named)
    state = dict(zip(("model", "optimizer", "scheduler"), resumed, strict=True)) | dict.fromkeys(extra)
    with engines.Checkpointer(tmp_path / "out") as checkpointer:
        assert checkpointer.resume(state) == 2
    assert (state["epoch"], state["best"], state["counts"].tolist()) == (9, 0.25, extra["counts"].tolist())
    for run in (original, resumed):
        train(*run, (3, 4, 5))
    assert_same(resumed[0].state_dict(), original[0].state_dict())


def test_an_ambiguous_key_has_to_be_named(tmp_path):
    torch.save({"g": {"w": torch.ones(1)}, "d": {"w": torch.zeros(1)}, "step": 12}, tmp_path / "file.pt")
    with pytest.raises(ConversionError, match=r"\['g', 'd'\].*--model"):
        imported(tmp_path / "file.pt", tmp_path / "out")
    result = imported(tmp_path / "file.pt", tmp_path / "out", model="d")
    assert (result.step, engines.load(result.path)["model"]) == (12, {"w": torch.zeros(1)})


def test_odd_values_beside_the_model_do_not_stop_an_import(tmp_path):
    odd = {"names": np.array(["a"]), "best": np.str_("a"), "things": np.array([{}]), "step": torch.tensor(-1)}
    torch.save({"model": {"w": torch.ones(2)}, **odd}, tmp_path / "in.pt")
    result = imported(tmp_path / "in.pt", tmp_path / "out")
    assert result.step == 0 and "left out: names, best, things." in result.remarks[0]
    assert_same(engines.load(result.path), {"model": {"w": torch.ones(2)}, "step": odd["step"]})


def test_mistaken_sources_and_targets_are_named(tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "in.pt")
    with pytest.raises(ConversionError, match=r"Linear, not a state dict"):
        imported(tmp_path / "in.pt", tmp_path / "out", ignore_classes=["torch.nn.modules.linear.Linear"])
    with pytest.raises(engines.ConfigError, match="is a file"):
        imported("dcp_fsdp2", tmp_path / "in.pt")


def test_a_trainer_s_scheduler_beside_deepspeed_s_files(copy_of, tmp_path):
    source = copy_of("deepspeed_stage1_fp32")
    assert "a scheduler" in imported(source, tmp_path / "a").lacks
    torch.save({"last_epoch": 3}, source / "scheduler.pt")
    assert engines.load(imported(source, tmp_path / "b").path)["scheduler"] == {"last_epoch": 3}
