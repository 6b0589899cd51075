"""Imports resume under ZeRO at another world size, and ZeRO's models export at every stage."""

import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import engines
from engines.testing.ranks import run_ranks
from tests.engines.convert import toy
from tests.engines.convert.formats.test_deepspeed import deepspeed_losses
from tests.engines.convert.peers import (
    CASES,
    GPT2_CASES,
    TOKENS,
    adamw,
    as_float,
    assert_same,
    expected,
    gpt2,
    imported,
    logits,
)


def with_adapter(model):
    import peft

    config = peft.LoraConfig.from_pretrained(CASES / "peft_lora/checkpoint")
    config.inference_mode = False
    return peft.get_peft_model(model, config)


def bare(layout):
    """A module with a model's parameters and none of its code, whose import would take ranks seconds."""
    root = nn.Module()
    for key, parameter in layout.items():
        *path, name = key.split(".")
        module = root
        for part in path:
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module._modules[part]
        module.register_parameter(name, parameter)
    return root


def resume_and_save_again(folder, layouts, shift):
    from zero_core import ZeroPlugin

    warnings.simplefilter("ignore")
    for index, (case, layout) in enumerate(layouts.items()):
        plain = bare(layout)
        settings = {"stage": (index + shift) % 4, "precision": "bf16" if "bf16" in case else "fp32"}
        with ZeroPlugin(**settings, checkpoint={"directory": folder / case}) as zero:
            model, _ = zero.configure(plain, adamw(plain))
            assert zero.resume() == (3 if expected(case, "exp_avg") else 0)
            weights = model.full_state_dict()
            assert_same({key: weights[key] for key in expected(case)}, as_float(expected(case)))
            state = engines.load(zero.save(10).path)["optimizer"]["state"]
        for kind in ("exp_avg", "exp_avg_sq"):
            assert_same({name: entry[kind] for name, entry in state.items()}, expected(case, kind))


@pytest.mark.parametrize(
    ("world_size", "shift"), [(3, 0), *(pytest.param(w, w, marks=pytest.mark.slow) for w in (1, 2, 3))]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_case_resumes(world_size, shift, tmp_path):
    layouts = {}
    for case in GPT2_CASES:
        imported(case, tmp_path / case)
        layouts[case] = (with_adapter(gpt2()) if case == "peft_lora" else gpt2()).state_dict(keep_vars=True)
    run_ranks(resume_and_save_again, world_size, tmp_path, layouts, shift)


def export_between_steps(model, batch, folder, read, **settings):
    from zero_core import ZeroPlugin

    warnings.simplefilter("ignore")
    with ZeroPlugin(**settings, checkpoint={"writer": "pinned"}) as zero:
        model, optimizer = zero.configure(model, adamw(model))
        for step in (1, 2):
            output = model(**batch)
            optimizer.backward(getattr(output, "loss", output))
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                wanted, handle = read(model), model.save_pretrained(folder)
        handle.wait()
    return wanted


def export_masters(folder):
    for stage in range(4):
        batch, out = {"tokens": toy.batch(0, dist.get_rank(), 2)}, folder / str(stage)
        settings = {"stage": stage, "precision": "bf16"}
        wanted = export_between_steps(toy.Toy(), batch, out, lambda m: m.full_state_dict(), **settings)
        assert_same(load_file(out / "model.safetensors"), wanted)


def test_save_pretrained_has_the_masters_of_that_moment_at_every_stage(tmp_path):
    run_ranks(export_masters, 2, tmp_path)


def export_and_open(folder):
    import peft
    import transformers

    batch = {"input_ids": TOKENS, "labels": TOKENS}
    for stage in range(4):
        wanted = export_between_steps(gpt2("hf_sharded"), batch, folder / "hf", logits, stage=stage)
        assert_same(logits(transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")), wanted)
        torch.manual_seed(0)
        model = with_adapter(gpt2("hf_sharded"))
        wanted = export_between_steps(model, batch, folder / "peft", logits, stage=stage)
        assert_same(logits(peft.PeftModel.from_pretrained(gpt2("hf_sharded"), folder / "peft")), wanted)


@pytest.mark.slow
def test_transformers_and_peft_open_what_every_stage_writes(tmp_path):
    run_ranks(export_and_open, 2, tmp_path)


def export_unfrozen_norms(folder):
    import peft

    from tests.zero_core.hybrid.llama import llama, train
    from zero_core import ZeroPlugin

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    norms = {name: weight.requires_grad_() for name, weight in model.named_parameters() if "norm" in name}
    with ZeroPlugin(pp_size=2) as zero:
        model, optimizer = zero.configure(model, torch.optim.AdamW(model.parameters()))
        train(zero, optimizer, range(1))
        for name, weight in model.named_parameters():
            if "input_layernorm" in name:
                weight.requires_grad_(False)
        model.save_pretrained(folder).wait()
        whole = model.full_state_dict()
    saved = load_file(folder / "adapter_model.safetensors")
    assert_same({key: saved[key] for key in saved if ".lora_" not in key}, {key: whole[key] for key in norms})


@pytest.mark.slow
def test_an_adapter_keeps_the_base_weights_that_any_pipeline_stage_has_trained(tmp_path):
    run_ranks(export_unfrozen_norms, 2, tmp_path)


RUNS = {
    "toy_stage0_fp32": (3, "fp32", 1e-5),
    "toy_stage1_round_robin": (2, "fp32", 1e-5),
    "toy_stage2_aligned": (0, "fp32", 1e-5),
    "toy_stage3_fp32": (1, "fp32", 1e-5),
    "toy_stage0_bf16": (1, "bf16", 1e-2),
    "toy_stage1_bf16_optimizer": (2, "bf16", 1e-2),
}


def go_on(folder):
    from zero_core import ZeroPlugin

    warnings.simplefilter("ignore")
    losses = {}
    for case, (stage, precision, _) in RUNS.items():
        settings = {"stage": stage, "precision": precision, "max_norm": toy.MAX_NORM}
        with ZeroPlugin(**settings, checkpoint={"directory": folder / case}) as zero:
            model = toy.Toy()
            optimizer = toy.optimizer_for(model)
            scheduler = toy.scheduler_for(optimizer)
            model, optimizer = zero.configure(model, optimizer, scheduler=scheduler)
            for step in range(zero.resume() + 1, 8):
                loss = model(toy.batch(step, dist.get_rank(), dist.get_world_size()))
                optimizer.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                losses.setdefault(case, []).append(loss.item())
    with ZeroPlugin(stage=2, precision="fp16", checkpoint={"directory": folder / "fp16"}) as zero:
        model = toy.Toy()
        _, optimizer = zero.configure(model, toy.optimizer_for(model))
        zero.resume()
        assert optimizer.loss_scale == 256
    return losses


@pytest.mark.slow
def test_a_deepspeed_run_goes_on_with_its_own_losses(tmp_path):
    for case in RUNS:
        imported(case, tmp_path / case)
    imported("toy_stage2_fp16_own_adam", tmp_path / "fp16")
    ranks = run_ranks(go_on, 2, tmp_path)
    for case, (*_, tolerance) in RUNS.items():
        mean = torch.tensor([rank[case] for rank in ranks]).mean(0)
        assert mean.tolist() == pytest.approx(deepspeed_losses(case), rel=tolerance), case
