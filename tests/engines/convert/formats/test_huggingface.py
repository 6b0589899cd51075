import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import engines
from engines.convert import export_checkpoint
from engines.convert.formats import huggingface_models
from tests.engines.convert.peers import CASES, adamw, assert_same, expected, gpt2, imported, logits

SMALL = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "untied": ("LlamaForCausalLM", SMALL | HEADS),
    "tied": ("LlamaForCausalLM", SMALL | HEADS | {"tie_word_embeddings": True}),
    "several ties": ("BertForMaskedLM", SMALL | {"num_attention_heads": 2}),
    "fused experts": ("MixtralForCausalLM", SMALL | HEADS | {"num_local_experts": 3}),
}


def build(name):
    architecture, settings = MODELS[name]
    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**settings))


def saved(model, directory):
    with engines.Checkpointer(directory) as checkpointer:
        checkpointer.save(1, {"model": model})
    return directory


@pytest.mark.parametrize("name", MODELS)
def test_in_and_out_again(name, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path / "source", max_shard_size=1500)
    result = imported(tmp_path / "source", tmp_path / "in")
    assert_same(dict(engines.load(result.path)["model"]), dict(model.state_dict()))
    export_checkpoint(tmp_path / "in", tmp_path / "out", to="hf", keys="live")
    loaded, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same(loaded.state_dict(), model.state_dict())
    # A copy, since MKL rounds otherwise on weights that lie unaligned in a mapped file.
    assert_same(logits(copy.deepcopy(loaded)), logits(model))
    assert len(load_file(tmp_path / "out/model.safetensors")) == len([*model.parameters()])


def test_the_config_travels_and_shards_keep_to_their_size(tmp_path):
    model = gpt2("hf_sharded")
    result = export_checkpoint(saved(model, tmp_path / "in"), tmp_path / "out", to="hf", max_shard_size="8kB")
    assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained(result.path)), logits(model))
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_parameters": 5474, "total_size": 5474 * 4}
    shards = sorted(set(index["weight_map"].values()))
    assert shards == [f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)]
    assert all(sum(t.nbytes for t in load_file(tmp_path / "out" / s).values()) <= 8000 for s in shards)


def test_dtype_and_variant(tmp_path):
    model = gpt2("hf_sharded")
    options = {"dtype": "bf16", "prefix": "half", "max_shard_size": 5000}
    export_checkpoint(saved(model, tmp_path / "in"), tmp_path / "out", to="hf", **options)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", variant="half")
    assert_same(loaded.state_dict(), model.bfloat16().state_dict())
    assert_same(
        dict(engines.load(imported(tmp_path / "out", tmp_path / "back").path)["model"]), model.state_dict()
    )


def test_a_tie_that_the_config_denies_is_written_twice(tmp_path):
    model = build("untied")
    model.lm_head.weight = model.model.embed_tokens.weight
    export_checkpoint(saved(model, tmp_path / "in"), tmp_path / "out", to="hf")
    assert_same(logits(type(model).from_pretrained(tmp_path / "out")), logits(model))


@pytest.mark.parametrize("directly", [False, True])
def test_deepspeed_needs_to_be_given_a_config(directly, tmp_path):
    path = CASES / "deepspeed_stage3_bf16/checkpoint"
    path = path if directly else imported(path, tmp_path / "in").path
    with pytest.warns(engines.CheckpointWarning, match="no config.json"):
        assert export_checkpoint(path, tmp_path / "bare", to="hf").files == ("model.safetensors",)
    assert_same(load_file(tmp_path / "bare/model.safetensors"), expected("deepspeed_stage3_bf16"))
    export_checkpoint(path, tmp_path / "out", to="hf", config=CASES)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(logits(loaded), logits(gpt2("deepspeed_stage3_bf16")))


