import copy
import json

import peft
import pytest
import torch
import transformers

import engines
from engines.convert import ConversionError, export_checkpoint
from engines.state.model_configs import model_configs
from tests.engines.convert.formats.test_huggingface_original import build, weights_in
from tests.engines.convert.peers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LLAMA, ATTENTION = "LlamaForCausalLM", {"r": 2, "target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "plain": (LLAMA, peft.LoraConfig(**ATTENTION)),
    "dora": (LLAMA, peft.LoraConfig(**ATTENTION, use_dora=True, use_rslora=True, rank_pattern={"v_proj": 4})),
    "conv1d": ("GPT2LMHeadModel", peft.LoraConfig(r=2, lora_bias=True, bias="all")),
    "tied embedding": (LLAMA, peft.LoraConfig(r=2, target_modules=["embed_tokens", "o_proj"])),
    "saved head": (LLAMA, peft.LoraConfig(**ATTENTION, modules_to_save=["lm_head"])),
    "tokens": (LLAMA, peft.LoraConfig(**ATTENTION, trainable_token_indices=[1, 2])),
    "experts": (
        "MixtralForCausalLM",
        peft.LoraConfig(**ATTENTION, target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    ),
    "pissa": ("GPT2LMHeadModel", peft.LoraConfig(r=2, init_lora_weights="pissa")),
    "olora": (LLAMA, peft.LoraConfig(**ATTENTION, init_lora_weights="olora")),
    "ia3": (LLAMA, peft.IA3Config()),
}


def trained(name, folder):
    architecture, config = ADAPTERS[name]
    build(architecture).save_pretrained(folder / "base")
    base = getattr(transformers, architecture).from_pretrained(folder / "base")
    return moved(peft.get_peft_model(base, copy.deepcopy(config)))


@torch.no_grad()
def moved(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight) / 10)
    return model.eval()


def assert_computes_the_same(folder, model):
    merged, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    tokens = torch.arange(1, 9)[None]
    torch.testing.assert_close(merged(tokens).logits, model(tokens).logits, atol=1e-5, rtol=1e-4)


def merged(source, out, **options):
    export_checkpoint(source, out, to="hf", merge_lora=True, keys="original", **options)
    return out


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_model_computes_what_the_adapted_one_did(name, tmp_path):
    model = trained(name, tmp_path)
    for trainable_only in (False, True):
        engines.save({"model": model}, tmp_path / "saved", trainable_only=trainable_only)
        assert_computes_the_same(merged(tmp_path / "saved", tmp_path / f"{trainable_only}"), model)
    model.save_pretrained(tmp_path / "adapter")
    assert_computes_the_same(merged(tmp_path / "adapter", tmp_path / "of the folder"), model)


def test_the_bits_are_peft_s_and_a_cast_comes_last(tmp_path):
    model = trained("dora", tmp_path)
    engines.save({"model": model}, tmp_path / "saved")
    model.merge_and_unload().bfloat16().save_pretrained(tmp_path / "wanted")
    out = merged(tmp_path / "saved", tmp_path / "out", dtype="bf16")
    assert_same(weights_in(out), weights_in(tmp_path / "wanted"))


def test_the_base_must_be_the_one_that_was_trained_on(tmp_path):
    model = trained("plain", tmp_path)
    engines.save({"model": model}, tmp_path / "saved", trainable_only=True)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(engines.ConfigError, match="--base"):
        merged(tmp_path / "saved", tmp_path / "out")
    build(LLAMA).save_pretrained(tmp_path / "other")
    with pytest.raises(ConversionError, match="not the weight that the adapter was trained on"):
        merged(tmp_path / "saved", tmp_path / "out", base=tmp_path / "other")
    assert not (tmp_path / "out").exists()
    assert_computes_the_same(merged(tmp_path / "saved", tmp_path / "out", base=tmp_path / "moved"), model)


def test_the_active_adapter_is_merged_once(tmp_path):
    model = trained("saved head", tmp_path)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["k_proj", "v_proj"]))
    model.set_adapter("second")
    engines.save({"model": moved(model)}, tmp_path / "saved")
    with pytest.warns(engines.CheckpointWarning, match="default.*not active"):
        assert_computes_the_same(merged(tmp_path / "saved", tmp_path / "out"), model)
    model.merge_adapter()
    engines.save({"model": model}, tmp_path / "saved")
    assert_computes_the_same(merged(tmp_path / "saved", tmp_path / "out"), model)


@pytest.mark.parametrize(
    "change", [{"init_lora_weights": "pissa_niter_2"}, {"layer_replication": [(0, 1), (0, 1)]}]
)
def test_a_change_to_the_base_that_cannot_be_repeated_is_refused(change, tmp_path):
    build(LLAMA).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(**ATTENTION, **change)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ConversionError, match=next(iter(change))):
        merged(tmp_path / "adapter", tmp_path / "out")


