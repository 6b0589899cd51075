"""A small Llama with uneven shards, trained in any layout and unwrapped."""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from tests.zero_core.reference import plugin

MAX_NORM = 0.5


def llama(seed=0, tied=True, **settings):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes | heads | settings, tie_word_embeddings=tied, initializer_range=0.2)
    return LlamaForCausalLM(config)


def adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices}, {"params": rest, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4, weight_decay=0.1)


def batch(step, rank=0, size=1):
    """One rank's rows of a batch of 8. The length changes from step to step, and one row is padded."""
    ids = torch.randint(37, (8, 6 + step % 2), generator=torch.Generator().manual_seed(step))
    mask = torch.ones_like(ids)
    mask[3, 1:3] = 0
    return {"input_ids": ids[rank::size], "attention_mask": mask[rank::size], "labels": ids[rank::size]}


def wrap(make_model=llama, make_optimizer=adamw, configure=None, **options):
    """Each rank starts from other weights, so that only a working `configure` makes them agree."""
    zero = plugin(**{"max_norm": MAX_NORM, "reduce_bucket_size": 4000, **options})
    model = make_model(zero.rank)
    return (zero, *zero.configure(model, make_optimizer(model), **configure or {}))


def train(zero, optimizer, steps, micro_batches=2):
    norms = []
    for step in steps:
        zero.pipeline_step(batch(step, zero.data_rank, zero.data_size), micro_batches=micro_batches)
        optimizer.step()
        optimizer.zero_grad()
        norms.append(optimizer.grad_norm)
    return norms


def train_plain(model, optimizer, steps):
    norms = []
    for step in steps:
        model(**batch(step)).loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms
