import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import engines
from engines.config import CheckpointConfig
from engines.convert import ConversionError, export_checkpoint, save_pretrained
from tests.engines.convert.formats.test_huggingface import build
from tests.engines.convert.peers import CASES, assert_same, gpt2, imported, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TARGETS = {"target_modules": ["q_proj", "up_proj"], "r": 2}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**TARGETS),
    "dora": lambda: peft.LoraConfig(**TARGETS, use_dora=True),
    "saved modules": lambda: peft.LoraConfig(**TARGETS, modules_to_save=["lm_head", "norm"]),
    "embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], r=2),
    "tokens": lambda: peft.LoraConfig(**TARGETS, trainable_token_indices=[1, 5]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(**TARGETS),
    "lokr": lambda: peft.LoKrConfig(**TARGETS),
    "all biases": lambda: peft.LoraConfig(target_modules=["c_attn"], r=2, bias="all"),
    "own biases": lambda: peft.LoraConfig(target_modules=["c_attn"], r=2, bias="lora_only"),
}


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
    return model


def save(state, directory, **keys):
    with engines.Checkpointer(directory, **keys) as checkpointer:
        checkpointer.save(1, state)
    return directory


@pytest.mark.parametrize("name", CONFIGS)
def test_both_ways_agree_with_peft(name, tmp_path):
    base = gpt2() if "biases" in name else build("untied")
    model = trained(peft.get_peft_model(copy.deepcopy(base), CONFIGS[name]()))
    model.save_pretrained(tmp_path / "theirs")
    if name == "own biases" and peft.__version__.startswith("0.20."):
        # That release forgets to save them.
        biases = {key: value for key, value in model.state_dict().items() if "base_layer.bias" in key}
        file = tmp_path / "theirs/adapter_model.safetensors"
        save_file({**load_file(file), **biases}, file)

    assert "biases" not in str(imported(tmp_path / "theirs", tmp_path / "in").remarks)
    fresh = peft.get_peft_model(copy.deepcopy(base), CONFIGS[name]())
    with engines.Checkpointer(tmp_path / "in") as checkpointer:
        checkpointer.resume({"model": fresh})
    assert_same(logits(fresh), logits(model))

    theirs = load_file(tmp_path / "theirs/adapter_model.safetensors")
    for source in (tmp_path / "in", save({"model": model}, tmp_path / "saved")):
        export_checkpoint(source, tmp_path / "ours", to="peft")
        assert_same(load_file(tmp_path / "ours/adapter_model.safetensors"), theirs)
    assert_same(logits(peft.PeftModel.from_pretrained(base, tmp_path / "ours")), logits(model))


