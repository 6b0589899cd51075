"""Hugging Face models other than a plain Llama, and their folders."""

import pytest
import torch
import transformers

from engines.testing.ranks import run_ranks
from tests.zero_core.hybrid.llama import adamw, llama, train, train_plain, wrap
from tests.zero_core.reference import assert_close, assert_equal, case
from zero_core import ZeroError


def _qwen(seed):
    """Its norms of queries and keys are whole on each rank, but see only that rank's heads."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, **heads))


def _gpt2(seed):
    torch.manual_seed(seed)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=37, n_embd=16, n_layer=2, n_head=2, n_positions=8, **dropout)
    return transformers.GPT2LMHeadModel(config)


def _recomputing(seed):
    model = llama(seed, tied=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def _lora(seed):
    import peft

    targets = ["q_proj", "o_proj"]
    return peft.get_peft_model(
        llama(seed), peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    )


def _families(folder):
    for make_model, size in [
        (_qwen, "tp_size"),
        (_gpt2, "pp_size"),
        (_recomputing, "pp_size"),
        (_recomputing, "tp_size"),
        (_lora, "tp_size"),
        (_lora, "pp_size"),
    ]:
        with case(make_model, size):
            zero, model, optimizer = wrap(make_model, **{size: 2})
            reference = make_model(0)
            norms = train_plain(reference, adamw(reference), range(2))
            torch.testing.assert_close(train(zero, optimizer, range(2)), norms, rtol=1e-4, atol=0)
            assert_close(model, reference, 3e-5)
            out = folder / f"{make_model.__name__}-{size}"
            model.save_pretrained(out).wait()
            if make_model is _lora:
                import peft

                loaded = peft.PeftModel.from_pretrained(llama(0), out)
            else:
                loaded = type(reference).from_pretrained(out)
            assert_equal(dict(loaded.state_dict()), model.full_state_dict())
    for size in ("tp_size", "pp_size"):
        zero, model, optimizer = wrap(precision="bf16", **{size: 2})
        reference = llama()
        norms = train_plain(reference, adamw(reference), range(2))
        torch.testing.assert_close(train(zero, optimizer, range(2)), norms, rtol=0.05, atol=0)
    with pytest.raises(ZeroError, match="k_proj has 1 heads"):
        wrap(lambda seed: llama(seed, num_key_value_heads=1), tp_size=2)


@pytest.mark.slow
def test_families_match_plain_pytorch_and_export(tmp_path):
    run_ranks(_families, 2, tmp_path, timeout=280)
