import argparse
import collections
import errno
import io
import json
import os
import signal
import time
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import engines
from engines.convert import EXPORT_FORMATS, ConversionError, export_checkpoint
from engines.convert.containers import lazy
from engines.testing.ranks import run_ranks
from tests.engines.convert.peers import CASES, adamw, assert_same, expected, gpt2, imported, logits, moments


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    cases = ("colossalai_sharded_safetensors", "deepspeed_stage1_fp32", "hf_sharded", "peft_lora")
    return {case.partition("_")[0]: Path(imported(case, folder / case).path) for case in cases}


def listing(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_an_export(mmap, checkpoints, tmp_path):
    result = export_checkpoint(checkpoints["deepspeed"], tmp_path / "out.pt", to="torch")
    assert (result.files, result.step, result.nbytes) == (
        ("out.pt",),
        3,
        (tmp_path / "out.pt").stat().st_size,
    )
    assert zipfile.ZipFile(result.path).testzip() is None
    saved, model = torch.load(result.path, weights_only=True, mmap=mmap), gpt2()
    optimizer = adamw(model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(logits(model), logits(gpt2("deepspeed_stage1_fp32")))
    assert_same(moments(model, optimizer, "exp_avg"), expected("deepspeed_stage1_fp32", "exp_avg"))
    assert saved["model"]["lm_head.weight"] is saved["model"]["transformer.wte.weight"]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in saved["model"].values())


def test_any_state_opens_with_weights_only(tmp_path):
    tensors = {
        "f8": torch.ones(2).to(torch.float8_e4m3fn),
        "none": torch.empty(0, 2),
        "one": torch.tensor(True),
    }
    plain = {"set": {1}, "bytes": b"\xff", "counts": collections.Counter([2]), 3: (1.5, None), "big": 2**70}
    state = {
        "model": tensors,
        "plain": plain,
        "rng": engines.RngState(),
        "mine": engines.PerRank({"at": torch.ones(2)}),
        "numpy": [np.float32(2), np.arange(3)],
        "recent": collections.deque([torch.ones(1)]),
        "path": Path("a/b"),
        "args": argparse.Namespace(a=1),
    }
    with engines.Checkpointer(tmp_path / "in") as checkpointer:
        checkpointer.save(1, state)
    with pytest.warns(engines.CheckpointWarning, match=r"leaves out.*args \(Namespace\)"):
        export_checkpoint(tmp_path / "in", tmp_path / "out.pt", to="torch")
    saved = torch.load(tmp_path / "out.pt", weights_only=True)
    assert_same(saved["model"], tensors)
    assert (saved["plain"], saved["path"], saved["numpy"][0]) == (plain, "a/b", 2)
    assert_same(
        [saved["mine"][0]["at"], saved["numpy"][1], *saved["recent"]],
        [torch.ones(2), torch.arange(3), torch.ones(1)],
    )
    assert "rng" in saved and "args" not in saved


def test_dtype_casts_the_model_s_floats_alone(tmp_path):
    model = {
        "w": torch.tensor([1e6, 1.0]),
        "n": torch.tensor(3),
        "q": torch.ones(2).byte(),
        "q.absmax": torch.ones(1),
    }
    engines.save({"net": model, "best": torch.ones(1)}, tmp_path / "in")
    with pytest.warns(engines.CheckpointWarning, match="w has values beyond"):
        export_checkpoint(tmp_path / "in", tmp_path / "out.pt", to="torch", dtype=torch.float16)
    assert_same(
        torch.load(tmp_path / "out.pt"), {"net": model | {"w": model["w"].half()}, "best": torch.ones(1)}
    )


@pytest.mark.filterwarnings("ignore:.*no config.json")
def test_which_model(tmp_path):
    a, b = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    engines.save({"student": a, "teacher": b}, tmp_path / "two")
    with pytest.raises(ConversionError, match=r"student.*--model"):
        export_checkpoint(tmp_path / "two", tmp_path / "out", to="hf")
    export_checkpoint(tmp_path / "two", tmp_path / "out", to="hf", model="teacher")
    assert_same(load_file(tmp_path / "out/model.safetensors"), b)
    engines.save(a, tmp_path / "bare")
    export_checkpoint(tmp_path / "bare", tmp_path / "out", to="hf")
    assert_same(load_file(tmp_path / "out/model.safetensors"), a)


def test_weights_that_trainable_only_left_out_are_not_passed_over(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    with engines.Checkpointer(tmp_path / "in", trainable_only=True) as checkpointer:
        checkpointer.save(1, {"model": model})
    with pytest.raises(ConversionError, match=r"trainable_only.*0\.weight"):
        export_checkpoint(tmp_path / "in", tmp_path / "out", to="hf")
    with pytest.warns(engines.CheckpointWarning, match=r"trainable_only.*0\.weight"):
        export_checkpoint(tmp_path / "in", tmp_path / "out.pt", to="torch")
    assert list(torch.load(tmp_path / "out.pt")["model"]) == ["1.weight", "1.bias"]


def test_stale_shards_go_and_nothing_else(checkpoints, tmp_path):
    out = tmp_path / "out"
    export_checkpoint(checkpoints["hf"], out, to="hf", prefix="ema", max_shard_size=15_000)
    for name in ("tokenizer.json", "model-notes.safetensors", "pytorch_model.bin", "sub/model.safetensors"):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    kept = listing(out)
    for size in (4000, 12_000, None, 8000):
        result = export_checkpoint(checkpoints["hf"], out, to="hf", max_shard_size=size)
        now = listing(out)
        assert now.keys() == kept.keys() | set(result.files)
        assert kept.items() <= now.items()


@pytest.mark.filterwarnings("ignore::engines.CheckpointWarning")
@pytest.mark.parametrize("to", EXPORT_FORMATS)
def test_a_failed_export_changes_nothing(to, checkpoints, tmp_path):
    source, calls = checkpoints["peft" if to == "peft" else "colossalai"], []

    def full_disk(done, total):
        if done > total / 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    for _ in range(2):
        before = listing(tmp_path)
        with pytest.raises(engines.CheckpointError, match="No space"):
            export_checkpoint(source, tmp_path / "out", to=to, dtype="bf16", progress=full_disk)
        assert listing(tmp_path) == before
        calls.clear()
        export_checkpoint(source, tmp_path / "out", to=to, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and calls[0][0] == 0 and calls[-1][0] == calls[-1][1] > 0


def test_no_mix_of_two_exports_is_ever_loadable(checkpoints, monkeypatch, tmp_path):
    out, seen, replace = tmp_path / "out", [], Path.replace
    export_checkpoint(checkpoints["hf"], out, to="hf", max_shard_size=8000)

    def watched(path, target):
        replace(path, target)
        if (index := out / "model.safetensors.index.json").exists():
            shards = json.loads(index.read_text())["weight_map"].values()
            seen.append({tensor.dtype for name in shards for tensor in load_file(out / name).values()})

    monkeypatch.setattr(Path, "replace", watched)
    export_checkpoint(checkpoints["hf"], out, to="hf", max_shard_size=4000, dtype="bf16")
    assert seen == [{torch.bfloat16}]


def killed_export(checkpoint, out):
    def die_halfway(done, total):
        if done > total / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    export_checkpoint(checkpoint, out, to="hf", max_shard_size=4000, progress=die_halfway)


def test_what_a_killed_export_left_is_cleared(checkpoints, tmp_path):
    run_ranks(killed_export, 1, checkpoints["hf"], tmp_path / "out", killed=True)
    assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
    export_checkpoint(checkpoints["hf"], tmp_path / "out", to="hf")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_damage_in_the_checkpoint_stops_an_export(tmp_path):
    folder = Path(imported("hf_sharded", tmp_path / "in").path)
    file = next(folder.glob("*.safetensors"))
    data = bytearray(file.read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)
    with pytest.raises(engines.CorruptCheckpoint, match=file.name):
        export_checkpoint(folder, tmp_path / "out", to="hf")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "onnx"}, "The formats are"),
        ({"to": "hf", "dtype": "int8"}, "dtype"),
        ({"to": "hf", "max_shard_size": "lots"}, "max_shard_size"),
        ({"to": "hf", "max_shard_size": 0}, "max_shard_size"),
        ({"to": "hf", "prefix": "../x"}, "prefix"),
        ({"to": "hf", "safetensors": False}, "not to hf"),
        ({"to": "hf", "config": "absent.json"}, "does not exist"),
        ({"to": "hf", "model": "other"}, "no model under"),
        ({"to": "hf", "keys": "old"}, "original"),
        ({"to": "hf", "base": "model"}, "goes with merge_lora"),
        ({"to": "hf", "tokenizer": "/absent"}, "no folder"),
        ({"to": "torch", "keys": "original"}, "not to torch"),
        ({"to": "peft", "merge_lora": True}, "not to peft"),
        ({"to": "dcp", "prefix": "x"}, "not to dcp"),
    ],
)
def test_bad_options(options, message, checkpoints, tmp_path):
    with pytest.raises(engines.ConfigError, match=message):
        export_checkpoint(checkpoints["hf"], tmp_path / "out", **options)
    assert not listing(tmp_path)


