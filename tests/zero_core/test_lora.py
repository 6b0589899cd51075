"""LoRA through PEFT, on a small Llama."""

import copy
import importlib.util
import warnings

import pytest
import torch
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    assert_close,
    assert_equal,
    build,
    case,
    plugin,
    reference_steps,
    wrap,
    zero_steps,
)
from zero_core import ZeroError

TARGETS = {
    "r": 2,
    "target_modules": ["q_proj", "down_proj"],
    "init_lora_weights": False,
    "task_type": "CAUSAL_LM",
}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=31,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def tokens(step, rank):
    return torch.randint(31, (2, 6), generator=torch.Generator().manual_seed(10 * step + rank))


def next_token(model, step, rank, micro=0):
    return model(input_ids=tokens(step, rank), labels=tokens(step, rank)).loss


def two_groups(model):
    attention = [p for name, p in model.named_parameters() if "attn" in name]
    rest = [p for name, p in model.named_parameters() if "attn" not in name]
    return torch.optim.SGD([{"params": attention, "lr": 0.3}, {"params": rest}], lr=0.1, momentum=0.9)


def _start(directory, stage, precision="fp32", **lora):
    zero = plugin(
        stage=stage, precision=precision, checkpoint={"directory": directory, "trainable_only": True}
    )
    base = build(llama)
    optimizer = two_groups(base)
    return zero, *zero.configure(zero.enable_lora(base, **lora), optimizer)


@torch.no_grad()
def _logits(model):
    return model(input_ids=tokens(99, 0)).logits


def _adapters(root):
    import peft

    for stage, more in (
        (2, {}),
        (3, {}),
        (1, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        (3, {"use_dora": True, "modules_to_save": ["norm"]}),
    ):
        with case(stage, more):
            config, folder = peft.LoraConfig(**TARGETS, **more), root / f"{stage}{len(more)}"
            zero, model, optimizer = _start(folder / "run", stage, lora_config=config)
            reference = peft.get_peft_model(build(llama), copy.deepcopy(config))
            with zero:
                zero_steps(model, optimizer, range(2), next_token)
                reference_steps(reference, two_groups(reference), range(2), next_token)
                assert_close(model, reference)
                zero.save(2)
                model.save_pretrained(folder / "adapter").wait()
                prompt = {"input_ids": tokens(0, 0), "max_new_tokens": 2, "do_sample": False}
                assert_equal(model.generate(**prompt), reference.generate(**prompt))
            torch.testing.assert_close(
                _logits(peft.PeftModel.from_pretrained(build(llama), folder / "adapter")), _logits(model)
            )
            zero, twin, twin_optimizer = _start(
                folder / "run", 5 - max(stage, 2), pretrained_dir=folder / "adapter"
            )
            with zero:
                assert_equal(twin.full_state_dict(), model.full_state_dict())
                assert zero.resume() == 2
            zero_steps(model, optimizer, [2], next_token), zero_steps(twin, twin_optimizer, [2], next_token)
            torch.testing.assert_close(twin.full_state_dict(), model.full_state_dict())
    zero = plugin()
    for arguments, message in (
        ({}, "either"),
        ({"pretrained_dir": root}, "adapter_config"),
        ({"lora_config": {"target_modules": ["none"]}}, "PEFT could not"),
        ({"lora_config": TARGETS, "quantization": 3}, "4bit"),
    ):
        with pytest.raises(ZeroError, match=message):
            zero.enable_lora(build(llama), **arguments)


def _quantized(root):
    for stage, precision, bits in (
        (2, "fp32", "4bit"),
        (3, "bf16", "4bit"),
        (1, "bf16", "8bit"),
        (3, "fp32", "8bit"),
    ):
        with case(stage, precision, bits):
            arguments = root / f"{stage}{bits}", stage, precision
            zero, model, optimizer = _start(*arguments, lora_config=TARGETS, quantization=bits)
            layer = model.base_model.model.model.layers[0].mlp.down_proj
            assert layer.base_layer.weight.element_size() == 1
            with zero:
                before = next_token(model, 0, dist.get_rank()).item()
                for _ in range(3):
                    zero_steps(model, optimizer, [0], next_token)
                assert next_token(model, 0, dist.get_rank()).item() < before - 0.01
                handle = zero.save(3)
                model.save_pretrained(root / f"adapter{stage}{bits}").wait()
            with engines.open_checkpoint(handle.path) as checkpoint:
                kept = [
                    key
                    for key, s in checkpoint.tree()["model"].items()
                    if isinstance(s, engines.Stored) and not s.omitted
                ]
                assert len(kept) == 8
                assert all("lora_" in key for key in kept)
            zero, twin, _ = _start(*arguments, lora_config=TARGETS, quantization=bits)
            with zero:
                assert zero.resume() == 3
            assert_equal(_logits(twin), _logits(model))


def _saved_modules_stay_unquantized(root):
    """PEFT's releases disagree on whether "wn_proj" picks down_proj."""
    config = {"r": 2, "target_modules": ["q_proj"], "modules_to_save": ["up_proj", "wn_proj"]}
    with plugin(stage=1) as zero:
        mlp = zero.enable_lora(build(llama), config, quantization="4bit").base_model.model.model.layers[0].mlp
    assert mlp.up_proj.weight.dtype == torch.float32 and mlp.gate_proj.weight.dtype == torch.uint8
    assert mlp.down_proj.weight.requires_grad == hasattr(mlp.down_proj, "modules_to_save")


def _whole_model(root):
    from transformers import AutoModelForCausalLM

    zero, model, optimizer = wrap(
        llama, two_groups, stage=3, precision="bf16", checkpoint={"directory": root / "run"}
    )
    model.gradient_checkpointing_enable()
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    with zero:
        zero_steps(model, optimizer, range(2), next_token)
        zero.save(2)
        model.save_pretrained(root / "folder").wait()
    assert_equal(
        dict(AutoModelForCausalLM.from_pretrained(root / "folder", dtype=torch.float32).state_dict()),
        model.full_state_dict(),
    )
    with torch.device("meta"):
        empty = llama()
    with plugin(stage=3, precision="bf16", checkpoint={"directory": root / "run"}) as zero:
        twin, _ = zero.configure(empty, two_groups(empty))
        assert zero.resume() == 2
    assert_equal(_logits(twin), _logits(model))


def _everything(root):
    warnings.simplefilter("ignore", UserWarning)
    for part in (_adapters, _quantized, _saved_modules_stay_unquantized, _whole_model):
        part(root / part.__name__)


@pytest.mark.slow
def test_hugging_face_models_adapters_and_quantized_bases(tmp_path):
    """One launch, since importing transformers takes longer than the checks."""
    for name in ("peft", "bitsandbytes"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    run_ranks(_everything, 2, tmp_path, timeout=240)
