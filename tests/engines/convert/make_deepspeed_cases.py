"""Train the toy model under DeepSpeed, and keep its checkpoints with the values that they should give.

torchrun --nproc-per-node 3 -m tests.engines.convert.make_deepspeed_cases OUT [CASE ...]
"""

import json
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file

from tests.engines.convert import toy

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 100, "hysteresis": 2}}
OWN_ADAM = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.05}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 10}},
}
CASES = {
    "stage0_fp32": ({"stage": 0}, {}),
    "stage0_bf16": ({"stage": 0}, BF16),
    "stage0_fp16_own_adam": ({"stage": 0}, FP16 | OWN_ADAM),
    "stage1_round_robin": ({"stage": 1, "round_robin_gradients": True}, {}),
    "stage1_bf16_optimizer": ({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2_aligned": ({"stage": 2, "parameter_alignment": True}, {}),
    "stage2_elastic": ({"stage": 2, "elastic_checkpoint": True}, BF16),
    "stage2_fp16_own_adam": ({"stage": 2}, FP16 | OWN_ADAM),
    "stage3_fp32": ({"stage": 3, "sub_group_size": 5}, {}),
    "stage3_without_frozen": ({"stage": 3}, BF16),
}


def stage0_values(engine, trained):
    """Stage 0 has no accessors, so follow the wrapper's own lists."""
    wrapper, values = engine.optimizer, {}
    inner = getattr(wrapper, "optimizer", wrapper)
    halves = getattr(wrapper, "fp16_groups", None) or [group["params"] for group in inner.param_groups]
    for parameters, group in zip(halves, inner.param_groups, strict=True):
        for kind in ("model", "exp_avg", "exp_avg_sq"):
            parts = [p if kind == "model" else inner.state[p][kind] for p in group["params"]]
            flat = torch.cat([part.flatten() for part in parts])
            for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                values[f"{kind}/{trained[p]}"] = part.view(p.shape)
    return values


def flat_values(engine, trained):
    """The accessors fail on shuffled and aligned groups, so go by where each weight lies in its buffer."""
    wrapper, values = engine.optimizer, {}
    for index, master in enumerate(wrapper.single_partition_of_fp32_groups):
        for kind in ("model", "exp_avg", "exp_avg_sq"):
            parts = [torch.empty_like(master) for _ in range(dist.get_world_size())]
            dist.all_gather(
                parts, master.detach() if kind == "model" else wrapper.optimizer.state[master][kind]
            )
            for p in wrapper.bit16_groups[index]:
                whole = torch.cat(parts).as_strided(p.shape, p.stride(), p.storage_offset())
                values[f"{kind}/{trained[p]}"] = whole
    return values


def live_values(engine, stage):
    model = engine.module
    trained = {p: name for name, p in model.named_parameters() if p.requires_grad}
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == 3):
        values = {f"model/{key}": value.clone() for key, value in model.state_dict().items()}
    if stage == 0:
        values |= stage0_values(engine, trained)
    elif hasattr(engine.optimizer, "round_robin_bit16_groups"):
        values |= flat_values(engine, trained)
    else:
        for p, name in trained.items():
            values[f"model/{name}"] = safe_get_full_fp32_param(p)
            values |= {f"{k}/{name}": safe_get_full_optimizer_state(p, k) for k in ("exp_avg", "exp_avg_sq")}
    values["model/head.weight"] = values["model/embed.weight"]
    return {key: value.detach().clone() for key, value in values.items()}


def train(engine, steps):
    losses = []
    for step in steps:
        loss = engine(toy.batch(step, dist.get_rank(), dist.get_world_size()))
        engine.backward(loss)
        engine.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
    return losses


def make(name, folder):
    zero, more = CASES[name]
    config = {"train_batch_size": toy.GLOBAL_BATCH, "gradient_clipping": toy.MAX_NORM, **more}
    config["zero_optimization"] = zero | {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    model = toy.Toy(seed=1)
    if "optimizer" in config:
        parts = {"model_parameters": toy.groups(model)}
    else:
        optimizer = toy.optimizer_for(model)
        parts = {"optimizer": optimizer, "lr_scheduler": toy.scheduler_for(optimizer)}
    engine, *_ = deepspeed.initialize(model=model, config=config, **parts)
    train(engine, (1, 2, 3))
    engine.save_checkpoint(
        folder / "checkpoint", client_state={"epoch": 7}, exclude_frozen_parameters="without_frozen" in name
    )
    values = live_values(engine, zero["stage"])
    losses = train(engine, (4, 5, 6, 7))
    if dist.get_rank() == 0:
        save_file(values, folder / "expected.safetensors", {"step": "3", "losses": json.dumps(losses)})
        for script in (folder / "checkpoint").glob("*.py"):
            script.unlink()


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    # DeepSpeed refuses fp16 on processors without fast kernels for it. The slow ones serve here.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    for case in sys.argv[2:] or CASES:
        make(case, Path(sys.argv[1], f"toy_{case}"))