def test_bad_places(checkpoints, tmp_path):
    (tmp_path / "file").write_text("mine")
    for out, to in ((tmp_path / "file", "hf"), (tmp_path, "torch"), (Path("memory://out"), "hf")):
        with pytest.raises(engines.ConfigError):
            export_checkpoint(checkpoints["hf"], out, to=to)
    with pytest.raises(engines.CheckpointNotFound):
        export_checkpoint(tmp_path / "absent", tmp_path / "out", to="hf")
    assert listing(tmp_path) == {"file": b"mine"}


def test_through_a_url(tmp_path):
    url = f"memory://{tmp_path.name}"
    imported("hf_sharded", url)
    export_checkpoint(url, tmp_path / "out.pt", to="torch")
    assert_same(torch.load(tmp_path / "out.pt")["model"], expected("hf_sharded"))


@pytest.mark.filterwarnings("ignore:.*no config.json")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_large_tensors_pass_in_parts(dtype, monkeypatch, tmp_path):
    monkeypatch.setattr(lazy, "_PART_BYTES", 1000)
    model, calls = {"w": torch.randn(37, 41), "n": torch.arange(1000)}, []
    engines.save({"model": model}, tmp_path / "in")
    export_checkpoint(
        tmp_path / "in", tmp_path / "hf", to="hf", dtype=dtype, progress=lambda n, _: calls.append(n)
    )
    export_checkpoint(tmp_path / "in", tmp_path / "out.pt", to="torch", dtype=dtype)
    model["w"] = model["w"].to(dtype)
    assert_same(
        [load_file(tmp_path / "hf/model.safetensors"), torch.load(tmp_path / "out.pt")["model"]], [model] * 2
    )
    assert max(np.diff(calls)) == 1000