@pytest.mark.parametrize("kind", ["bin", "sharded bin", "old keys"])
def test_older_folders(kind, tmp_path):
    model, source = gpt2("hf_sharded"), tmp_path / "source"
    model.save_pretrained(source)
    weights = load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    if kind == "bin":
        torch.save(weights, source / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    elif kind == "sharded bin":
        places = {key: f"pytorch_model-0000{n % 2 + 1}-of-00002.bin" for n, key in enumerate(weights)}
        for name in set(places.values()):
            torch.save({key: weights[key] for key in places if places[key] == name}, source / name)
        (source / "pytorch_model.bin.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
    else:
        weights = {key.removeprefix("transformer."): value for key, value in weights.items()}
        save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 19, 19)}, source / "model.safetensors")
    assert_same(dict(engines.load(imported(source, tmp_path / "in").path)["model"]), expected("hf_sharded"))


def test_the_head_is_tied_again_without_transformers(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_models, "installed", lambda: False)
    result = imported("hf_sharded", tmp_path)
    assert_same(dict(engines.load(result.path)["model"]), expected("hf_sharded"))
    assert "kept as they are" in result.remarks[0]


def test_a_trainer_s_folder_brings_its_optimizer_and_step(tmp_path):
    model = gpt2("hf_sharded")
    optimizer = adamw(model)
    model(torch.ones(1, 2, dtype=torch.long)).logits.sum().backward()
    optimizer.step()
    source = tmp_path / "run/checkpoint-500"
    model.save_pretrained(source)
    torch.save(optimizer.state_dict(), source / "optimizer.pt")
    torch.save(torch.amp.GradScaler("cpu", init_scale=8.0).state_dict(), source / "scaler.pt")
    (source / "trainer_state.json").write_text('{"global_step": 500}')
    with pytest.raises(engines.CheckpointError, match="checkpoint-500"):
        imported(source.parent, tmp_path / "in")
    result = imported(source, tmp_path / "in")
    assert result.step == 500
    assert engines.load(result.path)["loss_scale"] == {"scale": 8.0, "good_steps": 0, "hysteresis": 1}
    assert_same(engines.load(result.path)["optimizer"]["state"], optimizer.state_dict()["state"])


def test_an_index_cannot_point_outside_its_folder(copy_of, tmp_path):
    source = copy_of("hf_sharded")
    save_file({"w": torch.ones(1)}, tmp_path / "other.safetensors")
    (source / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../other.safetensors"}}')
    with pytest.raises(engines.CorruptCheckpoint, match="outside"):
        imported(source, tmp_path / "in")


@pytest.mark.parametrize("name", ["untied", "fused experts"])
def test_tensors_that_the_class_does_not_use_are_named_and_kept(name, tmp_path):
    model, source = build(name), tmp_path / "source"
    model.save_pretrained(source)
    # transformers passes over the second without a word.
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(2), "v_head.weight": torch.rand(1, 8)}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors")
    (source / "rng_state.pth").touch()
    result = imported(source, tmp_path / "in")
    said = " ".join(result.remarks)
    assert all(word in said for word in (*extra, "rng_state.pth")) and "experts" not in said
    state = engines.load(result.path)
    assert_same(dict(sorted(state["unused_weights"].items())), extra)
    assert_same(dict(state["model"]), dict(model.state_dict()))
    with pytest.warns(engines.CheckpointWarning, match="leaves out .*v_head.weight"):
        export_checkpoint(source, tmp_path / "out", to="hf", keys="original")


@pytest.mark.filterwarnings("error:.*config.json")
def test_timm_s_config_travels_unchanged(tmp_path):
    config = {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": {"input_size": [3, 8, 8]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"fc.weight": torch.ones(3, 2)}, tmp_path / "model.safetensors")
    export_checkpoint(imported(tmp_path, tmp_path / "in").path, tmp_path / "out", to="hf", keys="original")
    engines.save({"model": {"fc.weight": torch.ones(3, 2)}}, tmp_path / "bare")
    export_checkpoint(tmp_path / "bare", tmp_path / "given", to="hf", config=tmp_path)
    for out in ("out", "given"):
        assert json.loads((tmp_path / out / "config.json").read_text()) == config
        assert list(load_file(tmp_path / out / "model.safetensors")) == ["fc.weight"]
