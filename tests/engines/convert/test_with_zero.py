"""Imports resume under ZeRO at another world size, and ZeRO's models export at every stage."""

import warnings

import pytest
import torch
import torch.distributed as dist

from engines.testing.ranks import run_ranks
from tests.engines.convert import toy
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
from tests.engines.convert.test_deepspeed import deepspeed_losses


def with_adapter(model):
    import peft

    config = peft.LoraConfig.from_pretrained(CASES / "peft_lora/checkpoint")
    config.inference_mode = False
    return peft.get_peft_model(model, config)


def resume_and_save_again(folder, stages):
    import engines
    from zero_core import ZeroPlugin

    warnings.simplefilter("ignore")
    for case, stage in zip(GPT2_CASES, stages, strict=True):
        plain = with_adapter(gpt2("hf_sharded")) if case == "peft_lora" else gpt2()
        precision = "bf16" if "bf16" in case else "fp32"
        with ZeroPlugin(stage=stage, precision=precision, checkpoint={"directory": folder / case}) as zero:
            model, _ = zero.configure(plain, adamw(plain))
            assert zero.resume() == (3 if expected(case, "exp_avg") else 0)
            weights = model.full_state_dict()
            assert_same({key: weights[key] for key in expected(case)}, as_float(expected(case)))
            state = engines.load(zero.save(10).path)["optimizer"]["state"]
        for kind in ("exp_avg", "exp_avg_sq"):
            assert_same({name: entry[kind] for name, entry in state.items()}, expected(case, kind))


def export_at_each_stage(folder):
    from zero_core import ZeroPlugin

    warnings.simplefilter("ignore")
    results = {}
    for stage, adapter in ((0, False), (1, True), (2, False), (3, False), (3, True)):
        torch.manual_seed(0)
        plain = with_adapter(gpt2("hf_sharded")) if adapter else gpt2("hf_sharded")
        with ZeroPlugin(stage=stage, checkpoint={"writer": "pinned"}) as zero:
            model, optimizer = zero.configure(plain, adamw(plain))
            for step in (1, 2):
                optimizer.backward(model(TOKENS, labels=TOKENS).loss)
                optimizer.step()
                optimizer.zero_grad()
                if step == 1:
                    wanted = logits(model)
                    handle = model.save_pretrained(folder / f"export-{stage}-{adapter}")
            handle.wait()
        results[handle.path] = adapter, wanted
    return results


def resume_and_export(folder, stages):
    resume_and_save_again(folder, stages)
    return export_at_each_stage(folder)


@pytest.mark.parametrize(
    ("world_size", "shift"), [(3, 0), *(pytest.param(w, w, marks=pytest.mark.slow) for w in (1, 2, 3))]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_case_resumes_and_every_stage_exports(world_size, shift, tmp_path):
    import peft
    import transformers

    for case in GPT2_CASES:
        imported(case, tmp_path / case)
    stages = [(index + shift) % 4 for index in range(len(GPT2_CASES))]
    for path, (adapter, wanted) in run_ranks(resume_and_export, world_size, tmp_path, stages)[0].items():
        if adapter:
            model = peft.PeftModel.from_pretrained(gpt2("hf_sharded"), path)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(path)
        assert_same(logits(model), wanted)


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


def test_a_deepspeed_run_goes_on_with_its_own_losses(tmp_path):
    for case in RUNS:
        imported(case, tmp_path / case)
    imported("toy_stage2_fp16_own_adam", tmp_path / "fp16")
    ranks = run_ranks(go_on, 2, tmp_path)
    for case, (*_, tolerance) in RUNS.items():
        mean = torch.tensor([rank[case] for rank in ranks]).mean(0)
        assert mean.tolist() == pytest.approx(deepspeed_losses(case), rel=tolerance), case
