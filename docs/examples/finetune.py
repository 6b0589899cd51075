"""Fine-tune a language model on a text file. Kill it at any time, and start it again on any number of ranks.

torchrun --standalone --nproc-per-node 2 docs/examples/finetune.py [TEXT_FILE] [--config train.yaml]
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from zero_core import ZeroPlugin

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", nargs="?", type=Path, help="UTF-8 text (default: Python's language reference)")
parser.add_argument("--config", type=Path, default=Path(__file__).with_name("train.yaml"))
arguments = parser.parse_args()
settings = yaml.safe_load(arguments.config.read_text("utf-8-sig"))["train"]
steps, length = settings["steps"], settings["sequence_length"]

text = (
    arguments.text.read_text("utf-8-sig") if arguments.text else "\n".join(pydoc_data.topics.topics.values())
)
tokenizer = AutoTokenizer.from_pretrained(settings["model"])
tokens = tokenizer(text, verbose=False).input_ids
if len(tokens) < length * settings["global_batch_size"]:
    parser.error(f"the text has only {len(tokens)} tokens, which is less than one batch")
dataset = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)

model = AutoModelForCausalLM.from_pretrained(settings["model"]).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=float(settings["learning_rate"]), fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

with ZeroPlugin(arguments.config, tokenizer=tokenizer) as zero:
    loader = zero.prepare_dataloader(dataset, global_batch_size=settings["global_batch_size"], shuffle=True)
    model, optimizer = zero.configure(model, optimizer, scheduler=scheduler)
    step = zero.resume()
    while step < steps and not zero.should_stop:
        for batch in loader:
            batch = batch.to(zero.device)
            loss = model(input_ids=batch, labels=batch).loss
            optimizer.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            step += 1
            saving = zero.save(step) if step == steps else zero.maybe_save(step)

            total = loss.detach().float()
            dist.all_reduce(total)
            if zero.rank == 0:
                note = f"  saving to {saving.path}" if saving else ""
                print(f"step {step:4d}  loss {total / zero.world_size:.4f}{note}", flush=True)
            if step == steps or zero.should_stop:
                break
