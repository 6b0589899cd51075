import argparse
import collections
import datetime
import io
import pathlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import engines
from engines.convert import ConversionError, export_checkpoint
from engines.testing.ranks import run_ranks
from tests.engines.convert.peers import CASES, adamw, assert_same, expected, gpt2, imported, logits, moments

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
CASE = "deepspeed_stage2_bf16"


@pytest.mark.parametrize("max_shard_size", [None, 20_000])
def test_dcp_reads_an_export(max_shard_size, tmp_path):
    result = export_checkpoint(
        imported(CASE, tmp_path / "in").path, tmp_path / "out", to="dcp", max_shard_size=max_shard_size
    )
    assert len(result.files) == (2 if max_shard_size is None else 5)
    model = gpt2()
    optimizer = adamw(model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path / "out")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same(logits(model), logits(gpt2(CASE)))
    assert_same(moments(model, optimizer, "exp_avg_sq"), expected(CASE, "exp_avg_sq"))
    assert optimizer.param_groups[1]["lr"] == 0.01


@pytest.mark.parametrize("layout", ["app", "flattened optimizer", "numbered optimizer", "model alone"])
def test_usual_layouts(layout, tmp_path):
    imported(CASE, tmp_path / "start")
    model = gpt2()
    optimizer = adamw(model)
    with engines.Checkpointer(tmp_path / "start") as checkpointer:
        checkpointer.resume({"model": model, "optimizer": optimizer})
    options = StateDictOptions(flatten_optimizer_state_dict=layout == "flattened optimizer")
    weights, named = get_state_dict(model, optimizer, options=options)
    state = {
        "app": {"app": {"model": weights, "optim": named}},
        "flattened optimizer": {"model": weights, "optimizer": named},
        "numbered optimizer": {"model": weights, "optimizer": optimizer.state_dict()},
        "model alone": weights,
    }[layout]
    dcp.save(state, checkpoint_id=tmp_path / "source")
    imported(tmp_path / "source", tmp_path / "in")
    model = gpt2()
    state = {"model": model} if layout == "model alone" else {"model": model, "optimizer": adamw(model)}
    with engines.Checkpointer(tmp_path / "in") as checkpointer:
        checkpointer.resume(state)
    assert_same(dict(model.state_dict()), expected(CASE))
    if "optimizer" in state:
        assert_same(moments(model, state["optimizer"], "exp_avg"), expected(CASE, "exp_avg"))


def whole():
    return {
        "rows": torch.arange(10.0).view(2, 5),
        "columns": torch.arange(21.0).view(3, 7),
        "same": torch.tensor(3.0),
    }


def save_in_pieces(folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, state = init_device_mesh("cpu", (3,)), whole()
    for dim, key in enumerate(("rows", "columns")):
        state[key] = distribute_tensor(state[key], mesh, [Shard(dim)])
    for collectives in (True, False):
        dcp.save(
            {"model": state, "step": 8}, checkpoint_id=folder / str(collectives), use_collectives=collectives
        )


def test_pieces_of_three_ranks_with_one_listing_or_one_each(tmp_path):
    run_ranks(save_in_pieces, 3, tmp_path)
    for source in ("True", "False"):
        result = imported(tmp_path / source, tmp_path / "in")
        assert result.step == 8
        assert ("own model.same, step" in " ".join(result.remarks)) == (source == "False")
        assert_same(engines.load(result.path)["model"], whole())
    for file in (tmp_path / "False").glob("__2*"):
        file.unlink()
    with pytest.raises(engines.CorruptCheckpoint, match="columns"):
        imported(tmp_path / "False", tmp_path / "in")


def save_through_each_writer(folder):
    from torch.distributed.checkpoint._extension import ZStandard
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, state = init_device_mesh("cpu", (3,)), whole()
    for dim, key in enumerate(("rows", "columns")):
        state[key] = distribute_tensor(state[key], mesh, [Shard(dim)])
    safetensors, zstd = (
        {"serialization_format": SerializationFormat.SAFETENSORS},
        {"_extensions": [ZStandard()]},
    )
    for name, options in {"safetensors": safetensors, "zstd": zstd, "both": safetensors | zstd}.items():
        dcp.save({"model": state, "step": 8}, storage_writer=dcp.FileSystemWriter(folder / name, **options))
    for name, extra, joined in (("shards", {}, False), ("joined", {}, True), ("mixed", {"step": 8}, False)):
        writer = dcp.HuggingFaceStorageWriter(
            str(folder / name), save_distributed=True, enable_consolidation=joined
        )
        dcp.save(state | extra, storage_writer=writer)


def test_dcps_other_writers(tmp_path):
    run_ranks(save_through_each_writer, 3, tmp_path)
    (tmp_path / "zstd/notes.txt").touch()
    results = {
        name: imported(tmp_path / name, tmp_path / f"{name}-in")
        for name in ("safetensors", "zstd", "shards", "joined")
    }
    for name, result in results.items():
        model = engines.load(result.path)["model"]
        # torch 2.13 joins a tensor of no dimensions wrongly.
        assert_same(model | ({"same": whole()["same"]} if name == "joined" else {}), whole())
    assert results["safetensors"].step == results["zstd"].step == 8
    assert "notes.txt" in " ".join(results["zstd"].remarks)
    for name in ("both", "mixed"):  # DCP cannot read these itself.
        with pytest.raises(ConversionError, match="safetensors"):
            imported(tmp_path / name, tmp_path / "in")
    next((tmp_path / "shards").glob("shard-00002-*")).unlink()
    with pytest.raises(engines.CorruptCheckpoint, match="columns"):
        imported(tmp_path / "shards", tmp_path / "in")


def test_everyday_values_are_imported(tmp_path):
    values = {
        "window": collections.deque([1.5], maxlen=3),
        "when": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        "data": pathlib.Path("data"),
        "args": argparse.Namespace(lr=1),
    }
    dcp.save({"model": whole(), "log": io.BytesIO(b"abc"), **values}, checkpoint_id=tmp_path / "source")
    state = engines.load(imported(tmp_path / "source", tmp_path / "in").path)
    assert {key: state[key] for key in values} == values
    assert (state["log"].getvalue(), state["window"].maxlen) == (b"abc", 3)


def test_a_folder_exports_with_no_import(tmp_path):
    result = export_checkpoint(CASES / "dcp_fsdp2/checkpoint", tmp_path / "out.pt", to="torch", dtype="bf16")
    saved = torch.load(result.path)
    assert_same(saved["model"], {key: value.bfloat16() for key, value in expected("dcp_fsdp2").items()})
    state = saved["optimizer"]["state"]
    assert_same({name: state[name]["exp_avg"] for name in state}, expected("dcp_fsdp2", "exp_avg"))
