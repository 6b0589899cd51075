"""A training script for torchrun. On the node that has VICTIM set, it stops once at step 4 to be killed."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

from zero_core import ZeroPlugin


def main(folder, dropout):
    stopped = folder / "victim"
    with ZeroPlugin(stage=2, checkpoint={"directory": folder / "checkpoints"}) as zero:
        while zero.world_size == 1 and not stopped.exists():
            # An elastic job has begun without the second node. It is restarted when that joins.
            time.sleep(1)
        torch.manual_seed(0)
        dataset = torch.utils.data.TensorDataset(torch.randn(64, 7), torch.randn(64, 5))
        model = nn.Sequential(nn.Linear(7, 13), nn.Dropout(dropout), nn.Linear(13, 5))
        loader = zero.prepare_dataloader(dataset, global_batch_size=8, shuffle=True)
        model, optimizer = zero.configure(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4))
        start = zero.resume()
        for step, (x, y) in enumerate(loader, start + 1):
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 4 and os.environ.get("VICTIM") and not stopped.exists():
                (folder / "pid").write_text(str(os.getpid()))
                (folder / "pid").rename(stopped)
                time.sleep(600)
            if step in (3, 8):
                zero.save(step, extra={"run": {"from": start, "ranks": zero.world_size}})


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