def test_a_method_that_computes_its_buffers(tmp_path):
    model = moved(peft.get_peft_model(build(LLAMA), peft.OFTConfig(r=0, oft_block_size=4)))
    engines.save({"model": model}, tmp_path / "saved")
    assert_computes_the_same(merged(tmp_path / "saved", tmp_path / "out"), model)


def test_a_base_that_training_loaded_as_another_class(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=16, **sizes)).save_pretrained(tmp_path / "base")
    load, tokens = transformers.AutoModelForSequenceClassification.from_pretrained, torch.arange(9)[None]
    model = load(tmp_path / "base", num_labels=3)
    model = moved(peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS")))
    engines.save({"model": model}, tmp_path / "saved", trainable_only=True)
    out = merged(tmp_path / "saved", tmp_path / "out")
    torch.testing.assert_close(load(out)(tokens).logits, model(tokens).logits)
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ConversionError, match="--config"):
        merged(tmp_path / "adapter", tmp_path / "again")
    again = merged(tmp_path / "adapter", tmp_path / "again", config=out)
    assert_same(weights_in(again), weights_in(out))


@pytest.mark.parametrize("tied", [True, False], ids=["T5", "Flan-T5"])
def test_t5_keeps_its_own_head_and_its_scale(tied, tmp_path):
    base = build("T5ForConditionalGeneration", tie_word_embeddings=tied)
    if not tied:
        base.lm_head.weight = torch.nn.Parameter(torch.randn_like(base.lm_head.weight))
    base.save_pretrained(tmp_path / "base")
    of_the_hub = base.config.to_dict() | {"tie_word_embeddings": tied}
    of_the_hub.pop("scale_decoder_outputs", None)
    (tmp_path / "base/config.json").write_text(json.dumps(of_the_hub))
    load, tokens = type(base).from_pretrained, torch.arange(1, 9)[None]
    config = peft.LoraConfig(r=2, target_modules=["q", "lm_head"] if tied else ["q"])
    model = moved(peft.get_peft_model(load(tmp_path / "base"), config))
    engines.save({"model": model}, tmp_path / "saved", trainable_only=True)
    model.save_pretrained(tmp_path / "adapter")
    for source in ("saved", "adapter"):
        whole = load(merged(tmp_path / source, tmp_path / "out"))
        torch.testing.assert_close(
            *(each(tokens, decoder_input_ids=tokens).logits for each in (whole, model))
        )


def test_a_resized_vocabulary_needs_its_config(tmp_path):
    build(LLAMA).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(44)
    model = moved(peft.get_peft_model(base, peft.LoraConfig(**ATTENTION)))
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ConversionError, match="resized its vocabulary"):
        merged(tmp_path / "adapter", tmp_path / "out")
    assert_computes_the_same(
        merged(tmp_path / "adapter", tmp_path / "out", config=base.config.to_dict()), model
    )


def test_a_quantized_weight_that_is_packed_into_floats_comes_from_the_base(tmp_path):
    model = trained("plain", tmp_path)
    key = "base_model.model.model.layers.0.mlp.up_proj.weight"
    state = model.state_dict() | {key: torch.randn(48, 1), f"{key}.absmax": torch.ones(6)}
    with engines.Checkpointer(tmp_path / "saved") as checkpointer:
        checkpointer.save(1, {"model": state}, notes={"model": model_configs(model)})
    assert_computes_the_same(merged(tmp_path / "saved", tmp_path / "out"), model)


def test_tied_weights_of_the_base_s_folder_are_written_once(tmp_path):
    engines.save({"model": trained("plain", tmp_path)}, tmp_path / "saved", trainable_only=True)
    out = merged(tmp_path / "saved", tmp_path / "out")
    assert weights_in(out).keys() == weights_in(tmp_path / "base").keys()


def test_an_adapter_that_is_left_beside_the_merged_model_is_named(tmp_path):
    engines.save({"model": trained("plain", tmp_path)}, tmp_path / "saved")
    export_checkpoint(tmp_path / "saved", tmp_path / "out", to="peft")
    with pytest.warns(engines.CheckpointWarning, match="also has adapter_config.json"):
        merged(tmp_path / "saved", tmp_path / "out")


def test_a_plain_model_has_nothing_to_merge(tmp_path):
    engines.save({"model": build(LLAMA)}, tmp_path / "saved")
    with pytest.raises(ConversionError, match="is for a PEFT model"):
        merged(tmp_path / "saved", tmp_path / "out")
