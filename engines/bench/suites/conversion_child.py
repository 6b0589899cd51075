"""The parts of the conversion benchmark that each need a new process. Its one argument is a call, in JSON."""

from __future__ import annotations

import json
import re
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from engines.convert import export_checkpoint, import_checkpoint


def train(out: str) -> None:
    """Under torchrun: one step of GPT-2 small with DeepSpeed, at stage 2 in bf16."""
    import deepspeed
    from transformers import GPT2Config, GPT2LMHeadModel

    deepspeed.init_distributed("gloo")
    model = GPT2LMHeadModel(GPT2Config(architectures=["GPT2LMHeadModel"]))
    zero = {"stage": 2, "reduce_bucket_size": 50_000_000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "bf16": {"enabled": True}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    tokens = torch.arange(4)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(out)
    if engine.global_rank == 0:
        model.config.save_pretrained(out)


def convert(source: str, out: str, **options: Any) -> None:
    """Export if `to` is given, and else import. Prints what that took once the modules were imported."""
    warnings.simplefilter("ignore")
    before, started = _resident("VmRSS"), time.perf_counter()
    (export_checkpoint if "to" in options else import_checkpoint)(source, out, **options)
    print("\n" + json.dumps({"work": time.perf_counter() - started, "memory": _resident("VmHWM") - before}))


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    call = json.loads(sys.argv[1])
    convert(**call) if "source" in call else train(**call)
