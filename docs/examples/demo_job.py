"""The job that demo.py starts: a small byte-level language model, which needs no download."""

import os
import pydoc_data.topics
import sys

import torch
import torch.distributed as dist
from torch import nn

from zero_core import ZeroPlugin

directory, steps = sys.argv[1], int(sys.argv[2])
LENGTH, WIDTH = 64, 128


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        # No dropout: its masks depend on how the batch is dealt to the ranks.
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.body = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=text.device)
        hidden = self.body(self.tokens(text[:, :-1]) + self.positions, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


# Some GPU kernels add in another order each time, and then no two runs agree bit for bit.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
text = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode()))
dataset = text.unfold(0, LENGTH + 1, LENGTH)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

checkpoint = {"directory": directory, "writer": "decoupled", "keep_last": 2}
with ZeroPlugin(stage=2, max_norm=1.0, checkpoint=checkpoint) as zero:
    os.write(1, f"pid {os.getpid()}\n".encode())
    loader = zero.prepare_dataloader(dataset, global_batch_size=24, shuffle=True)
    model, optimizer = zero.configure(model, optimizer)
    for step, batch in zip(range(zero.resume() + 1, steps + 1), loader, strict=False):
        loss = model(batch.to(zero.device))
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        zero.save(step)
        total = loss.detach()
        dist.all_reduce(total)
        if zero.rank == 0:
            os.write(1, f"loss {step} {total.item() / zero.world_size}\n".encode())
