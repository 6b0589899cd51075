import json
import pickle
import shutil

import pytest
import torch
from safetensors import safe_open

import engines
from engines.convert import ConversionError, export_checkpoint, import_checkpoint
from tests.engines.convert.peers import CASES, adamw, assert_same, expected, gpt2, imported


def contents(file):
    """What ColossalAI would read from a file, with tensors as (dtype, values)."""

    def plain(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.tolist()
        return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value

    if file.suffix == ".json":
        return json.loads(file.read_text())
    if file.suffix == ".bin":
        return plain(torch.load(file, weights_only=True))
    with safe_open(file, "pt") as opened:
        values, metadata = {key: opened.get_tensor(key) for key in opened.offset_keys()}, opened.metadata()
    for key in json.loads(metadata.get("non_tensor_keys", "[]")):
        values[key] = pickle.loads(values[key].numpy().tobytes())
    return metadata, plain(values)


def folder_contents(folder):
    return {str(file.relative_to(folder)): contents(file) for file in folder.rglob("*.*")}


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("colossalai_unsharded_bin", {"sharded": False}),
        ("colossalai_unsharded_safetensors", {"sharded": False, "safetensors": True}),
    ],
)
def test_unsharded_exports_match_colossalai_s_own(case, options, tmp_path):
    export_checkpoint(imported(case, tmp_path / "in").path, tmp_path / "out", to="colossalai", **options)
    assert folder_contents(tmp_path / "out") == folder_contents(CASES / case / "checkpoint")


@pytest.mark.parametrize("case", ["colossalai_sharded_bin", "colossalai_sharded_safetensors"])
@pytest.mark.parametrize(("part", "size"), [("model", 6200), ("optimizer", 21000)])
def test_sharded_exports_match_colossalai_s_own(case, part, size, tmp_path):
    options = {"max_shard_size": size, "safetensors": "safetensors" in case}
    export_checkpoint(imported(case, tmp_path / "in").path, tmp_path / "out", to="colossalai", **options)
    assert folder_contents(tmp_path / "out" / part) == folder_contents(CASES / case / "checkpoint" / part)


def test_names_become_numbers_in_group_order(tmp_path):
    case = "deepspeed_stage3_bf16"
    export_checkpoint(imported(case, tmp_path / "in").path, tmp_path / "out", to="colossalai", sharded=False)
    model = gpt2()
    optimizer = adamw(model)
    optimizer.load_state_dict(torch.load(tmp_path / "out/optimizer.bin"))
    assert_same(
        {n: optimizer.state[p]["exp_avg"] for n, p in model.named_parameters()}, expected(case, "exp_avg")
    )


def test_prefixes_share_a_folder(tmp_path):
    out, cases = tmp_path / "out", {"a": "dcp_fsdp2", "b": "deepspeed_stage1_fp32"}
    for prefix, case in cases.items():
        export_checkpoint(imported(case, tmp_path / case).path, out, to="colossalai", prefix=prefix)
    assert sorted(str(file.relative_to(out)) for file in out.glob("*/*.a[.-]*")) == [
        "model/pytorch_model.a-00001.bin",
        "model/pytorch_model.bin.index.a.json",
        "optimizer/pytorch_optim.a-00001.bin",
        "optimizer/pytorch_optim.bin.index.a.json",
        "optimizer/pytorch_optim_group.a.bin",
    ]
    with pytest.raises(ConversionError, match=r"index\.a\.json.*index\.b\.json.*--prefix"):
        imported(out, tmp_path / "back")
    with pytest.raises(engines.ConfigError, match="prefix 'c'"):
        imported(out, tmp_path / "back", prefix="c")
    for prefix, case in cases.items():
        saved = engines.load(imported(out, tmp_path / "back", prefix=prefix).path)
        assert_same(dict(saved["model"]), expected(case))
        assert_same(
            saved["optimizer"]["state"][0]["exp_avg"], expected(case, "exp_avg")["transformer.wte.weight"]
        )


def test_flags_name_files_that_could_be_anything(tmp_path):
    case = CASES / "colossalai_unsharded_bin/checkpoint"
    shutil.copy(case / "model.bin", tmp_path / "a.pt")
    shutil.copy(case / "optimizer.bin", tmp_path / "b.pt")
    with pytest.raises(ConversionError, match=r"a\.pt, b\.pt.*--model"):
        imported(tmp_path, tmp_path / "out")
    for source, names in ((tmp_path, {"model": "a.pt"}), (tmp_path / "a.pt", {})):
        saved = engines.load(imported(source, tmp_path / "out", optimizer="b.pt", **names).path)
        assert_same(dict(saved["model"]), expected("colossalai_unsharded_bin"))
        assert len(saved["optimizer"]["state"]) == 28


@pytest.mark.parametrize(
    "index", ["model/pytorch_model.bin.index.json", "optimizer/pytorch_optim.bin.index.json"]
)
def test_shards_without_their_index_are_an_error(index, copy_of, tmp_path):
    source = copy_of("colossalai_sharded_bin")
    (source / index).unlink()
    with pytest.raises(engines.CorruptCheckpoint, match=r"index\.json"):
        imported(source, tmp_path / "out")


def test_an_optimizer_in_another_order_is_refused(tmp_path):
    imported("colossalai_sharded_bin", tmp_path)
    model = gpt2()
    groups = [{"params": group["params"][::-1]} for group in adamw(model).param_groups]
    with (
        engines.Checkpointer(tmp_path) as checkpointer,
        pytest.raises(engines.StateMismatch, match="exp_avg"),
    ):
        checkpointer.resume({"model": model, "optimizer": torch.optim.AdamW(groups)})


@pytest.mark.parametrize("sharded", [True, False])
def test_integer_steps_are_pickled_into_safetensors_and_back(sharded, tmp_path):
    optimizer = {
        "state": {0: {"step": 5, "exp_avg": torch.ones(2)}},
        "param_groups": [{"lr": 1.0, "params": [0]}],
    }
    engines.save({"model": {"w": torch.ones(2)}, "optimizer": optimizer}, tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "out", to="colossalai", safetensors=True, sharded=sharded)
    result = imported(tmp_path / "out", tmp_path / "back")
    assert result.step == 5
    assert_same(engines.load(result.path)["optimizer"], optimizer)


def test_the_files_that_are_left_out_are_named(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    engines.save({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    export_checkpoint(tmp_path / "saved", tmp_path / "in", to="colossalai")
    (tmp_path / "in/running_states.json").write_text("{}")
    with pytest.warns(engines.CheckpointWarning, match=r"left out: running_states\.json\."):
        import_checkpoint(tmp_path / "in", tmp_path / "out")