def test_a_directory_gives_its_newest_save_or_an_error(tmp_path):
    with engines.Checkpointer(tmp_path / "in") as checkpointer:
        for step in (9, 5):
            newest = Path(checkpointer.save(step, {"model": {"w": torch.tensor(step)}}).path)
    assert export_checkpoint(tmp_path / "in", tmp_path / "out.pt", to="torch").step == 5
    (newest / "manifest.json").write_text("{}")
    with pytest.raises(engines.CorruptCheckpoint, match=newest.name):
        export_checkpoint(tmp_path / "in", tmp_path / "out.pt", to="torch")
    assert torch.load(tmp_path / "out.pt")["model"]["w"] == 5


@pytest.mark.filterwarnings("ignore:.*no config.json")
@pytest.mark.parametrize("case", ["deepspeed_stage1_fp32", "deepspeed_stage3_bf16", "dcp_fsdp2"])
def test_a_cast_reads_a_foreign_tensor_once(case, monkeypatch, tmp_path):
    read_into, counts = lazy.Extent.read_into, []

    def counted(extent, at, out):
        counts.append(out.nbytes)
        read_into(extent, at, out)

    monkeypatch.setattr(lazy.Extent, "read_into", counted)
    monkeypatch.setattr(lazy, "_PART_BYTES", 202)
    export_checkpoint(CASES / case / "checkpoint", tmp_path, to="hf", dtype="bf16")
    wanted = expected(case)
    assert_same(load_file(tmp_path / "model.safetensors"), {k: v.bfloat16() for k, v in wanted.items()})
    assert sum(counts) < 1.1 * sum(tensor.nbytes for tensor in wanted.values())


