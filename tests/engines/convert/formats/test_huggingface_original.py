import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

import engines
from engines.config import CheckpointConfig
from engines.convert import ConversionError, export_checkpoint, save_pretrained
from engines.reader.checkpoint import Checkpoint
from engines.testing.ranks import run_ranks
from tests.engines.convert.peers import assert_same

HEADS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = HEADS | {"vocab_size": 40, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = TEXT | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LOCAL_EXPERTS = TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2}
ROUTED = TEXT | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "n_group": 1}
VISION = HEADS | {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 16}
SEQUENCES = {"vocab_size": 40, "d_model": 16, "pad_token_id": 0} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
MODELS = {
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "LlavaForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "MixtralForCausalLM": LOCAL_EXPERTS,
    "Qwen3MoeForCausalLM": EXPERTS,
    "BertForMaskedLM": TEXT,
    "DeepseekV3ForCausalLM": ROUTED | {"first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
    "Glm4MoeForCausalLM": ROUTED,
    "GptOssForCausalLM": LOCAL_EXPERTS,
    "GPT2LMHeadModel": TEXT,
    "GPTNeoXForCausalLM": TEXT,
    "GraniteMoeForCausalLM": LOCAL_EXPERTS,
    "JambaForCausalLM": EXPERTS
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True},
    "LlavaNextForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "MambaForCausalLM": {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2},
    "Mistral3ForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "OlmoeForCausalLM": EXPERTS,
    "PaliGemmaForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "PhimoeForCausalLM": LOCAL_EXPERTS,
    "Qwen2MoeForCausalLM": EXPERTS | {"shared_expert_intermediate_size": 8},
    "Qwen2_5_VLForConditionalGeneration": {"text_config": TEXT, "vision_config": QWEN_VISION},
    "Qwen3VLMoeForConditionalGeneration": {"text_config": EXPERTS, "vision_config": QWEN_VISION},
    "T5ForConditionalGeneration": {"vocab_size": 40, "d_model": 16, "d_ff": 24, "num_layers": 1, "d_kv": 2},
    "ViTForImageClassification": VISION,
    "WhisperForConditionalGeneration": SEQUENCES,
}


def build(name, **changes):
    kind = getattr(transformers, name)
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in MODELS[name].items()}
    return kind(kind.config_class(**settings | changes))


def weights_in(folder):
    return dict(sorted(item for file in folder.glob("*.safetensors") for item in load_file(file).items()))


def exported(model, folder, **options):
    engines.save({"model": model}, folder / "saved")
    export_checkpoint(folder / "saved", folder / "out", to="hf", **options)
    return weights_in(folder / "out")


def as_transformers_saves(model, folder):
    model.save_pretrained(folder)
    return weights_in(folder)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n >= 4)) for n, name in enumerate(MODELS)]
)
def test_keys_and_values_are_those_of_save_pretrained(name, tmp_path):
    model = build(name)
    wanted = as_transformers_saves(model, tmp_path / "base")
    assert_same(exported(model, tmp_path, keys="original", max_shard_size="20kB"), wanted)
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())
    wanted = as_transformers_saves(loaded, tmp_path / "again")
    assert_same(exported(loaded, tmp_path, keys="original"), wanted)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        live = exported(model, tmp_path)
    alike = live.keys() == wanted.keys() and all(live[key].equal(wanted[key]) for key in live)
    assert any("--keys original" in str(warning.message) for warning in said) != alike


def test_a_prefix_that_loading_removed_comes_back(tmp_path):
    """The Hub's LLaVA has `vision_model` in its keys, which a newly built model is saved without."""
    model = build("LlavaForConditionalGeneration")
    of_the_hub = {
        key.replace(".vision_model.", ".").replace("vision_tower.", "vision_tower.vision_model."): value
        for key, value in as_transformers_saves(model, tmp_path / "base").items()
    }
    save_file(of_the_hub, tmp_path / "base/model.safetensors", {"format": "pt"})
    loaded = type(model).from_pretrained(tmp_path / "base")
    assert_same(exported(loaded, tmp_path, keys="original"), dict(sorted(of_the_hub.items())))
    export_checkpoint(tmp_path / "base", tmp_path / "direct", to="hf", keys="original")
    assert_same(weights_in(tmp_path / "direct"), dict(sorted(of_the_hub.items())))


def test_a_subclass_a_cast_and_a_live_job(tmp_path):
    class Mine(transformers.MixtralForCausalLM):
        pass

    model = Mine(build("MixtralForCausalLM").config)
    state = torch.get_rng_state()
    save_pretrained(CheckpointConfig(), model, tmp_path / "live", keys="original", dtype="bf16").wait()
    assert torch.get_rng_state().equal(state)
    assert_same(weights_in(tmp_path / "live"), as_transformers_saves(model.bfloat16(), tmp_path / "base"))


def test_one_layer_is_in_memory_at_a_time(monkeypatch, tmp_path):
    model = build("MixtralForCausalLM", num_hidden_layers=12, intermediate_size=256)
    read, held, peaks = Checkpoint.read, [], []

    def counted(checkpoint, stored):
        tensor = read(checkpoint, stored)
        held.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        peaks.append(sum(size for storage, size in held if not storage.expired()))
        return tensor

    monkeypatch.setattr(Checkpoint, "read", counted)
    exported(model, tmp_path, keys="original")
    assert max(peaks) <= sum(weight.nbytes for weight in model.model.layers[0].parameters())
    assert sum(size for _, size in held) == sum(weight.nbytes for weight in model.parameters())


def export_and_weigh(folder):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    export_checkpoint(folder / "small", folder / "warm", to="hf", keys="original")
    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")
    before = peak()
    export_checkpoint(folder / "large", folder / "out", to="hf", keys="original")
    return peak() - before


@pytest.mark.slow
def test_peak_memory_is_a_few_layers(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_local_experts": 4}
    model = build("MixtralForCausalLM", num_hidden_layers=32, **sizes)
    engines.save({"model": model}, tmp_path / "large")
    engines.save({"model": build("MixtralForCausalLM")}, tmp_path / "small")
    (growth,) = run_ranks(export_and_weigh, 1, tmp_path)
    assert growth < sum(weight.nbytes for weight in model.parameters()) / 4


def test_what_cannot_be_told_is_said(tmp_path):
    with pytest.raises(ConversionError, match="--config"):
        exported(torch.nn.Linear(2, 2), tmp_path, keys="original")
    config = {"model_type": "mine", "architectures": ["Mine"]}
    with pytest.warns(engines.CheckpointWarning, match="cannot build.*Mine"):
        assert list(exported(torch.nn.Linear(2, 2), tmp_path, keys="original", config=config)) == [
            "bias",
            "weight",
        ]
