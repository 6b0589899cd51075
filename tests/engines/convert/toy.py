"""The model, optimizer and data of the DeepSpeed cases that `make_deepspeed_cases.py` writes."""

import torch
from torch import nn

GLOBAL_BATCH = 12
MAX_NORM = 0.5


class Toy(nn.Module):
    """Odd sizes, a tie, a frozen layer and a buffer that training changes."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 5).requires_grad_(False)
        self.norm = nn.LayerNorm(5)
        self.hidden = nn.Linear(5, 7)
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.calls += 1
        logits = self.head(self.hidden(self.norm(self.frozen(self.embed(tokens)))).tanh())
        return nn.functional.cross_entropy(logits.float(), (tokens * 3 + 1) % 11)


def groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim == 1 and len(p) < 10], "weight_decay": 0.0},
        {"params": [model.head.bias], "weight_decay": 0.0, "lr": 0.02},
    ]


def optimizer_for(model):
    return torch.optim.AdamW(groups(model), lr=0.05)


def scheduler_for(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)


def batch(step, rank, world_size):
    tokens = torch.randint(11, (GLOBAL_BATCH,), generator=torch.Generator().manual_seed(step))
    return tokens.chunk(world_size)[rank]