def written_by(version, folder, tensors, **config):
    folder.mkdir()
    config = {"peft_type": "LORA", "peft_version": version, **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({key: torch.ones(2) for key in tensors}, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(("version", "lost"), [(None, True), ("0.20.0", True), ("0.21.0", False)])
def test_biases_that_an_old_peft_did_not_save_are_reported(tmp_path, version, lost):
    folder = written_by(version, tmp_path / "theirs", ["base_model.model.a.lora_A.weight"], bias="lora_only")
    assert ("their training is lost" in str(imported(folder, tmp_path / "in").remarks)) == lost


@pytest.mark.parametrize(
    ("installed", "author", "wrapped"),
    [
        ("0.21.3", "0.22.0", True),
        ("0.22.0", "0.20.0", False),
        (None, "0.20.0", True),
        (None, "1.0.0.dev0@abc", False),
    ],
)
def test_saved_modules_get_the_names_that_peft_will_give(tmp_path, monkeypatch, installed, author, wrapped):
    monkeypatch.setattr("engines.convert.formats.peft._installed_version", lambda: installed)
    keys = ["base_model.model.norm.weight", "base_model.model.input_norm.weight"]
    folder = written_by(author, tmp_path / "theirs", keys, modules_to_save=["norm"])
    assert set(engines.load(imported(folder, tmp_path / "in").path)["model"]) == {
        "base_model.model.norm.modules_to_save.default.weight",
        f"base_model.model.input_norm{'.modules_to_save.default' * wrapped}.weight",
    }


def test_the_shared_adapter_loads_onto_its_base(tmp_path):
    theirs = peft.PeftModel.from_pretrained(gpt2("hf_sharded"), CASES / "peft_lora/checkpoint")
    model = peft.get_peft_model(gpt2("hf_sharded"), theirs.peft_config["default"])
    assert "the base model's weights" in imported("peft_lora", tmp_path).lacks
    with engines.Checkpointer(tmp_path) as checkpointer, pytest.warns(engines.CheckpointWarning):
        checkpointer.resume({"model": model})
    assert_same(logits(model), logits(theirs))


def test_further_adapters_have_folders_of_their_own(tmp_path):
    model = trained(peft.get_peft_model(build("untied"), CONFIGS["saved modules"]()))
    model.add_adapter("other", CONFIGS["dora"]())
    model.save_pretrained(tmp_path / "theirs")
    export_checkpoint(save({"model": model}, tmp_path / "saved"), tmp_path / "ours", to="peft")
    for name in ("adapter_model.safetensors", "other/adapter_model.safetensors"):
        assert_same(load_file(tmp_path / "ours" / name), load_file(tmp_path / "theirs" / name))
    weights = engines.load(imported(tmp_path / "ours", tmp_path / "in").path)["model"]
    live = model.state_dict()
    assert_same(dict(weights), {key: live[key] for key in live if ".other." in key or ".default." in key})


def test_a_trainable_only_checkpoint_is_enough(tmp_path):
    base = build("tied")
    model = trained(peft.get_peft_model(copy.deepcopy(base), CONFIGS["lora"]()))
    export_checkpoint(
        save({"model": model}, tmp_path / "saved", trainable_only=True), tmp_path / "out", to="peft"
    )
    assert_same(logits(peft.PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))


def test_a_base_weight_that_was_unfrozen_is_not_lost(tmp_path):
    base = build("untied")
    model = peft.get_peft_model(copy.deepcopy(base), CONFIGS["lora"]())
    model.base_model.model.model.norm.requires_grad_()
    optimizer = torch.optim.AdamW([p for p in trained(model).parameters() if p.requires_grad])
    export_checkpoint(
        save({"model": model, "optimizer": optimizer}, tmp_path / "in"), tmp_path / "out", to="peft"
    )
    assert_same(logits(peft.PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))


def test_an_optimizer_over_all_parameters_does_not_bring_the_base_along(tmp_path):
    model = peft.get_peft_model(build("untied"), CONFIGS["lora"]())
    model.base_model.model.model.norm.requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters())
    model(input_ids=torch.tensor([[1, 2]])).logits.sum().backward()
    optimizer.step()
    export_checkpoint(
        save({"model": model, "optimizer": optimizer}, tmp_path / "in"), tmp_path / "out", to="peft"
    )
    keys = load_file(tmp_path / "out/adapter_model.safetensors")
    assert [key for key in keys if ".lora_" not in key] == ["base_model.model.model.norm.weight"]


def test_the_wrong_kind_of_model_is_refused(tmp_path):
    with pytest.raises(ConversionError, match="Export it to peft"):
        export_checkpoint(imported("peft_lora", tmp_path / "a").path, tmp_path / "out", to="hf")
    with pytest.raises(ConversionError, match="no PEFT config"):
        export_checkpoint(imported("hf_sharded", tmp_path / "b").path, tmp_path / "out", to="peft")
    assert not (tmp_path / "out").exists()
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(gpt2(), prompt).save_pretrained(tmp_path / "prompt")
    with pytest.raises(ConversionError, match="PROMPT_TUNING"):
        imported(tmp_path / "prompt", tmp_path / "c")


def test_an_export_keeps_the_folder_s_other_adapters(tmp_path):
    for name in ("default", "other"):
        model = peft.get_peft_model(build("untied"), CONFIGS["lora"](), adapter_name=name)
        export_checkpoint(save({"model": model}, tmp_path / name), tmp_path / "out", to="peft")
    assert load_file(tmp_path / "out/adapter_model.safetensors")
    assert load_file(tmp_path / "out/other/adapter_model.safetensors")


def test_resized_embeddings_travel_with_the_adapter(tmp_path):
    build("untied").save_pretrained(tmp_path / "base")

    def resized():
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(35, mean_resizing=False)
        return base

    model = trained(peft.get_peft_model(resized(), CONFIGS["lora"]()))
    model.save_pretrained(tmp_path / "theirs")
    export_checkpoint(save({"model": model}, tmp_path / "saved"), tmp_path / "a", to="peft")
    export_checkpoint(imported(tmp_path / "theirs", tmp_path / "in").path, tmp_path / "b", to="peft")
    save_pretrained(CheckpointConfig(), model, tmp_path / "c")
    theirs = load_file(tmp_path / "theirs/adapter_model.safetensors")
    for name in "abc":
        assert_same(load_file(tmp_path / name / "adapter_model.safetensors"), theirs)
    assert_same(logits(peft.PeftModel.from_pretrained(resized(), tmp_path / "a")), logits(model))

    save({"model": model}, tmp_path / "lean", trainable_only=True)
    with pytest.warns(engines.CheckpointWarning, match="resized.*embed_tokens"):
        export_checkpoint(tmp_path / "lean", tmp_path / "d", to="peft")
    (tmp_path / "base/config.json").unlink()
    with pytest.warns(engines.CheckpointWarning, match="taken to be unchanged"):
        export_checkpoint(tmp_path / "saved", tmp_path / "e", to="peft")


@pytest.mark.parametrize("tied", [False, True])
def test_resized_embeddings_in_saved_modules_import(tied, tmp_path):
    config = build("untied").config
    config.tie_word_embeddings = tied
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")

    def adapted():
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        # As many tokens as the MLP is wide, which must not make its layers pass for embeddings.
        base.resize_token_embeddings(config.intermediate_size, mean_resizing=False)
        lora = peft.LoraConfig(**TARGETS, modules_to_save=["embed_tokens"], ensure_weight_tying=tied)
        model = peft.get_peft_model(base, copy.deepcopy(lora))
        model.add_adapter("other", lora)
        return model

    model, fresh = trained(adapted()), adapted()
    model.save_pretrained(tmp_path / "theirs")
    imported(tmp_path / "theirs", tmp_path / "in")
    with engines.Checkpointer(tmp_path / "in") as checkpointer:
        checkpointer.resume({"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())
    save_pretrained(CheckpointConfig(), model, tmp_path / "ours")
    ours, theirs = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs"))
    assert ours.keys() <= theirs.keys()


def test_embeddings_of_the_base_s_own_size_stay_out(tmp_path):
    build("untied").save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    save_pretrained(CheckpointConfig(), peft.get_peft_model(base, CONFIGS["lora"]()), tmp_path / "out")
    assert all(".lora_" in key for key in load_file(tmp_path / "out/adapter_model.safetensors"))