@pytest.mark.filterwarnings("ignore")
def test_a_dcp_folder_s_model_can_be_chosen(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {"model": {"w": torch.zeros(2)}, "ema": {"w": torch.ones(2)}}
    dcp.save(state, checkpoint_id=tmp_path / "in")
    export_checkpoint(tmp_path / "in", tmp_path / "hf", to="hf", model="ema")
    assert_same(load_file(tmp_path / "hf/model.safetensors"), state["ema"])
    export_checkpoint(tmp_path / "in", tmp_path / "out.pt", to="torch", model="ema", dtype="bf16")
    assert_same(torch.load(tmp_path / "out.pt"), state | {"ema": {"w": torch.ones(2).bfloat16()}})
    dcp.save(state | {"args": argparse.FileType()}, checkpoint_id=tmp_path / "pickled")
    with pytest.raises(ConversionError, match=r"FileType.*import first"):
        export_checkpoint(tmp_path / "pickled", tmp_path / "hf", to="hf")


def test_an_optimizer_under_another_key_is_not_lost(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = adamw(model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    engines.save({"net": model, "optim": optimizer}, tmp_path / "one")
    export_checkpoint(tmp_path / "one", tmp_path / "a", to="colossalai", sharded=False)
    assert_same(torch.load(tmp_path / "a/optimizer.bin")["state"], optimizer.state_dict()["state"])
    engines.save({"net": model, "g": optimizer, "d": adamw(model)}, tmp_path / "two")
    with pytest.warns(engines.CheckpointWarning, match="has no optimizer"):
        export_checkpoint(tmp_path / "two", tmp_path / "b", to="colossalai")


def test_a_refused_export_leaves_everything_as_it_was(tmp_path):
    engines.save({"model": {"w": torch.ones(2)}}, tmp_path / "in")
    before = listing(tmp_path)
    for file in (tmp_path / "in").iterdir():
        with pytest.raises(engines.ConfigError, match="own file"):
            export_checkpoint(tmp_path / "in", file, to="torch")
    with pytest.raises(ConversionError, match="Import it"):
        export_checkpoint(file, tmp_path / "out", to="hf")
    with pytest.raises(ConversionError, match="no PEFT config"):
        export_checkpoint(tmp_path / "in", tmp_path / "new/deep/out", to="peft")
    assert listing(tmp_path) == before


@pytest.mark.parametrize("prefix", [None, "ema"])
def test_an_unsharded_export_leaves_no_stale_optimizer(prefix, checkpoints, tmp_path):
    for case in ("colossalai", "hf"):
        result = export_checkpoint(checkpoints[case], tmp_path, to="colossalai", sharded=False, prefix=prefix)
    assert os.listdir(tmp_path) == list(result.files)


@pytest.mark.filterwarnings("ignore:.*no config.json")
def test_a_trainer_s_output_stands_for_its_newest_checkpoint(tmp_path):
    run = tmp_path / "run"
    for step in (20, 100):
        engines.save({"model": {"w": torch.tensor([step])}}, run / f"checkpoint-{step}")
    (run / "checkpoint-200").mkdir()
    assert export_checkpoint(run, tmp_path / "out.pt", to="torch").step == 100
    assert_same(torch.load(tmp_path / "out.pt"), {"model": {"w": torch.tensor([100])}, "step": 100})
    (run / "config.json").write_text("{}")
    with pytest.warns(engines.CheckpointWarning, match="saved beside the checkpoints"):
        export_checkpoint(run, tmp_path / "out.pt", to="torch")
    (run / "config.json").unlink()
    # The run has gone on under the plain Trainer.
    save_file({"w": torch.tensor([200])}, run / "checkpoint-200/model.safetensors")
    (run / "checkpoint-200/trainer_state.json").write_text('{"global_step": 200}')
    os.utime(run / "checkpoint-200/trainer_state.json", (time.time() + 1,) * 2)
    assert export_checkpoint(run, tmp_path / "out", to="hf").step == 200
    assert load_file(tmp_path / "out/model.safetensors")["w"] == 200


@pytest.mark.filterwarnings("ignore:The checkpoint has no Hugging Face config")
def test_a_new_chat_template_is_not_shadowed_by_an_older_kind_of_file(tmp_path):
    (processor := tmp_path / "processor").mkdir()
    for name in ("tokenizer_config.json", "chat_template.json"):
        (processor / name).write_text("{}")
    with engines.Checkpointer(tmp_path / "run", tokenizer=processor) as checkpointer:
        checkpointer.save(1, {"model": {"w": torch.ones(2)}})
    for given in ("{{ new }}", [processor, "{{ new }}"]):
        files = export_checkpoint(tmp_path / "run", tmp_path / "out", to="hf", tokenizer=given).files
        assert files == ("chat_template.jinja", "model.safetensors", "tokenizer_config.json")
    with pytest.warns(engines.CheckpointWarning, match="also has chat_template.jinja"):
        export_checkpoint(tmp_path / "run", tmp_path / "out", to="hf")


def test_folders_that_a_host_has_named_are_not_chosen_among(tmp_path):
    engines.save({"w": torch.ones(2)}, tmp_path / "run/epoch=5.ckpt")
    with pytest.raises(ConversionError, match=r"such as .*epoch=5"):
        export_checkpoint(tmp_path / "run", tmp_path / "out", to="hf")


def test_the_torch_export_has_the_step(tmp_path):
    weights = {"w": torch.ones(2)}
    for state, step in (
        ({"model": weights}, 7),
        ({"model": weights, "step": "mine"}, "mine"),
        (weights, None),
    ):
        with engines.Checkpointer(tmp_path / "in") as checkpointer:
            checkpointer.save(7, state)
        export_checkpoint(tmp_path / "in", tmp_path / "out.pt", to="torch")
        assert torch.load(tmp_path / "out.pt").get("step") == step


def test_to_a_url(checkpoints, s3, tmp_path):
    options, files = {"storage_options": s3.options}, fsspec.filesystem("s3", **s3.options)
    files.pipe(f"{s3.url}/out/notes.txt", b"mine")
    for size in (4000, None, 12_000):
        result = export_checkpoint(
            checkpoints["hf"], f"{s3.url}/out", to="hf", max_shard_size=size, **options
        )
        local = export_checkpoint(checkpoints["hf"], tmp_path / "out", to="hf", max_shard_size=size)
        files.invalidate_cache()
        found = {name.rpartition("/")[2]: files.cat(name) for name in files.find(f"{s3.url}/out")}
        assert found == listing(tmp_path / "out") | {"notes.txt": b"mine"}
        assert (result.path, result.files) == (f"{s3.url}/out", local.files)
    export_checkpoint(checkpoints["hf"], f"{s3.url}/one.pt", to="torch", **options)
    assert_same(torch.load(io.BytesIO(files.cat(f"{s3.url}/one.pt")))["model"], expected("hf_sharded"))
